cimport cython

from tensorpost.arrays.leaves cimport BytesLeaf, Leaf
from tensorpost.buffers.collector cimport pause, resume
from tensorpost.engine.writing.tree.containers cimport ContainerWriter
from tensorpost.engine.writing.tree.entries cimport Entries
from tensorpost.engine.writing.tree.equality cimport Equality, is_large
from tensorpost.engine.writing.tree.kinds cimport Kind
from tensorpost.engine.writing.tree.stack cimport Open
from tensorpost.wire.budget cimport Budget
from tensorpost.wire.tree cimport are_plain_keys

cdef int BUILT, COLUMNS, DATA, DONE, IN_EXACT, IN_PICKLE, ITEMS, KEYS_AND_VALUES, MAP, MEMBERS
cdef int READY, REPEATED, TENSOR, UNNUMBERED, UNREADY
cdef int ATTRIBUTES, CLASS, CONSTRUCTED, FROZENSET, MAX_CHAIN, MAX_DEPTH, SET, TYPED
cdef int MANY, _LONG_BYTES, _SHARD_DEPTH, _SKETCH_BYTES, _SKETCH_DEPTH, _SKETCH_ITEMS
cdef str PICKLE


cdef class Walker(ContainerWriter):
    cdef object _config, _last_class, _set_orders, conversion, substitution
    cdef Equality _equality
    cdef Kind _last_kind
    cdef Entries entries
    cdef Budget budget
    cdef dict _kinds, joint, types
    cdef set _not_dense
    cdef list unknown
    cdef bint _has_paused, _is_sketch, for_digest, names_leaves
    cdef Py_ssize_t links

    @cython.locals(walker=Walker)
    cdef Walker fresh(self, bint uses_runs)
    @cython.locals(node=Open)
    cdef int run(self, value) except -1
    @cython.locals(level=Py_ssize_t, position=Py_ssize_t, node=Open)
    cdef object _loop(self)
    @cython.locals(role=int)
    cdef int _close(self, Open node) except -1
    @cython.locals(budget=Budget)
    cdef object _check_keys(self, list keys)
    cdef Budget _budget(self)
    @cython.locals(depth=int, number=Py_ssize_t, kind=Kind)
    cdef int _node(self, value, Open parent) except -1
    cdef object _long_text(self, value, Open parent)
    cdef Kind kind_of(self, cls)
    @cython.locals(kind=Kind, is_lossless=bint)
    cdef Kind _new_kind(self, cls, binding)
    @cython.locals(first=Kind)
    cdef Py_ssize_t type_index(self, Kind kind) except -1
    cdef int open_typed(self, Open node, Kind kind, Py_ssize_t start, bint is_data) except -1
    cdef Equality equality(self)
    cdef list sorted_members(self, value, int depth)
    @cython.locals(walker=Walker)
    cpdef tuple sketch(self, member, int depth)
    @cython.locals(number=Py_ssize_t)
    cdef object _typed(self, Kind kind, value, Open parent)
    @cython.locals(start=Py_ssize_t, count=Py_ssize_t, node=Open)
    cdef int _write_typed(
        self, Kind kind, value, Py_ssize_t number, list children, Open parent
    ) except -1
    cdef Kind _bound_kind(self, binding)
    cdef int _other(self, value, Open parent) except -1
    @cython.locals(kind=Kind, number=Py_ssize_t)
    cdef object _given(self, value, node, Open parent)
    cdef int _pickled(self, value, Open parent) except -1
    @cython.locals(number=Py_ssize_t)
    cdef int _joint_item(self, data, Open parent) except -1
    @cython.locals(leaf=Leaf)
    cdef int _stand_in(self, value, Open parent) except -1
    cdef bint _shard_or_buffer(self, value, Open parent) except -1
    @cython.locals(kind=Kind)
    cdef Leaf _leaf_of(self, array)
    @cython.locals(node=Open)
    cdef object _array(self, Leaf leaf, owner, Open parent)
    cdef object _write_converted(self, Leaf leaf, owner, shard, Open parent)
    @cython.locals(entries=Entries, index=Py_ssize_t)
    cdef Py_ssize_t _entry(self, Leaf leaf, owner, Open parent) except -1
    @cython.locals(steps=list, position=Py_ssize_t)
    cdef tuple _path(self)
