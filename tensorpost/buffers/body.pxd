from tensorpost.buffers.access cimport ByteReader, MemoryReader

cdef Py_ssize_t SMALL, _GATHERED

cpdef object default_chunk_size(size, least=*)
