cimport cython

from tensorpost.arrays.leaves cimport Leaf
# Under another name, since a cimported one cannot be imported from here.
from tensorpost.engine.reading.direct cimport Read as CRead, copy_at_once
from tensorpost.wire.message cimport Message
from tensorpost.wire.table cimport BodyInfo, Entry


@cython.locals(read=CRead, leaf=Leaf, tensors=list, have_addresses=bint)
cpdef int run(list plan, controls, bases=*, spares=*, mapped=*) except -1
@cython.locals(read=CRead, message=Message, body=BodyInfo)
cdef bint _copied_at_once(list plan) except -1
@cython.locals(read=CRead, seen=set, repeated=set)
cdef set _repeated_entries(list plan)
@cython.locals(read=CRead, entry=Entry, body=BodyInfo, by_address=dict, is_plain=bint)
cdef int _sort_out(list plan, dict jobs, dict sinks, bases, spares, mapped) except -1
