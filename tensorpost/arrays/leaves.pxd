from tensorpost.buffers.access cimport ByteReader


cdef class Leaf(ByteReader):
    cdef public object spec, key, value
    cdef public int flags

    cpdef object extent(self)
    cpdef long long start(self) except? -1
    cpdef object address(self)
    cpdef dict attributes(self)


cdef class BytesLeaf(Leaf):
    pass
