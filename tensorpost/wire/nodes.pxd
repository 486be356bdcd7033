cimport cython

from tensorpost.wire.message cimport Message
from tensorpost.wire.specs cimport ArraySpec
from tensorpost.wire.table cimport Entry


@cython.final
cdef class ArrayNode:
    cdef readonly ArraySpec spec
    cdef readonly Entry entry
    cdef readonly Message message
    cdef readonly object shape, box, key
    cdef readonly Py_ssize_t index
    cdef readonly bint is_shard
    cdef public int flags
    cdef public Py_ssize_t alias
    cdef public dict attributes
    cdef object _pieces


@cython.locals(entry=Entry, node=ArrayNode, spec=ArraySpec)
cpdef ArrayNode mention(Message message, Py_ssize_t index, int flags, Py_ssize_t alias)
cpdef object parts_of_node(node)
