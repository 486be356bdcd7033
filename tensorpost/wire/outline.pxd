from tensorpost.wire.message cimport Message
from tensorpost.wire.node_type cimport NodeType
from tensorpost.wire.nodes cimport mention
from tensorpost.wire.tree_reader cimport TreeReader


cdef class _Outlined(NodeType):
    cdef NodeType _kind


cdef class _OutlineReader(TreeReader):
    cdef dict _attributes
    cdef Message _message
    cdef readonly bint may_chain

    cpdef object entry(self, Py_ssize_t index, int flags, Py_ssize_t alias)
