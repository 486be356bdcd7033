from tensorpost.buffers.access cimport ByteReader
from tensorpost.wire.specs cimport ArraySpec, remember

cdef dict _specs


cdef class Leaf(ByteReader):
    cdef public ArraySpec spec
    cdef public object key, value
    cdef public int flags

    cpdef object extent(self)
    cpdef bint owns_memory(self) except -1
    cpdef long long start(self) except? -1
    cpdef object address(self)
    cpdef dict attributes(self)


cdef class BytesLeaf(Leaf):
    pass
