cimport cython

from tensorpost.wire.packing cimport unpack_plain
from tensorpost.wire.specs cimport ArraySpec, read_spec, remember
from tensorpost.wire.tree_writer cimport TreeWriter

cdef Py_ssize_t _CACHED_SIZE, _ROW
cdef bytes _EMPTY
cdef list _PADDINGS
cdef dict DIGEST_SIZES, _packed_types, _read_types


cdef class BodyInfo:
    cdef readonly object ref, size, chunk_size, algorithm
    cdef public object digests

    cpdef object digest(self, chunk)


cdef class Entry:
    cdef readonly ArraySpec spec
    cdef readonly object body, offset, size, encoding, view


cdef class Table:
    cdef readonly object types
    cdef readonly list bodies, entries
    cdef public bytes sums

    @cython.locals(first=BodyInfo)
    cpdef object attached_size(self)
    @cython.locals(entry=Entry)
    cpdef object array_bytes(self)
    @cython.locals(last=BodyInfo)
    cpdef bint has_refs(self) except -1


@cython.locals(entry=Entry, b=BodyInfo, forms=dict, rows=TreeWriter, writer=TreeWriter)
cdef bytes _packed(Table table, aligned_after)
cpdef bytes pack_table(Table table, aligned_after=*)
@cython.locals(body=BodyInfo)
cdef Table _read(data, limits, tree_size)
@cython.locals(table=Table)
cpdef Table read_table(data, limits, tree_size)
cdef BodyInfo _read_body(row, limits)
@cython.locals(start=Py_ssize_t, adjacent=bint, has_views=bint, info=BodyInfo, spec=ArraySpec, ends=list, entries=list)
cdef list _read_entries(tuple rows, list specs, list bodies, limits, total)
