cimport cython

from tensorpost.buffers.cursor cimport Input
from tensorpost.wire.tree_writer cimport TreeWriter

cdef int _MAX_NESTING


@cython.locals(writer=TreeWriter)
cpdef bytes pack(document)


cdef class Unpacker(Input):
    cdef object take_atom(self, int tag)
    @cython.locals(tag=int, count=Py_ssize_t, _=Py_ssize_t)
    cdef object take_document(self, int depth)


@cython.locals(unpacker=Unpacker)
cpdef object unpack_plain(data, what)
