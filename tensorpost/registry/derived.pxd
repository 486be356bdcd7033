cdef bint _are_names(dict keys) except -1
