cimport cython

from tensorpost.wire.message cimport Message
from tensorpost.wire.nodes cimport ArrayNode
from tensorpost.wire.specs cimport ArraySpec
from tensorpost.wire.table cimport Entry


@cython.final
cdef class _Summary:
    cdef object _root
    cdef set _shown
    cdef dict _paths, _texts

    cdef tuple _texts_of(self, ArraySpec spec)
    @cython.locals(node=ArrayNode, rows=list)
    cpdef list arrays(self)
    @cython.locals(entry=Entry, spec=ArraySpec)
    cdef dict _row(self, path, Message message, Py_ssize_t index)
    @cython.locals(array=ArrayNode)
    cpdef object plain(self, node, int depth)
    cdef object _key(self, key, int depth)
