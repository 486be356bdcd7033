cimport cython

from tensorpost.wire.columns cimport rows_of
from tensorpost.wire.tree cimport add_keys

cdef int _ROW_SHIFT


cdef class NodeType:
    cdef public object name, version
    cdef public bint two_phase, frees_recursively

    cpdef object make(self, list children, long long position)
    cpdef object create(self, arguments, long long position)
    cpdef object fill(self, value, list children, long long position)
    @cython.locals(
        fields=list, field=list, arguments=list, values=list, row=cython.longlong,
        place=cython.longlong,
    )
    cpdef list make_many(self, list columns, long long position)


cdef class SetType(NodeType):
    cdef bint _frozen
