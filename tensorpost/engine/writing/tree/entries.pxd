cimport cython

from tensorpost.arrays.leaves cimport Leaf
from tensorpost.arrays.views cimport may_hold_views

cdef object LazyLeaf


@cython.final
cdef class Entries:
    cdef list leaves, paths, _owners
    cdef set exact, tiles
    cdef dict _aliases, _indices

    @cython.locals(index=Py_ssize_t, count=Py_ssize_t)
    cdef Py_ssize_t index_of(self, Leaf leaf, owner, bint is_exact) except -1
    cdef Py_ssize_t alias_of(self, Py_ssize_t index, owner) except -1
    cdef int add_tile(self, index) except -1
    cdef dict views(self)
