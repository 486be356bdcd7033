cdef Py_ssize_t SMALL

cpdef object digest(data, algorithm=*)
