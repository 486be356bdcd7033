cimport cython

from tensorpost.wire.packing cimport pack, unpack_plain

cdef dict SIZES, _read_specs
cdef object _ENDLESS
cdef Py_ssize_t _CACHED_SIZE, _CACHED_SPECS


@cython.final
cdef class ArraySpec:
    cdef readonly object kind, dtype, shape, order, itemsize, nbytes, box
    cdef readonly bytes packed
    cdef readonly bint is_array


cpdef ArraySpec make_spec(kind, dtype, shape, order=*)
cpdef ArraySpec read_spec(packed)
cpdef object remember(dict cache, key, value)
cdef ArraySpec _read(packed)
cpdef bint is_shape(shape) except -1
