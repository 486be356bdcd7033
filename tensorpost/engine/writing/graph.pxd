cimport cython


@cython.final
@cython.no_gc
cdef class Seen:
    cdef readonly object value
    cdef readonly Seen parent
    cdef readonly Py_ssize_t start, end, anchor
    cdef readonly bint ready, identity


@cython.final
cdef class Graph:
    cdef set held, cyclic
    cdef dict seen
    cdef Seen current
    cdef list repeats, anchors

    cdef Py_ssize_t repeat(self, Seen seen) except -1
    @cython.locals(seen=Seen)
    cdef Graph narrowed(self, bint redo)
    @cython.locals(seen=Seen, holder=Seen)
    cdef int _check_copies(self, dict inside, set held) except -1
