cimport cython

from tensorpost.buffers.cursor cimport Memo
from tensorpost.wire.tree_writer cimport TreeWriter

cdef int BUILT, DATA, DONE, IN_COLUMNS, IN_COPY, IN_RUN, KEYS_AND_VALUES, MEMBERS, REPEATED, ROOT
cdef int TENSOR, UNNUMBERED, UNREADY, MAX_DEPTH, REPEAT
cdef long long _NO_RUN, _FREE_COPIES, _COPIES_PER_MENTION, _MAX_COPIED_BYTES
cdef object _NO_STEP


@cython.final
cdef class Open:
    cdef int role, depth, inside, stacked
    cdef Py_ssize_t number, count, next, own, first, stop, repeats
    cdef long long sealed, run_start
    cdef object holder
    cdef list items, keys


cdef class Stack(TreeWriter):
    cdef dict _anchors, _first_members, _member_anchors, _reentries
    cdef list _marks, opened
    cdef long long _copies
    cdef bint _is_copy, copies_values, shared
    cdef Py_ssize_t level, repeats
    cdef Memo memo

    @cython.locals(root=Open)
    cdef int begin(self, value, bint shared, int depth) except -1
    cdef int check_depth(self, int depth) except -1
    @cython.locals(node=Open)
    cdef Open push(self, int role, holder, Py_ssize_t number, list items, Open parent, int depth)
    cdef int pop(self, Open node) except -1
    cdef int set_state(self, Py_ssize_t number, int state) except -1
    @cython.locals(number=Py_ssize_t)
    cdef Py_ssize_t meet(self, value, int state, Open parent) except -3
    cdef bint meet_members(self, list members, long long offset) except -1
    @cython.locals(mark=cython.longlong, start=cython.longlong, state=int, is_value=bint)
    cdef Py_ssize_t _again(self, Py_ssize_t number, int new_state, Open parent) except -3
    cdef object _anchor(self, number, long long start, int is_member)
    @cython.locals(node=Open)
    cdef int _check_progress(self, number) except -1
    cdef int _count_copy(self, Open parent) except -1
    cdef bytes tree(self)
    @cython.locals(level=Py_ssize_t, node=Open, steps=list)
    cdef list path(self)
    @cython.locals(level=Py_ssize_t, node=Open)
    cdef int locate(self, refusal) except -1


@cython.locals(position=Py_ssize_t)
cdef object _step(Open node)
