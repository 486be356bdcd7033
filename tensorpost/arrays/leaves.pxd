from tensorpost.buffers.access cimport ByteReader


cdef class Leaf(ByteReader):
    cdef public object spec, key, value
    cdef public int flags


cdef class BytesLeaf(Leaf):
    pass
