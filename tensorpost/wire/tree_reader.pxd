cimport cython

from tensorpost.buffers.cursor cimport Input
from tensorpost.wire.tree cimport add_keys

cdef int ANCHOR, BIG_INT, CLASS, CONSTRUCTED, ENTRY, FROZENSET, MAX_FLAGS, PAIRS, REPEAT, SET
cdef int TUPLE, TYPED, _UNANCHORED

ctypedef long long Anchor


cdef class NodeType:
    cdef public object name, version
    cdef public bint two_phase

    cpdef object make(self, list children, Py_ssize_t position)
    cpdef object create(self, arguments, Py_ssize_t position)
    cpdef object fill(self, value, list children, Py_ssize_t position)


cdef class SetType(NodeType):
    cdef bint _frozen


cdef class TreeReader(Input):
    cdef dict _anchors, _unmade
    cdef object _last_shared
    cdef int _max_depth
    cdef set _named_bytes
    cdef list _set_types, _types

    cpdef int begin(self, tree, int version, int max_depth, list types, list set_types) except -1
    cpdef object entry(self, Py_ssize_t index, int flags)
    cpdef int name_bytes(self, index) except -1
    cpdef object read(self)
    @cython.locals(tag=int)
    cdef inline object _node(self, int depth)
    @cython.locals(count=Py_ssize_t)
    cdef inline object _container(self, int tag, int depth, Anchor anchor)
    cdef inline Py_ssize_t _extension_size(self, int tag) except -1
    @cython.locals(code=int, index=Py_ssize_t)
    cdef inline object _extension(self, Py_ssize_t size)
    @cython.locals(tag=int, result=dict, _=Py_ssize_t)
    cdef inline object _map(self, Py_ssize_t count, int depth, Anchor anchor)
    @cython.locals(start=Py_ssize_t, size=Py_ssize_t, code=int)
    cdef inline object _list(self, Py_ssize_t count, int depth, Anchor anchor)
    @cython.locals(_=Py_ssize_t)
    cdef inline list _items(self, list items, Py_ssize_t count, int depth)
    cdef inline object _marked(self, int code, Py_ssize_t count, int depth, Anchor anchor)
    @cython.locals(tag=int)
    cdef inline object _anchored(self, Anchor anchor, int depth)
    @cython.locals(keys=list, values=list, _=Py_ssize_t)
    cdef inline object _pairs(self, Py_ssize_t count, int depth, Anchor anchor)
    @cython.locals(position=Py_ssize_t, in_two_phases=bint, children=list)
    cdef inline object _typed(
        self, NodeType kind, int code, Py_ssize_t count, int depth, Anchor anchor
    )
    cdef inline object _own_items(self, int depth)


cdef bint _is_extension(int tag) noexcept
