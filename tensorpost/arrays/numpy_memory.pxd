from tensorpost.arrays.leaves cimport Leaf
from tensorpost.buffers.access cimport ByteWriter
from tensorpost.buffers.cursor cimport array_address, bytes_at, copy_to

cdef object SMALL


cdef class ArrayLeaf(Leaf):
    cdef object _array, _mask, _ordered
    cdef bint _is_direct
    cdef long long _start


cdef object _bytes_of(array)
cdef object _empty(spec)
