cimport cython

from tensorpost.arrays.leaves cimport Leaf
from tensorpost.engine.pairing cimport LiveArray, Pair, Pairing
from tensorpost.engine.reading.direct cimport Read
from tensorpost.engine.reading.receiver cimport Receiver
from tensorpost.wire.nodes cimport ArrayNode


@cython.final
cdef class Placement:
    cdef public list plan
    cdef readonly dict values
    cdef readonly bint is_restored
    cdef Receiver _receiver
    cdef object _are_equal, _successors
    cdef list _problems, _matched, _doubles, _wholes
    cdef dict _fillers, _comparisons, _modules
    cdef set _refused

    @cython.locals(pairing=Pairing, again=Pairing, pair=Pair, position=Py_ssize_t)
    cpdef int match(self, root, target, bint sets_items) except -1
    @cython.locals(leaf=Leaf, first=Pair)
    cdef object _add(self, Pair pair, ArrayNode sent, LiveArray own)
    @cython.locals(fillers=list, pair=Pair, sent=ArrayNode, own=LiveArray)
    cdef int _plan_reads(self) except -1


cdef ArrayNode _sent(Pair pair)
cdef LiveArray _live(Pair pair)
@cython.locals(ends=dict, own=LiveArray, pair=Pair)
cdef bint _are_apart(list fillers) except -1
@cython.locals(placement=Placement)
cpdef Placement place(root, target, Receiver receiver, are_equal, bint sets_items)
