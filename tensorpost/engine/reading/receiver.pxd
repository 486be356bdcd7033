cimport cython

from tensorpost.buffers.access cimport ByteWriter
from tensorpost.buffers.digests cimport memory_digests
from tensorpost.wire.message cimport Message
from tensorpost.wire.table cimport BodyInfo, Entry, Table


cdef class Receiver:
    cdef readonly object arrays, config, controls, options, registry
    cdef readonly bint wants_all_as_sent

    cpdef object spec(self, sent)
    cpdef object backend(self, spec)
    cpdef object device(self, kind)


@cython.final
cdef class NewArrays:
    cdef public list plan
    cdef dict _flagged, _mapped, _values
    cdef list _made
    cdef Receiver _receiver

    @cython.locals(entry=Entry)
    cdef int add_all(self, Message message) except -1
    cdef object _copying_backend(self, spec)
    @cython.locals(table=Table, body=BodyInfo)
    cdef object _verified_small_body(self, Message message)
    cpdef object run(self, controls, bases=*, spares=*)
    cpdef object get(self, key, sent, int flags, Py_ssize_t alias=*)
    cdef int _remember(self, key, Message message, Entry entry, spec, array) except -1
    cdef ByteWriter _allocate(self, Message message, Entry entry, spec)
