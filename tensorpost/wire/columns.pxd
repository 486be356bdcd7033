cimport cython

from tensorpost.buffers.cursor cimport are_all, fits_word, pause_collector, resume_collector, set_attribute
from tensorpost.wire.budget cimport is_large

cdef object _new_object


@cython.final
cdef class Columns:
    cdef readonly object kind
    cdef readonly list columns
    cdef readonly tuple keys
    cdef readonly Py_ssize_t count


@cython.locals(count=Py_ssize_t)
cpdef Py_ssize_t common_length(list columns) except -1
@cython.locals(
    field=list, blank=dict, rows=list, row=dict, position=Py_ssize_t,
    _=Py_ssize_t,
)
cdef list _rows(Columns table, list fields)
@cython.locals(table=Columns, fields=list, paused=bint)
cpdef list rows_of(column)
@cython.locals(table=Columns)
cpdef list fields_of(column, kind, form)
cpdef bint all_are(column, cls) except -1
@cython.locals(items=list, is_sized=bint)
cpdef bint has_large_atom(list columns) except -1
@cython.locals(items=list, position=Py_ssize_t)
cpdef object set_attribute_column(list values, name, column)
@cython.locals(_=Py_ssize_t, paused=bint)
cpdef list new_instances(cls, Py_ssize_t count)
