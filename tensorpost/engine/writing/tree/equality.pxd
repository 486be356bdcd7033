cimport cython

from tensorpost.wire.tree_writer cimport TreeWriter

cdef Py_ssize_t _LARGE, _HASHED_SIZE, _SAMPLE

cpdef bint is_large(value) except -1
@cython.locals(parts=tuple)
cdef Py_ssize_t _room_after(value, Py_ssize_t room) except? -1


@cython.final
cdef class Equality(TreeWriter):
    cdef dict _by_id, _by_key, _large, _looks, _numbers, _runs_of_bytes, _texts
    cdef object _registry

    cdef object representative(self, value)
    cdef object _data_of(self, value)
    cdef object written_as(self, value)
    @cython.locals(size=Py_ssize_t, middle=Py_ssize_t)
    cdef object _text(self, value)
    cdef dict _table(self, value)
    @cython.locals(pending=list, size=Py_ssize_t, is_composite=bint)
    cdef object _composite(self, value)
    @cython.locals(parts=list, firsts=list, position=Py_ssize_t)
    cdef bytes _key(self, value)
