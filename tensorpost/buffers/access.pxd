cdef class ByteReader:
    cdef public object size

    cpdef object view(self, offset, n)


cdef class MemoryReader(ByteReader):
    cdef public object data


cdef class ByteWriter:
    cdef public object value, memory
