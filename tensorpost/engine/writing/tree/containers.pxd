cimport cython

from tensorpost.buffers.cursor cimport first_mentions
from tensorpost.engine.writing.tree.equality cimport Equality
from tensorpost.engine.writing.tree.kinds cimport Kind
from tensorpost.engine.writing.tree.runs cimport grouped, has_large, repeats_in, transposed
from tensorpost.engine.writing.tree.sets cimport add_sorted
from tensorpost.engine.writing.tree.stack cimport Open, Stack
from tensorpost.wire.columns cimport Columns, all_are, rows_of
from tensorpost.wire.tree cimport are_plain_keys

cdef int COLUMNS, DONE, IN_RUN, ITEMS, KEYS_AND_VALUES, MAP, MEMBERS, UNNUMBERED
cdef int FROZENSET, GROUPS, MANY, MAX_STACKED_RUNS, PAIRS, PICKED, ROWS, SET, TUPLE, WHOLE
cdef Py_ssize_t _MIN_RUN, _MIN_WHOLE_MAP, _RUN_HEAD
cdef tuple KINDS


cdef class ContainerWriter(Stack):
    cdef bint uses_runs

    cdef Kind kind_of(self, cls)
    cdef Py_ssize_t type_index(self, Kind kind) except -1
    cdef int open_typed(self, Open node, Kind kind, Py_ssize_t start, bint is_data) except -1
    cdef Equality equality(self)
    cdef list sorted_members(self, value, int depth)
    @cython.locals(has_own_rows=bint, node=Open)
    cdef object write_list(self, list items, Py_ssize_t number, Open parent, int depth)
    @cython.locals(items=list)
    cdef int write_tuple(self, tuple value, Py_ssize_t number, Open parent, int depth) except -1
    @cython.locals(members=list, is_plain=bint)
    cdef object write_set(self, value, Py_ssize_t number, Open parent, int depth)
    @cython.locals(
        count=Py_ssize_t, done=Py_ssize_t, start=Py_ssize_t, is_map=bint, items=list, pairs=list,
        node=Open,
    )
    cdef object write_dict(self, dict value, Py_ssize_t number, Open parent, int depth)
    cdef int write_column(self, column, Open parent, int depth) except -1
    @cython.locals(count=Py_ssize_t, position=Py_ssize_t, node=Open)
    cdef Open _write_items(
        self, int role, holder, list items, Py_ssize_t number, Open parent, int depth
    )
    @cython.locals(kind=Kind)
    cdef bint _suits_a_column(self, list items) except -1
    @cython.locals(node=Open)
    cdef Open _open_run(self, list columns, holder, Py_ssize_t number, Open parent, int depth)
    @cython.locals(node=Open)
    cdef int _write_whole(
        self, value, list columns, Py_ssize_t number, Open parent, int depth
    ) except -1
    @cython.locals(can_stack=bint, table=Columns)
    cdef bint _write_columns(
        self, list items, Kind kind, list members, Py_ssize_t number, Open parent, int depth
    ) except -1
    @cython.locals(is_alike=bint, has_identity=bint, may_pick=bint, is_new=bint, kind=Kind)
    cdef bint _write_run(
        self, list items, Py_ssize_t number, Open parent, int depth, bint has_own_rows
    ) except -1
    cdef bint _write_picked(self, tuple found, Py_ssize_t number, Open parent, int depth) except -1
    @cython.locals(start=Py_ssize_t, offset=Py_ssize_t)
    cdef Py_ssize_t _write_head(
        self, int code, Py_ssize_t index, Py_ssize_t count, list members
    ) except -2
    cdef int _open_members(
        self, Open node, Py_ssize_t offset, Py_ssize_t first, Py_ssize_t count
    ) except -1
    @cython.locals(first=Py_ssize_t, count=Py_ssize_t, offset=Py_ssize_t, node=Open)
    cdef bint _write_rows(
        self, Columns table, list members, Py_ssize_t number, Open parent, int depth
    ) except -1
    @cython.locals(first=Py_ssize_t, offset=Py_ssize_t, node=Open)
    cdef bint _write_groups(
        self, list columns, cls, list members, Py_ssize_t number, Open parent, int depth
    ) except -1
    @cython.locals(
        start=Py_ssize_t, first=Py_ssize_t, offset=Py_ssize_t, count=Py_ssize_t, index=Py_ssize_t,
        node=Open, columns=list,
    )
    cdef bint _write_many(
        self, Kind kind, list values, list members, Py_ssize_t number, Open parent, int depth
    ) except -1


cdef list _keys_of(dict mapping)
cdef list _values_of(dict mapping)
