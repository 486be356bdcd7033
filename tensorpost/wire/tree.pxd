cimport cython

cdef object _HASH_MODULUS, _LEAST

cpdef bint hashes_collide(keys) except -1

@cython.locals(index=Py_ssize_t)
cpdef object add_keys(container, list keys, list values=*)
