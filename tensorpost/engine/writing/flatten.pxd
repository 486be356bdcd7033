cimport cython

from tensorpost.arrays.leaves cimport BytesLeaf, Leaf
from tensorpost.registry.binding cimport Binding
from tensorpost.registry.node_types cimport container_parts
from tensorpost.wire.tree_writer cimport TreeWriter
from tensorpost.engine.writing.graph cimport Graph, Seen

cdef int CLASS, CONSTRUCTED, ENTRY, FROZENSET, PAIRS, REPEAT, SET, TUPLE, TYPED, MAX_DEPTH, OPEN
cdef object ARGUMENTS, EXTRA, _LARGEST_COUNT
cdef Py_ssize_t _LONG_TEXT, _LARGE_NODE, _MAX_UNCHECKED_COPIES, _MAX_SORTED_BYTES, _ENTRY_SIZE


cdef class Flattened:
    cdef readonly bytes tree
    cdef readonly object version, types, exact, tile_order
    cdef readonly list leaves


cpdef Flattened flatten(value, options)
cpdef object registry_of(options)
@cython.locals(graph=Graph, narrowed=Graph, first=_Flattener, second=_Flattener, seen=Seen)
cdef Flattened _flatten_graph(value, options)


@cython.final
cdef class _Flattener(TreeWriter):
    cdef dict _bindings, _downloads, _indices, _large, _set_orders, _types, joint
    cdef object _conversion, _options, _registry, _exact, _last_name, _last_version
    cdef Graph _graph
    cdef list _leaves, unknown
    cdef Py_ssize_t _copied, _last_index, _sealed
    cdef int _opaque, _version

    cdef Flattened run(self, value)
    @cython.locals(start=Py_ssize_t)
    cdef int _node(self, value, int depth) except -1
    cdef object _count_copy(self, value, Py_ssize_t size)
    @cython.locals(seen=Seen, parent=Seen)
    cdef object _graph_node(self, Graph graph, value, int depth)
    cdef bint _is_copied(self, Graph graph, value) except -1
    @cython.locals(parent=Seen)
    cdef object _repeat(self, Graph graph, Seen seen, int depth)
    cdef bint _object(self, value, int depth) except -1
    @cython.locals(binding=Binding)
    cdef Binding _binding(self, cls)
    @cython.locals(count=Py_ssize_t, done=Py_ssize_t)
    cdef int _items(self, items, int depth) except -1
    @cython.locals(count=Py_ssize_t)
    cdef object _dict(self, dict value, int depth)
    @cython.locals(count=Py_ssize_t, done=Py_ssize_t)
    cdef int _pairs(self, dict value, int depth) except -1
    @cython.locals(start=Py_ssize_t)
    cdef int _key(self, key, int depth, set entries) except -1
    @cython.locals(members=list, entries=set)
    cdef int _set(self, value, int depth) except -1
    @cython.locals(alone=_Flattener, members=list)
    cdef list _sorted(self, value, int depth)
    cdef tuple _sort_key(self, member, int depth, bint is_tree)
    @cython.locals(index=Py_ssize_t, count=Py_ssize_t)
    cdef bint _entry(self, Leaf leaf) except -1
    cdef bint _array(self, Leaf leaf, shard, int depth) except -1
    cdef bint _pickles_as_released(self, name, value) except -1
    cdef Py_ssize_t _type_index(self, name, version) except -1
    cdef bint _typed(self, Binding binding, value, int depth) except -1
    @cython.locals(start=Py_ssize_t)
    cdef int _children(
        self, Binding binding, version, value, arguments, children, int depth
    ) except -1
    @cython.locals(sealed=Py_ssize_t, opaque=int)
    cdef int _typed_data(self, Binding binding, data, Py_ssize_t start, int depth) except -1
    @cython.locals(seen=Seen)
    cdef int _mark(self, value, bint identity, bint ready) except -1


@cython.locals(members=list, texts=Py_ssize_t, counts=Py_ssize_t)
cdef list _sorted_atoms(value)
cdef int _check_hashes(keys) except -1
