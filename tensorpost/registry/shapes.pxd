cimport cython

from tensorpost.wire.columns cimport all_are, fields_of, rows_of

cdef Py_ssize_t _FREE_ITEMS, _FREE_BYTES, _MAX_NESTING


cdef class Shape:
    cdef readonly object outer

    cdef str mismatch(self, data)
    cpdef check(self, data)
    cpdef bint fits_all(self, column) except -1


cdef class _Exact(Shape):
    cdef bint _is_text

    cdef str mismatch(self, data)
    cpdef bint fits_all(self, column) except -1


cdef class Int(Shape):
    cdef object _least, _most

    cdef str mismatch(self, data)
    cpdef bint fits_all(self, column) except -1


@cython.locals(number=cython.longlong)
cdef bint _within(list numbers, long long least, long long most) except -1


cdef class BigInt(Shape):
    cdef object _bits

    cdef str mismatch(self, data)


cdef class Choice(Shape):
    cdef frozenset _texts

    cdef str mismatch(self, data)


cdef class Instance(Shape):
    cdef tuple _bases

    cdef str mismatch(self, data)


cdef class Loaded(Shape):
    cdef str _module, _name
    cdef bint _subclasses

    cdef str mismatch(self, data)


cdef class OneOf(Shape):
    cdef readonly list alternatives
    cdef list _untyped
    cdef dict _by_type

    @cython.locals(shape=Shape)
    cdef str mismatch(self, data)
    @cython.locals(shape=Shape)
    cpdef bint fits_all(self, column) except -1


cdef class _Items(Shape):
    cdef list _shapes

    @cython.locals(shape=Shape, position=Py_ssize_t)
    cdef str mismatch(self, data)
    @cython.locals(shape=Shape, position=Py_ssize_t)
    cpdef bint fits_all(self, column) except -1


cdef class ListOf(Shape):
    cdef Shape _item
    cdef Py_ssize_t _most

    @cython.locals(position=Py_ssize_t)
    cdef str mismatch(self, data)


cdef class TupleOf(ListOf):
    pass


cdef class DictOf(Shape):
    cdef Shape _key, _value

    cdef str mismatch(self, data)


cdef class _Fields(Shape):
    cdef list _required
    cdef dict _shapes

    @cython.locals(shape=Shape)
    cdef str mismatch(self, data)


cdef class Nested(Shape):
    cdef Shape _leaf

    cdef str mismatch(self, data)
    cdef str _below(self, data, Py_ssize_t depth)
