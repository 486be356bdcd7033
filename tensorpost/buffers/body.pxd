cimport cython

from tensorpost.buffers.access cimport ByteReader, MemoryReader
from tensorpost.buffers.cursor cimport copy_to

cdef Py_ssize_t SMALL, _GATHERED

cpdef object default_chunk_size(size, least=*)
@cython.locals(part=ByteReader, index=Py_ssize_t, first=Py_ssize_t, end=Py_ssize_t, n=Py_ssize_t)
cdef int _copy_range(parts, list starts, Py_ssize_t start, Py_ssize_t stop, size_t address) except -1
