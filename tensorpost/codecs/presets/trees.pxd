cimport cython

cdef long long _LEAF


@cython.locals(
    count=Py_ssize_t, node=Py_ssize_t, first=cython.longlong, second=cython.longlong,
    depth=cython.longlong, deepest=cython.longlong,
)
cpdef long long depth_of(
    const long long[:] left, const long long[:] right, const long long[:] feature,
    long long[:] depths, long long features,
) except -2
