cimport cython

from tensorpost.wire.message cimport Message, open_message
from tensorpost.wire.table cimport Entry, Table


@cython.locals(message=Message, table=Table, entry=Entry)
cpdef Message opened_if_brief(data, config)
@cython.locals(pending=list, left=Py_ssize_t)
cdef bint _is_small(value) except -1
