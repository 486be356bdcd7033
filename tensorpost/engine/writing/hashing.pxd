cimport cython

from tensorpost.buffers.access cimport ByteReader
from tensorpost.buffers.cursor cimport Output
from tensorpost.wire.nodes cimport ArrayNode
from tensorpost.wire.specs cimport ArraySpec

cdef object _new_sha256, SMALL


@cython.locals(reader=ByteReader, parts=list, blocks=list)
cpdef list hash_blocks(readers, hasher)
cpdef bytes _sha256(data)


cdef class _Hasher(Output):
    cdef list _contents
    cdef dict _forms, _hashes, _labels

    cdef bytes _joined(self, str tag, list parts)
    @cython.locals(spec=ArraySpec)
    cdef bytes _array(self, ArrayNode node)


cdef bytes _atom(value)
