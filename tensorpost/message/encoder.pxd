from tensorpost.engine.writer cimport write

cpdef bytes encode_with(obj, config)
