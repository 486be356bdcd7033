cimport cython

from tensorpost.arrays.leaves cimport Leaf
from tensorpost.buffers.access cimport ByteWriter
from tensorpost.buffers.cursor cimport array_address, bytes_at, copy_memory
from tensorpost.wire.specs cimport ArraySpec, make_spec, remember

cdef object SMALL, _new_array, _numpy_dtype
cdef dict _dtypes, _layouts


cdef object _dtype_key(dtype)
cdef tuple _layout(kind, array)


cdef class ArrayLeaf(Leaf):
    cdef object _array, _mask, _ordered
    cdef bint _is_direct
    cdef long long _start

    cdef object _address(self)


cdef object _bytes_of(array)
cdef object _empty(ArraySpec spec)
cpdef tuple empty(ArraySpec spec)
