cimport cython

from tensorpost.buffers.cursor cimport Memo
from tensorpost.wire.nodes cimport ArrayNode, parts_of_node

cdef object _HERE


@cython.locals(found=list, seen=Memo, pending=list)
cpdef list array_nodes(root)
