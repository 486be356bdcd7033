cdef enum:
    _INLINE = 256


cdef class Output:
    cdef unsigned char* _data
    cdef Py_ssize_t _size, _capacity
    cdef unsigned char[_INLINE] _inline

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
    cdef int truncate(self, Py_ssize_t size) except -1


cdef class Input:
    cdef bytes _owner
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


cpdef object array_address(array)
cpdef bytes bytes_at(size_t address, Py_ssize_t size)
cpdef int copy_to(size_t address, data, Py_ssize_t start, Py_ssize_t size) except -1
