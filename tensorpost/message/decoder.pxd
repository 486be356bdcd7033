from tensorpost.engine.reader cimport read
from tensorpost.wire.message cimport Message, open_message

cpdef object decode_with(data, config)
