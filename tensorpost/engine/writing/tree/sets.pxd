cimport cython

from tensorpost.buffers.cursor cimport fits_word, packed_numbers
from tensorpost.engine.writing.tree.equality cimport is_large
from tensorpost.wire.tree_writer cimport TreeWriter

cdef Py_ssize_t _FEW, _MANY


@cython.locals(
    start=Py_ssize_t, stop=Py_ssize_t, position=Py_ssize_t, at=Py_ssize_t, mutable=set,
    are_texts=bint,
)
cpdef bint add_sorted(list members, value) except -1
@cython.locals(text=str)
cdef list _sorted(list members, bint are_texts)
cdef list _by_hashes(list members, list keys)


@cython.final
cdef class SetOrders:
    cdef dict _orders, _contents

    cdef tuple _key(self, member, depth, sketch, TreeWriter writer)
