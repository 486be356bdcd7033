cimport cython

from tensorpost.buffers.collector cimport pause, resume
from tensorpost.engine.reading.receiver cimport NewArrays, Receiver
from tensorpost.wire.budget cimport Budget
from tensorpost.wire.message cimport Message
from tensorpost.wire.table cimport Entry, Table
from tensorpost.wire.node_type cimport NodeType
from tensorpost.wire.tree_reader cimport TreeReader


cdef class _ValueReader(TreeReader):
    cdef NewArrays _arrays
    cdef Message _message

    @cython.locals(entry=Entry)
    cpdef object entry(self, Py_ssize_t index, int flags, Py_ssize_t alias)


@cython.locals(table=Table, entry=Entry, arrays=NewArrays, types=list, budget=Budget)
cpdef object read_whole(Message message, Receiver receiver)
cpdef int check_source(Message message) except -1
@cython.locals(entry=Entry)
cpdef bint has_delta(Table table) except -1
