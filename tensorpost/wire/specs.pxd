cimport cython


@cython.final
@cython.no_gc
cdef class ArraySpec:
    cdef readonly object kind, dtype, shape, order, itemsize, nbytes, box
    cdef readonly bytes packed
    cdef readonly bint is_array
