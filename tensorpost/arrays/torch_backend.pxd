from tensorpost.arrays.leaves cimport Leaf
from tensorpost.buffers.access cimport ByteWriter
from tensorpost.buffers.cursor cimport array_address, bytes_at, copy_memory, memory_at
from tensorpost.wire.specs cimport remember

cdef dict _layouts
cdef object _PARAMETER_CLASS


cdef class TensorLeaf(Leaf):
    cdef object _end, _first, _ready, _staged, _start, _storage
