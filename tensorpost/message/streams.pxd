from tensorpost.wire.message cimport Message

cdef bytes _read_up_to(stream, size)
