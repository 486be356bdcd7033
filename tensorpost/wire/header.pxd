cimport cython

from tensorpost.buffers.cursor cimport Input, Output

cdef Py_ssize_t _CHECKED_FROM, _MAC_CONTEXT, MAC_SIZE
cdef unsigned long long _ENDLESS


@cython.locals(output=Output)
cpdef bytes pack_head(bytes table, bytes tree, key, version=*)


@cython.final
@cython.no_gc
cdef class Header(Input):
    cdef readonly unsigned long long checksum, flags
    cdef readonly Py_ssize_t size, tree_end, tree_start
    cdef readonly object version

    cdef bint check(self, head, key) except -1
