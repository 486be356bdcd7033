cimport cython

from tensorpost.registry.binding cimport Binding
from tensorpost.registry.node_types cimport BoundType
from tensorpost.wire.message cimport Message


@cython.locals(resolved=list)
cpdef list resolve_types(Message message, receiver)
@cython.locals(binding=Binding)
cdef object _resolve(str name, version, Message message, receiver)
