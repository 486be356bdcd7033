cimport cython

from tensorpost.buffers.access cimport ByteReader
from tensorpost.wire.table cimport Table
from tensorpost.engine.writing.flatten cimport Flattened
from tensorpost.engine.writing.layout cimport Layout, lay_out


@cython.locals(local=list)
cpdef Layout prepare_flat(Flattened flat, config)
@cython.locals(part=ByteReader)
cdef object _stored_size(Flattened flat, dict stored, Py_ssize_t index)
@cython.locals(index=Py_ssize_t)
cdef object _ordered(Flattened flat, dict stored, list indices, bint aligned)
cdef bint _has_lazies(list leaves) except -1
