from tensorpost.wire.tree_reader cimport NodeType

cdef object Constructed


cdef class BoundType(NodeType):
    cdef readonly object binding
    cdef bint _follows_data
    cdef object _decomposer, _message, _upgrade

    cdef inline object _data(self, list children)


cpdef tuple container_parts(data)
