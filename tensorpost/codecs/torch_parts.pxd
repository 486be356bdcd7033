cdef object _STRIDED


cpdef bint is_dense(tensor) except -1
