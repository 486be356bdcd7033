cimport cython

cdef bint _are_names(dict keys) except -1
@cython.locals(keys=dict)
cpdef bint have_only(list rows, set names) except -1
