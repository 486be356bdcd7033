cimport cython

from tensorpost.engine.reading.receiver cimport NewArrays, Receiver
from tensorpost.wire.message cimport Message
from tensorpost.wire.table cimport Entry, Table
from tensorpost.wire.tree_reader cimport NodeType, TreeReader


cdef class _ValueReader(TreeReader):
    cdef NewArrays _arrays
    cdef list _entries

    @cython.locals(entry=Entry)
    cpdef object entry(self, Py_ssize_t index, int flags)


@cython.locals(table=Table, entry=Entry, arrays=NewArrays, types=list, is_counted=bint)
cpdef object read_whole(Message message, Receiver receiver)
cpdef int check_source(Message message) except -1
