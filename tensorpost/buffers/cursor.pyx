"""The compiled twin of `cursor.py`, which has the documentation."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.unicode cimport PyUnicode_1BYTE_DATA, PyUnicode_DecodeUTF8, PyUnicode_GET_LENGTH
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

cdef extern from "Python.h":
    bint PyUnicode_IS_COMPACT_ASCII(object)

COMPILED = True

cdef enum:
    _CACHED_KEYS = 1024

cdef list _keys = [None] * _CACHED_KEYS


cdef inline unsigned char* _extended(Output output, Py_ssize_t size) except NULL:
    if size > output._capacity - output._size:
        output._grow(size)
    output._size += size
    return output._data + output._size - size


cdef class Output:
    def __cinit__(self):
        self._data, self._capacity = self._inline, _INLINE

    def __dealloc__(self):
        if self._capacity > _INLINE:
            PyMem_Free(self._data)

    cdef int _grow(self, Py_ssize_t more) except -1:
        cdef bint is_inline = self._capacity == _INLINE
        cdef Py_ssize_t capacity = self._size + max(more, self._capacity)
        cdef void* data = PyMem_Realloc(NULL if is_inline else self._data, capacity)
        if data == NULL:
            raise MemoryError
        if is_inline:
            memcpy(data, self._data, self._size)
        self._data, self._capacity = <unsigned char*>data, capacity
        return 0

    cpdef Py_ssize_t tell(self) noexcept:
        return self._size

    cdef int put_byte(self, unsigned char byte) except -1:
        _extended(self, 1)[0] = byte
        return 0

    cdef int put_big(self, long long number, int size) except -1:
        cdef unsigned char* place = _extended(self, size)
        cdef int index
        for index in range(size):
            place[index] = <unsigned char>(<uint64_t>number >> 8 * (size - 1 - index))
        return 0

    cdef int put_little(self, unsigned long long number, int size) except -1:
        cdef unsigned char* place = _extended(self, size)
        cdef int index
        for index in range(size):
            place[index] = <unsigned char>(<uint64_t>number >> 8 * index)
        return 0

    cdef int put_double(self, double number) except -1:
        cdef long long bits
        memcpy(&bits, &number, 8)
        return Output.put_big(self, bits, 8)

    cdef int put_bytes(self, bytes data) except -1:
        memcpy(_extended(self, len(data)), <const char*>data, len(data))
        return 0

    cdef Py_ssize_t text_size(self, str text) except -1:
        if PyUnicode_IS_COMPACT_ASCII(text):
            return PyUnicode_GET_LENGTH(text)
        return len(text.encode("utf-8", "surrogatepass"))

    cdef int put_text(self, str text) except -1:
        if not PyUnicode_IS_COMPACT_ASCII(text):
            return self.put_bytes(text.encode("utf-8", "surrogatepass"))
        cdef Py_ssize_t size = PyUnicode_GET_LENGTH(text)
        memcpy(_extended(self, size), PyUnicode_1BYTE_DATA(text), size)
        return 0

    cpdef bytes since(self, Py_ssize_t start):
        if not 0 <= start <= self._size:
            raise IndexError
        return PyBytes_FromStringAndSize(<char*>self._data + start, self._size - start)

    cdef int truncate(self, Py_ssize_t size) except -1:
        if not 0 <= size <= self._size:
            raise IndexError
        self._size = size
        return 0


cdef inline const unsigned char* _taken(Input source, Py_ssize_t size) except NULL:
    if size < 0 or source.position < 0 or size > source._size - source.position:
        raise IndexError
    source.position += size
    return source._data + source.position - size


cdef inline uint64_t _big(const unsigned char* data, int size) noexcept:
    cdef uint64_t number = 0
    cdef int index
    for index in range(size):
        number = number << 8 | data[index]
    return number


cdef class Input:
    cdef int start(self, data) except -1:
        self._owner = data if type(data) is bytes else bytes(data)
        self._data, self._size, self.position = self._owner, len(self._owner), 0
        return 0

    cdef Py_ssize_t remaining(self) noexcept:
        return self._size - self.position

    cdef int peek(self) except -1:
        cdef int byte = _taken(self, 1)[0]
        self.position -= 1
        return byte

    cdef int take_byte(self) except -1:
        return _taken(self, 1)[0]

    cdef bytes take_bytes(self, Py_ssize_t size):
        return PyBytes_FromStringAndSize(<const char*>_taken(self, size), size)

    cdef unsigned long long take_unsigned(self, int size) except? 0xFFFFFFFFFFFFFFFF:
        return _big(_taken(self, size), size)

    cdef long long take_signed(self, int size) except? -1:
        cdef uint64_t sign = <uint64_t>1 << (8 * size - 1)
        return <long long>((Input.take_unsigned(self, size) ^ sign) - sign)

    cdef unsigned long long take_little(self, int size) except? 0xFFFFFFFFFFFFFFFF:
        cdef const unsigned char* data = _taken(self, size)
        cdef uint64_t number = 0
        cdef int index
        for index in range(size):
            number |= <uint64_t>data[index] << 8 * index
        return number

    cdef double take_float(self, int size) except? -1:
        cdef uint64_t bits = _big(_taken(self, 8), 8) if size == 8 else _big(_taken(self, 4), 4)
        cdef uint32_t fewer_bits = <uint32_t>bits
        cdef double number
        cdef float single
        if size == 8:
            memcpy(&number, &bits, 8)
            return number
        memcpy(&single, &fewer_bits, 4)
        return single

    cdef str take_text(self, Py_ssize_t size):
        return PyUnicode_DecodeUTF8(<const char*>_taken(self, size), size, "surrogatepass")

    cdef str take_key(self, Py_ssize_t size):
        cdef const unsigned char* data = _taken(self, size)
        cdef uint32_t slot = 0
        cdef Py_ssize_t index
        for index in range(size):
            slot = slot * 31 + data[index]
        slot %= _CACHED_KEYS
        key = _keys[slot]
        if key is not None and PyUnicode_GET_LENGTH(key) == size:
            if memcmp(PyUnicode_1BYTE_DATA(key), data, size) == 0:
                return key
        key = PyUnicode_DecodeUTF8(<const char*>data, size, "surrogatepass")
        if PyUnicode_IS_COMPACT_ASCII(key):
            _keys[slot] = key
        return key


cpdef object array_address(array):
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef size_t address = <size_t>view.buf
    PyBuffer_Release(&view)
    return address


cpdef bytes bytes_at(size_t address, Py_ssize_t size):
    return PyBytes_FromStringAndSize(<const char*>address, size)


cpdef int copy_to(size_t address, data, Py_ssize_t start, Py_ssize_t size) except -1:
    cdef Py_buffer view
    PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
    try:
        if start < 0 or size < 0 or size > view.len - start:
            raise ValueError
        memcpy(<void*>address, <const char*>view.buf + start, size)
    finally:
        PyBuffer_Release(&view)
    return 0
