cimport cython

from tensorpost.arrays.leaves cimport Leaf


@cython.locals(
    starts=list, stops=list, leaf=Leaf, start=cython.longlong, position=Py_ssize_t
)
cpdef bint may_hold_views(list leaves) except -1
