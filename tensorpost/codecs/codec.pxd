cdef int _WHOLE, _BY_POSITION, _BY_NAME


cdef object _call(function, int spread, data)
