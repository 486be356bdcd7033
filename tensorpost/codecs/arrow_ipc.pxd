cimport cython


cdef class Table:
    cdef readonly bytes data
    cdef long long _fields, _start

    @cython.locals(number=cython.longlong, byte=cython.longlong, position=cython.int)
    cdef long long _read(self, long long at, int size) except? -1
    @cython.locals(slot=cython.int, offset=cython.longlong)
    cpdef long long find(self, int field) except? -1
    @cython.locals(at=cython.longlong)
    cpdef long long number(self, int field, int size) except? -1
    cpdef Table table(self, int field)
    @cython.locals(at=cython.longlong)
    cpdef long long start_of(self, int field) except? -1
    @cython.locals(start=cython.longlong, size=cython.longlong)
    cpdef bytes raw(self, int field, int width)
    cpdef list counts(self, int field, int each)
    cpdef list tables(self, int field)


cdef class Schema:
    cdef readonly list fields
    cdef readonly dict dictionaries
    cdef readonly bint has_decimals, has_views
    cdef long long _allowance

    @cython.locals(pair=Table, field=Table)
    cdef _check(self, list fields, list pairs, int depth)
    cdef _count(self, long long size)


cdef _check_batch(Table batch, body_size)
@cython.locals(message=Table, header=Table)
cpdef check_stream(stream)
