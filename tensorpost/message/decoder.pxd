cimport cython

from tensorpost.buffers.collector cimport pause, resume
from tensorpost.engine.reader cimport read
from tensorpost.wire.message cimport Message, open_message

cdef Py_ssize_t BRIEF, _FEW_BYTES

@cython.locals(is_brief=bint, is_paused=bint)
cpdef object decode_with(data, config)
