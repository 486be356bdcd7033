cimport cython

from tensorpost.wire.header cimport Header
from tensorpost.wire.table cimport BodyInfo, Table, read_table

cdef Py_ssize_t SMALL, HEADER_SIZE, _CHECKED_EARLY


cdef class Message:
    cdef readonly Table table
    cdef readonly object tree, version, head_size, max_depth, attached, source
    cdef readonly bint signed


@cython.locals(table=Table)
cdef Message _opened(Header header, head, limits, key, frames)
@cython.locals(header=Header, message=Message)
cpdef Message open_message(data, limits=*, key=*)
