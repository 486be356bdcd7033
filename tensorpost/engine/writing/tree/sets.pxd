cimport cython

from tensorpost.buffers.cursor cimport fits_word, packed_numbers
from tensorpost.engine.writing.tree.equality cimport is_large
from tensorpost.wire.tree_writer cimport TreeWriter

cdef Py_ssize_t _MANY


@cython.locals(members=list, text=str, mutable=set, are_texts=bint)
cpdef list sorted_plainly(value)
cdef list _by_hashes(list members, list keys)
cdef list _in_order(list members, numbers)


@cython.final
cdef class SetOrders:
    cdef dict _orders, _contents

    cdef tuple _key(self, member, depth, sketch, TreeWriter writer)
