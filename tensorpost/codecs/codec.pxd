cdef int _WHOLE, _BY_POSITION, _BY_NAME


cdef class Fields:
    cdef tuple _names


cdef list _call_each(function, int spread, column)
cdef object _call(function, int spread, data)
cpdef check(condition, problem)
