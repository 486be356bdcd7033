"""The compiled twin of `cursor.py`, which has the documentation."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.datetime cimport datetime_new, import_datetime
from cpython.dict cimport PyDict_Next, PyDict_Size
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.list cimport PyList_Check, PyList_GET_ITEM, PyList_New, PyList_SET_ITEM
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject_GenericGetAttr, PyObject_GenericSetAttr
from cpython.ref cimport Py_INCREF, Py_XDECREF, Py_XINCREF
from cpython.sequence cimport PySequence_Fast_GET_ITEM, PySequence_Fast_GET_SIZE
from cpython.tuple cimport PyTuple_Check, PyTuple_GET_ITEM
from cpython.unicode cimport PyUnicode_1BYTE_DATA, PyUnicode_DecodeUTF8, PyUnicode_GET_LENGTH
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

cdef extern from "Python.h":
    bint PyUnicode_IS_COMPACT_ASCII(object)
    str PyUnicode_New(Py_ssize_t, Py_UCS4)
    object PyMemoryView_FromMemory(char*, Py_ssize_t, int)
    int PyBUF_WRITE
    PyObject* _new_block "PyBytes_FromStringAndSize"(const char*, Py_ssize_t) except NULL
    unsigned char* _block_data "(unsigned char*)PyBytes_AS_STRING"(PyObject*)
    int _PyBytes_Resize(PyObject**, Py_ssize_t) except -1
    Py_buffer* PyMemoryView_GET_BUFFER(object)
    void _set_item "PyList_SET_ITEM"(PyObject*, Py_ssize_t, PyObject*)
    ctypedef struct TypeSlots "PyTypeObject":
        void* tp_getattro
        object (*tp_descr_get)(object, object, object)
    bint PyGC_Disable()
    bint PyGC_Enable()

from types import GetSetDescriptorType, MemberDescriptorType

import numpy as np

COMPILED = True

import_datetime()

cdef tuple _FIELD_TYPES = (GetSetDescriptorType, MemberDescriptorType)
cdef object _ndarray = np.ndarray

cdef enum:
    _CACHED_KEYS = 1024
    _CACHED_INTS = 65536

cdef list _keys = [None] * _CACHED_KEYS
# Token IDs, indices and years come again and again. Each is made once, when it first comes.
cdef PyObject* _ints[_CACHED_INTS]


cdef inline unsigned char* _extended(Output output, Py_ssize_t size) except NULL:
    if size > output._capacity - output._size:
        output._grow(size)
    output._size += size
    return output._data + output._size - size


cdef class Output:
    def __cinit__(self):
        self._data, self._capacity = self._first_block, _FIRST_CAPACITY

    def __dealloc__(self):
        Py_XDECREF(self._block)

    cdef int _grow(self, Py_ssize_t more) except -1:
        # The block is a `bytes` object, so that `finish` can give it away uncopied.
        cdef Py_ssize_t capacity = self._size + max(more + _FIRST_CAPACITY, self._capacity)
        cdef Py_ssize_t size = self._size
        if self._block == NULL:
            self._block = _new_block(NULL, capacity)
            memcpy(_block_data(self._block), self._data, size)
        else:
            self._data, self._size, self._capacity = self._first_block, 0, _FIRST_CAPACITY
            _PyBytes_Resize(&self._block, capacity)  # if it fails, the block is gone
        self._data, self._size, self._capacity = _block_data(self._block), size, capacity
        return 0

    cdef bytes finish(self):
        cdef Py_ssize_t size = self._size
        self._data, self._size, self._capacity = self._first_block, 0, _FIRST_CAPACITY
        if self._block == NULL:
            return PyBytes_FromStringAndSize(<char*>self._data, size)
        _PyBytes_Resize(&self._block, size)
        cdef bytes written = <bytes>self._block
        Py_XDECREF(self._block)
        self._block = NULL
        return written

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
        cdef bytes copy
        self.position = 0
        if type(data) is memoryview and type(data.obj) is bytes and data.c_contiguous:
            # A view of its own, which nobody else can release, keeps the bytes alive.
            self._owner = memoryview(data)
            self._data = <const unsigned char*>PyMemoryView_GET_BUFFER(self._owner).buf
            self._size = PyMemoryView_GET_BUFFER(self._owner).len
        else:
            self._owner = copy = data if type(data) is bytes else bytes(data)
            self._data, self._size = copy, len(copy)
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
        cdef const unsigned char* data = _taken(self, size)
        cdef unsigned char bits = 0
        cdef Py_ssize_t index
        if 1 < size < 32:  # for short ASCII, the decoder's setup costs more than the copy
            for index in range(size):
                bits |= data[index]
            if bits < 0x80:
                text = PyUnicode_New(size, 0x7F)
                memcpy(PyUnicode_1BYTE_DATA(text), data, size)
                return text
        return PyUnicode_DecodeUTF8(<const char*>data, size, "surrogatepass")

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

    cdef list take_numbers(self, int code, Py_ssize_t size):
        cdef const unsigned char* data = _taken(self, size)
        cdef int width = _width_of(code)
        if size % width:
            raise ValueError
        cdef list numbers = PyList_New(size // width)
        cdef Py_ssize_t index
        cdef double real
        for index in range(size // width):
            if code == c"d":
                memcpy(&real, data + 8 * index, 8)
                _place(numbers, index, real)
            else:
                _place(numbers, index, _int(_load(data, index, width, code >= c"a")))
        return numbers


cdef inline object _int(int64_t number):
    if not 0 <= number < _CACHED_INTS:
        return number
    if _ints[number] == NULL:
        made = <object>number
        Py_INCREF(made)
        _ints[number] = <PyObject*>made
    return <object>_ints[number]


cdef inline void _place(list items, Py_ssize_t index, item) noexcept:
    Py_INCREF(item)
    PyList_SET_ITEM(items, index, item)


cdef int _width_of(int code) except -1:
    if code == c"b" or code == c"B":
        return 1
    if code == c"h" or code == c"H":
        return 2
    if code == c"i" or code == c"I":
        return 4
    if code == c"q" or code == c"d":
        return 8
    raise ValueError


cdef inline int64_t _load(
    const unsigned char* data, Py_ssize_t index, int width, bint is_signed
) noexcept:
    cdef uint16_t two
    cdef uint32_t four
    cdef int64_t eight
    if width == 1:
        return <int64_t><int8_t>data[index] if is_signed else <int64_t>data[index]
    if width == 2:
        memcpy(&two, data + 2 * index, 2)
        return <int64_t><int16_t>two if is_signed else <int64_t>two
    if width == 4:
        memcpy(&four, data + 4 * index, 4)
        return <int64_t><int32_t>four if is_signed else <int64_t>four
    memcpy(&eight, data + 8 * index, 8)
    return eight


cdef inline void _store(char* data, Py_ssize_t index, int width, int64_t number) noexcept:
    # The machine is little-endian, so the low bytes come first.
    if width == 1:
        data[index] = <char>number
    elif width == 2:
        memcpy(data + 2 * index, &number, 2)
    elif width == 4:
        memcpy(data + 4 * index, &number, 4)
    else:
        memcpy(data + 8 * index, &number, 8)


cdef inline uint32_t* _slot_of(Memo memo, PyObject* value) noexcept:
    """Open addressing. A slot holds an object's number plus 1, and half of them are empty."""
    cdef size_t mask = 2 * memo._capacity - 1
    cdef size_t at = ((<uint64_t><size_t>value * 0x9E3779B97F4A7C15ULL) >> 32) & mask
    while memo._slots[at] and memo._met[memo._slots[at] - 1].value != value:
        at = (at + 1) & mask
    return memo._slots + at


