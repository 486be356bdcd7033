cimport cython

from tensorpost.buffers.access cimport ByteReader
from tensorpost.wire.table cimport Table
from tensorpost.engine.writing.flatten cimport Flattened
from tensorpost.engine.writing.layout cimport Layout, lay_out


@cython.locals(local=list)
cpdef Layout prepare_flat(Flattened flat, config)
@cython.locals(part=ByteReader)
cdef object _stored_size(Flattened flat, stored, index)
cdef object _ordered(Flattened flat, stored, indices, bint aligned)
cdef bint _has_lazies(list leaves) except -1
