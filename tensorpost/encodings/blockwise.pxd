cimport cython

from tensorpost.wire.specs cimport ArraySpec


@cython.final
cdef class Candidate:
    cdef readonly ArraySpec spec
    cdef readonly object data, base
    cdef readonly bint is_exact
    cdef public object stored, cost
