cimport cython

cdef object _new_object


@cython.locals(keys=dict, position=Py_ssize_t)
cdef bint _has_keys(items, list names) except -1
cpdef bint all_have_keys(list rows, list names) except -1
