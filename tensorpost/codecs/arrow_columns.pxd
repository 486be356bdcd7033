cdef class Column:
    cdef public object buffers, children, codes, dictionary, layout, length, offset, validity, width


cdef class Rows:
    cdef readonly object start, stop, kept
