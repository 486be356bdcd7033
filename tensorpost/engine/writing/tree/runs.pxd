cimport cython

from tensorpost.buffers.cursor cimport are_all, first_mentions, picked
from tensorpost.engine.writing.tree.equality cimport Equality, is_large
from tensorpost.engine.writing.tree.sets cimport add_sorted
from tensorpost.wire.columns cimport Columns
from tensorpost.wire.tree cimport are_plain_keys

cdef Py_ssize_t _MIN_SAMPLED, _MAX_LIST_FIELDS, _MAX_MEAN_LENGTH
cdef long long _SCATTER


@cython.locals(size=Py_ssize_t)
cpdef Columns transposed(list rows, kind)
@cython.locals(
    lengths=list, total=Py_ssize_t, size=Py_ssize_t, members=list, values=list, mapping=dict
)
cpdef list grouped(list groups, kind)
cpdef bint has_large(list values) except -1
@cython.locals(
    count=Py_ssize_t, size=Py_ssize_t, step=Py_ssize_t, row=cython.longlong, objects=list, sample=list,
    firsts=list, position=Py_ssize_t,
)
cpdef tuple repeats_in(list items, Equality equality)
