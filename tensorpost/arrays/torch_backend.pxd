from tensorpost.arrays.leaves cimport Leaf
from tensorpost.buffers.access cimport ByteWriter
from tensorpost.buffers.cursor cimport bytes_at, copy_to


cdef class TensorLeaf(Leaf):
    cdef object _end, _first, _ready, _staged, _start, _storage
