cimport cython

from tensorpost.arrays.leaves cimport Leaf
from tensorpost.buffers.access cimport ByteWriter
from tensorpost.buffers.cursor cimport array_address, copy_to
from tensorpost.buffers.digests cimport digest
from tensorpost.wire.message cimport Message
from tensorpost.wire.specs cimport ArraySpec
from tensorpost.wire.table cimport BodyInfo, Entry


@cython.final
cdef class AtAddress(ByteWriter):
    cdef readonly size_t address


@cython.final
cdef class Read:
    cdef readonly Message message
    cdef readonly Entry entry
    cdef readonly object box, destination
    cdef readonly size_t address

    @cython.locals(entry=Entry, writer=AtAddress, leaf=Leaf, ours=ArraySpec, theirs=ArraySpec)
    cpdef bint find_address(self) except -1


@cython.final
cdef class _Neighbours(ByteWriter):
    cdef list _reads, _starts

    @cython.locals(
        read=Read, index=Py_ssize_t, first=Py_ssize_t, last=Py_ssize_t, at=Py_ssize_t,
        start=Py_ssize_t, stop=Py_ssize_t,
    )
    cpdef object write(self, offset, data)


@cython.locals(read=Read, run=list, is_small=bint)
cpdef list targets_of(list reads)
cpdef object _offset_of(Read read)
@cython.locals(
    read=Read, is_verified=list, address=size_t, size=Py_ssize_t, chunk_size=Py_ssize_t,
    start=Py_ssize_t, stop=Py_ssize_t, chunk=Py_ssize_t, end=Py_ssize_t, count=Py_ssize_t,
)
cpdef bint copy_at_once(list reads, BodyInfo body, data) except -1
