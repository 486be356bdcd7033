cimport cython

from tensorpost.buffers.cursor cimport fits_word
from tensorpost.engine.writing.tree.equality cimport is_large
from tensorpost.wire.tree_writer cimport TreeWriter


@cython.locals(members=list, mutable=set, are_texts=bint)
cpdef list sorted_plainly(value)


@cython.final
cdef class SetOrders:
    cdef dict _orders, _contents

    cdef tuple _key(self, member, depth, sketch, TreeWriter writer)