cdef inline Py_ssize_t _meet(Memo memo, PyObject* value, long long mark) except -2:
    if memo.count == memo._capacity:
        memo._grow(memo.count + 1)
    cdef uint32_t* slot = _slot_of(memo, value)
    if slot[0]:
        return slot[0] - 1
    Py_INCREF(<object>value)
    memo._met[memo.count].value, memo._met[memo.count].mark = value, mark
    memo.count += 1
    slot[0] = memo.count
    return -1


@cython.no_gc
cdef class Memo:
    def __cinit__(self):
        self._met, self._slots, self._capacity = self._first_met, self._first_slots, _FIRST_MET

    def __dealloc__(self):
        while self.count:
            self.count -= 1
            Py_XDECREF(self._met[self.count].value)
        if self._capacity > _FIRST_MET:
            PyMem_Free(self._met)

    cdef int _grow(self, Py_ssize_t least) except -1:
        cdef Py_ssize_t number, capacity = (4 if self.count < 1 << 16 else 2) * self._capacity
        while capacity < least:
            capacity *= 2
        cdef Met* block = <Met*>PyMem_Malloc(capacity * (sizeof(Met) + 2 * sizeof(uint32_t)))
        if block == NULL or capacity > 1 << 30:
            PyMem_Free(block)
            raise MemoryError
        memcpy(block, self._met, self.count * sizeof(Met))
        if self._capacity > _FIRST_MET:
            PyMem_Free(self._met)
        self._met, self._slots, self._capacity = block, <uint32_t*>(block + capacity), capacity
        memset(self._slots, 0, 2 * capacity * sizeof(uint32_t))
        for number in range(self.count):
            _slot_of(self, self._met[number].value)[0] = number + 1
        return 0

    cdef Py_ssize_t meet(self, value, long long mark) except -2:
        return _meet(self, <PyObject*>value, mark)

    cdef bint meet_all(self, list values, long long mark) except -1:
        cdef Py_ssize_t index, before = self.count
        if before + len(values) > self._capacity:
            self._grow(before + len(values))
        for index in range(len(values)):
            if _meet(self, PyList_GET_ITEM(values, index), mark) >= 0:
                # Emptying slots in the reverse order of their filling breaks no probe.
                while self.count > before:
                    _slot_of(self, self._met[self.count - 1].value)[0] = 0
                    self.count -= 1
                    Py_XDECREF(self._met[self.count].value)
                return False
        return True

    cdef object value(self, Py_ssize_t number):
        if not 0 <= number < self.count:
            raise IndexError
        return <object>self._met[number].value

    cdef long long mark(self, Py_ssize_t number) except? -1:
        if not 0 <= number < self.count:
            raise IndexError
        return self._met[number].mark

    cdef int set_marks(self, Py_ssize_t start, Py_ssize_t stop, long long mark) except -1:
        cdef Py_ssize_t number
        if start < 0 or stop > self.count:
            raise IndexError
        for number in range(start, stop):
            self._met[number].mark = mark
        return 0


