cimport cython


@cython.locals(row=dict)
cdef bint _have_only(list rows, set names) except -1
