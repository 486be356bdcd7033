cimport cython

from tensorpost.buffers.access cimport ByteReader
from tensorpost.wire.table cimport Table
from tensorpost.engine.writing.flatten cimport Flattened, flatten
from tensorpost.engine.writing.layout cimport Layout, lay_out


cpdef tuple prepare(value, options)
@cython.locals(layout=Layout)
cpdef tuple prepare_flat(Flattened flat, options)
cdef object _provider_of(options)
@cython.locals(part=ByteReader)
cdef object _stored_size(Flattened flat, stored, index)
cdef object _ordered(Flattened flat, stored, indices, bint aligned)
