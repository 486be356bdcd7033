from tensorpost.buffers.cursor cimport copy_to


cdef class ByteReader:
    cdef public object size

    cpdef object view(self, offset, n)
    cpdef object copy_all(self, size_t address)


cdef class MemoryReader(ByteReader):
    cdef public object data


cdef class ByteWriter:
    cdef public object value, memory
