cdef Py_ssize_t SMALL

cpdef object digest(data, algorithm=*)
cpdef object memory_digests(data, chunk_size, algorithm)
