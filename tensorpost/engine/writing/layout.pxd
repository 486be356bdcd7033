cimport cython

from tensorpost.arrays.leaves cimport Leaf
from tensorpost.buffers.access cimport ByteReader
from tensorpost.buffers.body cimport default_chunk_size
from tensorpost.buffers.cursor cimport copy_to, memory_at, new_bytes
from tensorpost.buffers.digests cimport digest
from tensorpost.wire.header cimport pack_head
from tensorpost.wire.table cimport BodyInfo, Entry, Table, pack_table
from tensorpost.engine.writing.flatten cimport Flattened


cdef class Layout:
    cdef readonly Flattened flat
    cdef readonly Table table
    cdef readonly list parts
    cdef readonly object key
    cdef public dict offers


@cython.locals(table=Table, leaf=Leaf, part=ByteReader, entry=Entry, parts=list, bodies=list)
cpdef Layout lay_out(Flattened flat, groups, stored, chunk_size, key, forwards=*)
cpdef bytes head_of(Layout layout)
cdef bytes _packed_table(Layout layout)
cdef object _rest_of_head(Layout layout)
@cython.locals(info=BodyInfo, flat=Flattened, part=ByteReader, table=bytes, address=size_t, head_size=Py_ssize_t)
cpdef bytes message_of(Layout layout)
@cython.locals(part=ByteReader)
cdef int _copy_parts(list parts, size_t address) except -1
