cpdef bint pause(Py_ssize_t count=*) except -1
cpdef int resume(bint is_paused) except -1
