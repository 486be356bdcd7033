cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint32_t

cdef enum:
    _FIRST_CAPACITY = 256
    _FIRST_MET = 8


cdef class Output:
    cdef PyObject* _block
    cdef unsigned char* _data
    cdef Py_ssize_t _size, _capacity
    cdef unsigned char[_FIRST_CAPACITY] _first_block

    cdef int _grow(self, Py_ssize_t more) except -1
    cpdef Py_ssize_t tell(self) noexcept
    cdef int put_byte(self, unsigned char byte) except -1
    cdef int put_big(self, long long number, int size) except -1
    cdef int put_little(self, unsigned long long number, int size) except -1
    cdef int put_double(self, double number) except -1
    cdef int put_bytes(self, bytes data) except -1
    cdef Py_ssize_t text_size(self, str text) except -1
    cdef int put_text(self, str text) except -1
    cpdef bytes since(self, Py_ssize_t start)
    cdef bytes finish(self)
    cdef int truncate(self, Py_ssize_t size) except -1


cdef class Input:
    cdef object _owner
    cdef const unsigned char* _data
    cdef Py_ssize_t _size
    cdef public Py_ssize_t position

    cdef int start(self, data) except -1
    cdef Py_ssize_t remaining(self) noexcept
    cdef int peek(self) except -1
    cdef int take_byte(self) except -1
    cdef bytes take_bytes(self, Py_ssize_t size)
    cdef unsigned long long take_unsigned(self, int size) except? 0xFFFFFFFFFFFFFFFF
    cdef long long take_signed(self, int size) except? -1
    cdef unsigned long long take_little(self, int size) except? 0xFFFFFFFFFFFFFFFF
    cdef double take_float(self, int size) except? -1
    cdef str take_text(self, Py_ssize_t size)
    cdef str take_key(self, Py_ssize_t size)
    cdef list take_numbers(self, int code, Py_ssize_t size)


cdef struct Met:
    PyObject* value
    long long mark


@cython.no_gc
cdef class Memo:
    cdef Met* _met
    cdef uint32_t* _slots
    cdef Py_ssize_t _capacity
    cdef Met[_FIRST_MET] _first_met
    cdef uint32_t[2 * _FIRST_MET] _first_slots
    cdef readonly Py_ssize_t count

    cdef int _grow(self, Py_ssize_t least) except -1
    cdef Py_ssize_t meet(self, value, long long mark) except -2
    cdef bint meet_all(self, list values, long long mark) except -1
    cdef object value(self, Py_ssize_t number)
    cdef long long mark(self, Py_ssize_t number) except? -1
    cdef int set_marks(self, Py_ssize_t start, Py_ssize_t stop, long long mark) except -1


cpdef bint fits_word(number) except -1
cpdef bint are_all(list items, cls) noexcept
cpdef bytes packed_numbers(list numbers)
cpdef tuple first_mentions(list items, Py_ssize_t most)
cpdef list picked(list choices, bytes indices)
cpdef bint pause_collector() noexcept
cpdef int resume_collector(bint paused) noexcept
cpdef int set_attribute(value, name, item) except -1

cpdef object array_address(array)
cpdef int copy_memory(size_t target, size_t source, size_t size) noexcept
cpdef tuple new_bytes(Py_ssize_t size)
cpdef object memory_at(size_t address, Py_ssize_t size)
cpdef bytes bytes_at(size_t address, Py_ssize_t size)
cpdef int copy_to(size_t address, data, Py_ssize_t start, Py_ssize_t size) except -1
