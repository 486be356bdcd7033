cimport cython

from tensorpost.buffers.cursor cimport pause_collector, picked, resume_collector
from tensorpost.wire.budget cimport Budget, current_budget, is_large
from tensorpost.wire.columns cimport Columns, all_are, common_length, rows_of
from tensorpost.wire.node_type cimport NodeType
from tensorpost.wire.packing cimport Unpacker
from tensorpost.wire.tree cimport add_keys, add_range, are_plain_keys

cdef int ANCHOR, ATTRIBUTES, BIG_INT, CLASS, CONSTRUCTED, ENTRY, FROZENSET, GROUPS, MANY
cdef int MAX_CHAIN, MAX_FLAGS, MAX_STACKED_RUNS, NUMBERS, PAIRS, PICKED, REPEAT, ROWS, SET, TUPLE
cdef int TYPED, WHOLE, _LIST, _MAP, _UNANCHORED
cdef tuple KINDS
cdef object SET_TYPES


@cython.final
cdef class _Open:
    cdef int code, depth, stacked
    cdef long long anchor, index
    cdef Py_ssize_t left, own, position, repeats
    cdef list children
    cdef object key, value
    cdef NodeType kind


cdef class TreeReader(Unpacker):
    cdef dict _anchors
    cdef Budget _budget
    cdef int _last_marker, _max_depth
    cdef Py_ssize_t _level, _links, _repeats
    cdef set _named_bytes
    cdef list _set_types, _stack, _types

    cpdef int begin(self, tree, int version, int max_depth, list types, list set_types) except -1
    cpdef object entry(self, Py_ssize_t index, int flags, Py_ssize_t alias)
    cpdef list picked(self, list choices, bytes indices)
    cpdef int name_bytes(self, index) except -1
    cpdef object read(self)
    @cython.locals(tag=int, node=_Open, parent=_Open, mapping=dict)
    cdef inline object _root(self)
    @cython.locals(tag=int)
    cdef inline str _key(self)
    cdef inline object _leaf(self, int tag, _Open parent)
    cdef inline Py_ssize_t _extension_size(self, int tag) except -1
    @cython.locals(code=int, index=Py_ssize_t, is_format_3=bint)
    cdef inline object _extension(self, Py_ssize_t size, _Open parent)
    @cython.locals(node=_Open)
    cdef inline object _no_anchor(self, number)
    @cython.locals(budget=Budget)
    cdef inline int _note_sharing(self) except -1
    @cython.locals(node=_Open)
    cdef inline _Open _open(self, int tag, _Open parent)
    @cython.locals(start=Py_ssize_t, size=Py_ssize_t, code=int, has_data=bint)
    cdef inline int _marker(self, _Open node) except -1
    @cython.locals(code=int, count=Py_ssize_t, is_valid=bint)
    cdef inline int _open_marked(self, _Open node, _Open parent) except -1
    @cython.locals(code=int, count=Py_ssize_t, columns=int)
    cdef inline bint _open_run(self, _Open node, _Open parent) except -1
    cdef inline int _have(self, _Open node, value) except -1
    cdef inline int _have_typed(self, _Open node) except -1
    cdef inline object _anchored(self, number, value)
    @cython.locals(code=int, children=list)
    cdef inline object _close(self, _Open node, _Open parent)
    cdef inline list _close_picked(self, indices, list choices)
    @cython.locals(columns=list, members=list)
    cdef inline object _close_run(self, _Open node, _Open parent)
    @cython.locals(
        total=Py_ssize_t, start=Py_ssize_t, stop=Py_ssize_t, members=list, values=list,
        groups=list, size=Py_ssize_t, makes_sets=bint,
    )
    cdef inline list _groups(self, _Open node, list lengths, list columns, bint plain)
    @cython.locals(plain=bint, paused=bint)
    cdef inline list _close_groups(self, _Open node, list lengths, list columns)
    cdef inline int _count_links(self, _Open node, Py_ssize_t count) except -1


cdef object _made(_Open node, list children)
cdef object _whole(_Open node)
cdef list _checked(column)
cdef int _depth_below(_Open parent) noexcept
cdef bint _must_be_own(_Open parent) noexcept
cdef bint _has_own_rows(_Open parent) noexcept
cdef bint _is_container(int tag) noexcept
cdef bint _is_extension(int tag) noexcept
