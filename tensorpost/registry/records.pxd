cimport cython

cdef object _new_object


@cython.locals(keys=dict, position=Py_ssize_t)
cdef bint _has_keys(items, list names) except -1
