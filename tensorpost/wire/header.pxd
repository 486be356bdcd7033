cimport cython

from tensorpost.buffers.cursor cimport Input, Output, array_address, copy_to

cdef Py_ssize_t _CHECKED_FROM, _COPIED, _HEADER_SIZE, _MAC_CONTEXT, _MAX_TREE_BYTES, MAC_SIZE
cdef int _NEWEST, _SIGNED
cdef bytes _MAGIC
cdef object _DEFAULT, _checksum
cdef unsigned long long _ENDLESS


@cython.locals(output=Output, head=bytes)
cpdef bytes pack_head(bytes table, bytes tree, key, version=*)


@cython.final
cdef class Header(Input):
    cdef readonly unsigned long long checksum, flags
    cdef readonly Py_ssize_t size, tree_end, tree_start
    cdef readonly int version

    cdef bint check(self, head, key) except -1
