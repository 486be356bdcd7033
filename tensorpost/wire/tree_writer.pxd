cimport cython

from tensorpost.buffers.cursor cimport Output, fits_word, packed_numbers

cdef dict _FIXED_EXTENSIONS
cdef int ANCHOR, BIG_INT, ENTRY, NUMBERS, TUPLE
cdef Py_ssize_t _LONG_TEXT


cdef class TreeWriter(Output):
    cdef bint atom(self, value) except -1
    cdef int document(self, value) except -1
    cdef bint plain(self, value) except -1
    @cython.locals(packed=bytes)
    cdef bint numbers(self, list items) except -1
    cpdef int mention(self, long long index, int flags, long long alias) except -1
    cdef inline int _extension(self, int code, bytes data) except -1
    cdef int constant(self, value) except -1
    cdef int real(self, double value) except -1
    cdef int integer(self, value) except -1
    cdef int _machine_integer(self, long long number) except -1
    @cython.locals(size=Py_ssize_t)
    cpdef int text(self, str value) except -1
    cdef int binary(self, bytes value) except -1
    cdef int list_head(self, Py_ssize_t count) except -1
    cpdef int map_head(self, Py_ssize_t count) except -1
    cdef int marker(self, int code) except -1
    cpdef int indexed(self, int code, long long index) except -1
    cdef int insert_anchors(self, list anchors, dict members) except -1
    cdef inline int _head(self, int short_tag, int long_tag, Py_ssize_t count) except -1
    cdef inline int _sized(self, int tag, long long number) except -1
    cdef inline int _tagged(self, int tag, long long number, int size) except -1
