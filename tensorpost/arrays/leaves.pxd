from tensorpost.buffers.access cimport ByteReader
from tensorpost.buffers.cursor cimport copy_to
from tensorpost.wire.specs cimport remember

cdef dict _specs


cdef class Leaf(ByteReader):
    cdef public object spec, key, value
    cdef public int flags

    cpdef object extent(self)
    cpdef bint owns_memory(self) except -1
    cpdef long long start(self) except? -1
    cpdef object address(self)
    cpdef object copy_all(self, size_t address)
    cpdef dict attributes(self)


cdef class BytesLeaf(Leaf):
    pass
