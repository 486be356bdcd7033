cimport cython

from tensorpost.arrays.leaves cimport Leaf
from tensorpost.buffers.access cimport MemoryReader
from tensorpost.encodings.blockwise cimport Candidate
from tensorpost.engine.pairing cimport Pair
from tensorpost.wire.nodes cimport ArrayNode
from tensorpost.wire.specs cimport ArraySpec

cdef object ProducedLeaf


@cython.locals(leaf=Leaf)
cpdef bint is_brief(flat) except -1
@cython.locals(pair=Pair, sent=ArrayNode, readers=dict, tried=set)
cdef object _find_bases(flat, base, registry)
cdef object _as_base(Leaf old, Leaf new)
@cython.locals(array=Candidate)
cdef int _try(encoding, list arrays, config) except -1
@cython.locals(spec=ArraySpec, sizes=list, digests=list, pieces=list)
cdef object _keep(encoding, Candidate array, list blocks, config)
