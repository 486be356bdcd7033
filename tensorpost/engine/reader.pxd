cimport cython

from tensorpost.buffers.collector cimport pause, resume
from tensorpost.engine.reading.into cimport Placement, place
from tensorpost.engine.reading.receiver cimport NewArrays, Receiver
from tensorpost.engine.reading.values cimport has_delta, read_whole
from tensorpost.wire.message cimport Message
from tensorpost.wire.nodes cimport ArrayNode
from tensorpost.wire.paths cimport array_nodes

cdef Receiver _DEFAULT_RECEIVER


@cython.locals(receiver=Receiver, message=Message)
cpdef object read(container, config)


@cython.final
cdef class _Reading:
    cdef object _config, _container
    cdef list _messages
    cdef Receiver _receiver
    cdef Py_ssize_t _count
    cdef bint _has_unusable_types

    cdef object value(self, lease)
    @cython.locals(placement=Placement, arrays=NewArrays, placed=dict, node=ArrayNode)
    cdef tuple _destinations(self, root)
    @cython.locals(message=Message)
    cdef object _bases(self, root, Placement placement, NewArrays arrays)
    @cython.locals(placement=Placement, arrays=NewArrays)
    cdef object _eager_value(self)
    @cython.locals(message=Message)
    cdef object _as_sent(self)
    cdef object _wanted(self)
