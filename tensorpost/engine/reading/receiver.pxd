cimport cython

from tensorpost.buffers.access cimport ByteWriter
from tensorpost.engine.reading.direct cimport AtAddress, Read
from tensorpost.engine.reading.plan cimport run
from tensorpost.wire.message cimport Message
from tensorpost.wire.nodes cimport ArrayNode
from tensorpost.wire.specs cimport ArraySpec
from tensorpost.wire.table cimport Entry


cdef dict _BUILT_IN


cdef class Receiver:
    cdef readonly object arrays, config, controls, registry
    cdef readonly bint copies, wants_all_as_sent

    cpdef ArraySpec spec(self, ArraySpec sent)
    cpdef object backend(self, ArraySpec spec)
    cpdef object device(self, kind)


@cython.final
cdef class NewArrays:
    cdef public list plan
    cdef dict _mentions, _mapped, _values, _views
    cdef list _made, _gathering
    cdef object _backend
    cdef ArraySpec _last_spec
    cdef Receiver _receiver

    @cython.locals(entry=Entry)
    cpdef int add_all(self, Message message) except -1
    @cython.locals(spec=ArraySpec)
    cpdef object add_entry(self, Message message, Entry entry)
    @cython.locals(writer=ByteWriter)
    cdef int _add_new(self, Message message, Entry entry, ArraySpec spec) except -1
    cdef ByteWriter _on_host(self, ArraySpec spec)
    cpdef object add(self, ArrayNode node, box=*)
    @cython.locals(read=Read)
    cpdef int settle(self) except -1
    cpdef int run(self, controls, bases=*, spares=*) except -1
    cpdef int finish(self) except -1
    cpdef object get(self, key, ArraySpec sent, int flags, Py_ssize_t alias=*)
    cpdef object value(self, ArrayNode node)
    cdef int _remember(self, key, Message message, Entry entry, ArraySpec spec, array) except -1
    cdef ByteWriter _allocate(self, Message message, Entry entry, ArraySpec spec)