cpdef bint fits_word(number) except -1:
    cdef int overflow
    PyLong_AsLongLongAndOverflow(number, &overflow)
    return not overflow


cdef inline char _code_for(int64_t least, int64_t most) noexcept:
    if least >= 0 and most <= 0xFFFFFFFFLL:
        return c"B" if most <= 0xFF else c"H" if most <= 0xFFFF else c"I"
    if least >= -0x80 and most < 0x80:
        return c"b"
    if least >= -0x8000 and most < 0x8000:
        return c"h"
    return c"i" if least >= -0x80000000LL and most < 0x80000000LL else c"q"


cpdef bint are_all(list items, cls) noexcept:
    cdef Py_ssize_t index
    for index in range(len(items)):
        if <PyObject*>PyList_GET_ITEM(items, index).ob_type != <PyObject*>cls:
            return False
    return True


cpdef bytes packed_numbers(list numbers):
    try:
        return _packed_numbers(numbers)
    except OverflowError:
        return None


cdef bytes _packed_numbers(list numbers):
    # No Python code runs in these loops, so the list cannot change under them.
    cdef Py_ssize_t index, count = len(numbers)
    cdef bint are_floats = type(numbers[0]) is float
    if type(numbers[count - 1]) is not type(numbers[0]):
        return None
    cdef bytes wide = PyBytes_FromStringAndSize(NULL, 1 + 8 * count)
    cdef char* data = wide
    cdef int64_t number, least = 0, most = 0
    cdef double real
    cdef PyObject* item
    for index in range(count):
        item = PyList_GET_ITEM(numbers, index)
        if are_floats:
            if <PyObject*>item.ob_type != <PyObject*>float:
                return None
            real = PyFloat_AS_DOUBLE(<object>item)
            memcpy(data + 1 + 8 * index, &real, 8)
            continue
        if <PyObject*>item.ob_type != <PyObject*>int:
            return None
        number = <int64_t><object>item
        least, most = min(least, number), max(most, number)
        memcpy(data + 1 + 8 * index, &number, 8)
    data[0] = c"d" if are_floats else _code_for(least, most)
    cdef int width = _width_of(data[0])
    if width == 8:
        return wide
    cdef bytes narrow = PyBytes_FromStringAndSize(NULL, 1 + width * count)
    cdef char* place = narrow
    place[0] = data[0]
    for index in range(count):
        _store(place + 1, index, width, _load(<unsigned char*>data + 1, index, 8, True))
    return narrow


cdef inline int _index_width(Py_ssize_t count) noexcept:
    return 1 if count <= 1 << 8 else 2 if count <= 1 << 16 else 4


cdef bytes _widened(const char* data, Py_ssize_t done, Py_ssize_t count, int width):
    cdef bytes wider = PyBytes_FromStringAndSize(NULL, 2 * width * count)
    cdef Py_ssize_t index
    for index in range(done):
        _store(wider, index, 2 * width, _load(<const unsigned char*>data, index, width, False))
    return wider


