cimport cython

from tensorpost.buffers.cursor cimport fits_word

cdef Py_ssize_t _FEW_KEYS

cpdef bint are_plain_keys(list keys) except -1
cpdef object check_keys(list keys)
cpdef object add_keys(container, list keys, list values=*)
@cython.locals(index=Py_ssize_t, members=set, mapping=dict)
cpdef object add_range(
    container, list keys, list values, Py_ssize_t start, Py_ssize_t stop, bint plain
)
