cimport cython

from tensorpost.buffers.cursor cimport Output


cdef class TreeWriter(Output):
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
    cdef int insert_anchors(self, list anchors) except -1
    cdef inline int _head(self, int short_tag, int long_tag, Py_ssize_t count) except -1
    cdef inline int _sized(self, int tag, long long number) except -1
    cdef inline int _tagged(self, int tag, long long number, int size) except -1