cpdef tuple first_mentions(list items, Py_ssize_t most):
    cdef Memo memo = Memo.__new__(Memo)
    cdef Py_ssize_t index, number = 0, count = len(items)
    cdef PyObject* last = NULL
    cdef int width = 1
    cdef bytes indices = PyBytes_FromStringAndSize(NULL, count)
    cdef char* data = indices
    for index in range(count):
        if PyList_GET_ITEM(items, index) != last:
            last = PyList_GET_ITEM(items, index)
            number = _meet(memo, last, 0)
            if number < 0:
                number = memo.count - 1
                if memo.count > most:
                    return None
                if _index_width(memo.count) > width:
                    indices = _widened(data, index, count, width)
                    data, width = indices, 2 * width
        _store(data, index, width, number)
    return [memo.value(index) for index in range(memo.count)], indices


cpdef list picked(list choices, bytes indices):
    cdef int width = _index_width(len(choices))
    if len(indices) % width:
        raise ValueError
    cdef Py_ssize_t index, number, count = len(indices) // width
    cdef const unsigned char* data = indices
    cdef list items = PyList_New(count)
    for index in range(count):
        number = _load(data, index, width, False)
        if number >= len(choices):
            raise IndexError
        _place(items, index, <object>PyList_GET_ITEM(choices, number))
    return items


def fields_by_position(list rows):
    cdef Py_ssize_t index, position, count = len(rows), size = len(rows[0])
    cdef list fields = [[None] * count for _ in range(size)]
    cdef PyObject* row
    for index in range(min(count, len(rows))):
        row = PyList_GET_ITEM(rows, index)
        if not (PyTuple_Check(<object>row) or PyList_Check(<object>row)):
            raise TypeError
        if PySequence_Fast_GET_SIZE(<object>row) != size:
            return None
        for position in range(size):
            _replace_none(fields, position, index, PySequence_Fast_GET_ITEM(<object>row, position))
    return fields


def fields_by_key(list rows, tuple keys):
    cdef Py_ssize_t index, position, at, count = len(rows)
    cdef list fields = [[None] * count for _ in keys]
    cdef PyObject *row
    cdef PyObject *key
    cdef PyObject *item
    for index in range(min(count, len(rows))):
        row = PyList_GET_ITEM(rows, index)
        if PyDict_Size(<object>row) != len(keys):
            return None
        at = 0
        for position in range(len(keys)):
            PyDict_Next(<object>row, &at, &key, &item)
            if key != PyTuple_GET_ITEM(keys, position):
                if type(<object>key) is not str or <str>key != <str>keys[position]:
                    return None
            _replace_none(fields, position, index, item)
    return fields


cdef inline void _replace_none(
    list fields, Py_ssize_t position, Py_ssize_t index, PyObject* item
) noexcept:
    Py_XINCREF(item)
    _set_item(PyList_GET_ITEM(fields, position), index, item)
    Py_XDECREF(<PyObject*>None)


def attribute_column(list values, str name):
    if not values:
        return []
    # A slot or a compiled field is found once for all values, and not once for each.
    cls = type(values[0])
    field = getattr(cls, name, None)
    is_direct = (
        type(field) in _FIELD_TYPES
        and (<TypeSlots*>cls).tp_getattro == <void*>PyObject_GenericGetAttr
        and any([vars(base).get(name) is field for base in cls.__mro__])
    )
    if not (is_direct and are_all(values, cls)):
        return [getattr(value, name) for value in values]
    cdef object (*get)(object, object, object)
    get = (<TypeSlots*>(<PyObject*>field).ob_type).tp_descr_get
    return [get(field, value, cls) for value in values]


def datetimes_of(list fields, list zones):
    cdef list years, months, days, hours, minutes, seconds, micros
    cdef Py_ssize_t at
    years, months, days, hours, minutes, seconds, micros = fields
    return [
        datetime_new(
            years[at], months[at], days[at], hours[at], minutes[at], seconds[at], micros[at],
            zones[at],
        )
        for at in range(len(zones))
    ]


cpdef bint pause_collector() noexcept:
    return PyGC_Disable()


cpdef int resume_collector(bint paused) noexcept:
    return paused and PyGC_Enable()


cpdef int set_attribute(value, name, item) except -1:
    return PyObject_GenericSetAttr(value, name, item)


cdef struct ArrayHead:  # how every numpy array starts, which all compiled extensions rely on
    PyObject head
    char* data


cpdef object array_address(array):
    if type(array) is _ndarray:
        return <size_t>(<ArrayHead*><PyObject*>array).data
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef size_t address = <size_t>view.buf
    PyBuffer_Release(&view)
    return address


cpdef int copy_memory(size_t target, size_t source, size_t size) noexcept:
    memcpy(<void*>target, <const void*>source, size)


cpdef tuple new_bytes(Py_ssize_t size):
    cdef bytes value = PyBytes_FromStringAndSize(NULL, size)
    return value, <size_t><char*>value


cpdef object memory_at(size_t address, Py_ssize_t size):
    return PyMemoryView_FromMemory(<char*>address, size, PyBUF_WRITE)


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
