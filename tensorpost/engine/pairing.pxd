cimport cython

from tensorpost.arrays.leaves cimport Leaf
from tensorpost.wire.nodes cimport ArrayNode


@cython.final
cdef class LiveArray:
    cdef public size_t address
    cdef readonly object value, shape, box
    cdef readonly Leaf leaf


@cython.final
cdef class Pair:
    cdef readonly object parent, step, own
    cdef readonly ArrayNode sent


@cython.final
cdef class _Level:
    cdef object trail, items, otherwise
    cdef dict ours


@cython.final
cdef class Pairing:
    cdef readonly list pairs, as_new
    cdef readonly bint may_copy
    cdef bint _is_base
    cdef dict _bindings, _seen
    cdef list _levels
    cdef object _open_module, _registry

    @cython.locals(levels=list, level=_Level, depth=Py_ssize_t)
    cdef int _run(self) except -1
    @cython.locals(leaf=Leaf, _=Py_ssize_t)
    cdef object _visit(self, parent, step, sent, own)
    cdef object _arrive(self, parent, step, sent, own)
    cdef int _enter(self, parent, step, sent, own, dict ours) except -1
    cdef object _opened(self, parent, step, sent, value)


@cython.locals(array=ArrayNode)
cdef ArrayNode _array_in(sent)
cdef bint _has_text_keys(dict mapping) except -1
