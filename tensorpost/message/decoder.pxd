cimport cython

from tensorpost.buffers.collector cimport pause, resume
from tensorpost.engine.reader cimport read
from tensorpost.wire.header cimport most_entries
from tensorpost.wire.message cimport Message, open_message

cdef Py_ssize_t BRIEF

@cython.locals(is_brief=bint, is_paused=bint)
cpdef object decode_with(data, config)
