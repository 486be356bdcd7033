cimport cython

from tensorpost.registry.binding cimport Binding
from tensorpost.registry.shapes cimport Shape
from tensorpost.wire.node_type cimport NodeType

cdef object Constructed
cdef unsigned long _IMMUTABLE, _ON_HEAP, _HOLDS_OBJECTS


@cython.locals(flags=cython.ulong)
cpdef bint frees_recursively(cls) except -1


cdef class BoundType(NodeType):
    cdef readonly Binding binding
    cdef bint _follows_data
    cdef Shape _shape
    cdef object _decomposer, _message, _upgrade

    cdef inline object _data(self, list children)


cpdef tuple container_parts(data)
