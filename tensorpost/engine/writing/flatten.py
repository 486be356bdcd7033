"""The encoder's fast loop: one pass over a value gives its tree, its types and its leaves.

The first attempt remembers nothing, since most values are plain trees. It gives way to a pass
with a `Graph` when it meets a type that has identity, nests too deeply, or keeps writing one large
object again. A path is built only as an error unwinds.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Final

from tensorpost.arrays.lazy import Lazy, PendingArray, PendingValue
from tensorpost.arrays.leaves import BytesLeaf, Leaf
from tensorpost.arrays.shards import Shard, as_shard
from tensorpost.buffers.body import JoinedBody, chunk_digests
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.digests import XXH3
from tensorpost.engine.writing.forwarding import LazyLeaf
from tensorpost.engine.writing.graph import OPEN, Graph, Seen
from tensorpost.engine.writing.refusals import Refusal, explain
from tensorpost.engine.writing.tiles import Conversion
from tensorpost.errors import Aside, EncodeError, LimitError, show_error, show_type
from tensorpost.options import EncodeOptions
from tensorpost.registry.binding import Binding
from tensorpost.registry.builtin import CORE_TYPES
from tensorpost.registry.node_types import container_parts
from tensorpost.registry.registry import Registry, default_registry
from tensorpost.registry.walk import ATOMS
from tensorpost.wire.node_type import NodeType
from tensorpost.wire.outline import outline_of_tree
from tensorpost.wire.paths import ARGUMENTS, EXTRA
from tensorpost.wire.scans import one_call
from tensorpost.wire.table import PICKLE, PICKLED_ITEM, SHARD, TENSORS
from tensorpost.wire.tree import (
    CLASS,
    CONSTRUCTED,
    ENTRY,
    FROZENSET,
    PAIRS,
    REPEAT,
    SET,
    TUPLE,
    TYPED,
    are_plain_keys,
    check_keys,
)
from tensorpost.wire.tree_writer import TreeWriter

MAX_DEPTH = 256
LONG_BYTES = 4096  # from this size on, `bytes` go to the table
_LONG_TEXT = 256  # from this size on, a graph shares text
_LARGE_NODE = 4096
_MAX_UNCHECKED_COPIES = 1 << 20
_MAX_SORTED_BYTES = 8 << 20
_ENTRY_SIZE = 6
_SORTED_DEPTH = 12
_LARGEST_COUNT = 1 << 60  # below this, an int is its own hash


class Flattened:
    """A value taken apart. The tree names `types` and `leaves` by their positions."""

    __slots__ = ("exact", "leaves", "tile_order", "tree", "types", "version")

    def __init__(
        self,
        tree: bytes,
        version: int,
        types: tuple[tuple[str, int], ...],
        leaves: list[Leaf],
        exact: Any = (),
        tile_order: Any = None,
    ) -> None:
        self.tree: Final = tree
        self.version: Final = version  # the lowest format that can carry the tree
        self.types: Final = types
        self.leaves: Final = leaves
        self.exact: Final = exact  # the leaves inside built-in types, which nothing may round
        self.tile_order: Final = (
            tile_order  # by a leaf's key: one that puts like tiles side by side
        )

    def outline(self) -> Any:
        specs = [leaf.spec for leaf in self.leaves]
        return outline_of_tree(self.tree, self.version, [NodeType(*t) for t in self.types], specs)

    def with_leaves(self, leaves: list[Leaf]) -> Flattened:
        return Flattened(self.tree, self.version, self.types, leaves, self.exact, self.tile_order)


class _NeedsGraph(Exception):  # noqa: N818 - never leaves this file
    pass


def flatten(value: Any, options: EncodeOptions) -> Flattened:
    """Raises EncodeError, with a path, for whatever cannot travel."""
    try:
        if not options["shared"]:
            try:
                return _Flattener(options, None).run(value)
            except (_NeedsGraph, RecursionError):
                pass
        with one_call():
            return _flatten_graph(value, options)
    except Refusal as refusal:
        error = explain(refusal, value, registry_of(options), options["shared"])
        raise error from refusal.__cause__
    except RecursionError:
        raise EncodeError(
            "cannot encode obj: it nests too deeply for Python's recursion limit; "
            "send a flatter value, or raise that with sys.setrecursionlimit"
        ) from None
    except OverflowError as overflow:
        raise EncodeError(f"cannot encode obj: {overflow}; send it as bytes") from None
    except RuntimeError as change:
        text = f"cannot encode obj, which may be changing: {show_error(change)}"
        raise EncodeError(text) from change


def registry_of(options: Any) -> Registry:
    registry: Registry | None = options["registry"]
    return default_registry if registry is None else registry


def _flatten_graph(value: Any, options: EncodeOptions) -> Flattened:
    graph = Graph()
    first = _Flattener(options, graph)
    unknown: list[Any] = []
    first.unknown = unknown
    flat = first.run(value)
    if options["shared"]:
        narrowed = Graph() if unknown else None
    else:
        narrowed = graph.narrowed(bool(unknown))
    if narrowed is None:
        return flat
    second = _Flattener(options, narrowed)
    if unknown:
        from tensorpost.codecs.pickled import joint_items

        outside = [seen.value for seen in graph.seen.values()]
        second.joint = joint_items(unknown, outside, registry_of(options), options["shared"])
    return second.run(value)


class _Flattener(TreeWriter):
    """One pass. `depth` counts the lists and maps around a node, its own included."""

    __slots__ = (
        "_bindings",
        "_conversion",
        "_copied",
        "_downloads",
        "_exact",
        "_graph",
        "_indices",
        "_large",
        "_last_index",
        "_last_name",
        "_last_version",
        "_leaves",
        "_opaque",
        "_options",
        "_registry",
        "_sealed",
        "_set_orders",
        "_types",
        "_version",
        "joint",
        "unknown",
    )

    def __init__(self, options: EncodeOptions, graph: Graph | None) -> None:
        self._options, self._graph, self._registry = options, graph, registry_of(options)
        self._version = 1
        self._types: dict[tuple[str, int], int] = {}
        self._last_name: str | None = None  # values of one type tend to come in a row
        self._last_version = self._last_index = 0
        self._bindings: dict[type, Binding] = {}
        self._leaves: list[Leaf] = []
        self._indices: dict[Hashable, int] = {}  # of the leaves, by their keys
        self._opaque = 0  # how many `exact` types we are inside
        self._sealed = -1  # where the innermost value starts that no cycle may pass through
        self._copied = 0
        # Few values need these, so each is made when it is first used.
        self._exact: set[int] | None = None
        self._large: dict[int, Any] | None = None
        self._downloads: dict[Hashable, Any] | None = None
        self._set_orders: dict[int, tuple[Any, list[Any]]] | None = None
        self._conversion: Conversion | None = None
        if options["dtype"] is not None or options["split"] is not None:
            self._conversion = Conversion(options["dtype"], options["split"])
        self.unknown: list[Any] | None = None  # if set, values to pickle are only collected
        self.joint: dict[int, Any] | None = None  # by id: stand-ins for what one pickle holds

    def run(self, value: Any) -> Flattened:
        self._node(value, 1)
        if self._graph is not None and self._graph.anchors:
            self.insert_anchors(self._graph.anchors)
            self._version = 2
        order = None if self._conversion is None else self._conversion.order
        tree, types = self.since(0), tuple(self._types) if self._types else ()
        return Flattened(tree, self._version, types, self._leaves, self._exact or (), order)

    def _node(self, value: Any, depth: int) -> None:
        cls = type(value)
        if cls is str and len(value) < _LONG_TEXT:
            self.text(value)
        elif cls is int:
            self.integer(value)
        elif cls is float:
            self.real(value)
        elif value is None or cls is bool:
            self.constant(value)
        elif cls is bytes and len(value) < _LONG_TEXT:
            self.binary(value)
        elif self._graph is not None:
            self._graph_node(self._graph, value, depth)
        else:
            start = self.tell()
            self._object(value, depth)
            if self.tell() - start > _LARGE_NODE:
                self._count_copy(value, self.tell() - start)

    def _count_copy(self, value: Any, size: int) -> None:
        self._large = self._large or {}
        if id(value) not in self._large:
            self._large[id(value)] = value
            return
        self._copied += size
        if self._copied > _MAX_UNCHECKED_COPIES:
            raise _NeedsGraph

    def _graph_node(self, graph: Graph, value: Any, depth: int) -> None:
        key = id(value)
        if self.joint is not None and key in self.joint:
            item, binding = self.joint[key]
            self._typed(binding, item, depth)
            return
        seen = graph.seen.get(key)
        if seen is not None:
            self._repeat(graph, seen, depth)
            return
        cls = type(value)
        if (cls is tuple and not value) or (
            graph.held is not None and self._is_copied(graph, value)
        ):
            self._object(value, depth)
            return
        parent = graph.current
        seen = graph.current = graph.seen[key] = Seen(value, self.tell(), parent)
        seen.ready = cls is list or cls is dict or cls is set
        has_identity = self._object(value, depth)
        seen.end, seen.ready = self.tell(), True
        graph.current = parent
        if not has_identity:
            del graph.seen[key]

    def _is_copied(self, graph: Any, value: Any) -> bool:
        if graph.current is not None or id(value) in graph.held or id(value) in graph.cyclic:
            return False
        # A value with identity may have been made since the first pass, by a decomposer.
        binding = self._binding(type(value))
        if binding is None:
            return type(value) in CORE_TYPES or isinstance(value, (Buffer, Lazy, Shard))
        return not binding.identity

    def _repeat(self, graph: Graph, seen: Seen, depth: int) -> None:
        if seen.end == OPEN and (seen.start <= self._sealed or id(seen.value) in graph.cyclic):
            raise Refusal("it contains itself").at(None, seen.value)
        anchor = graph.repeat(seen)
        if seen.ready:
            self.indexed(REPEAT, anchor)
            return
        # A reader does not have it yet, so it is written again. See `wire.tree_reader`.
        graph.anchors.append((self.tell(), anchor))
        parent, graph.current = graph.current, seen
        self._object(seen.value, depth)
        seen.ready, graph.current = True, parent

    def _object(self, value: Any, depth: int) -> bool:
        """Return False if it can be written again and still be one object, as a tied array can."""
        cls = type(value)
        if cls is dict:
            self._dict(value, depth)
        elif cls is list:
            self.list_head(len(value))
            self._items(value, depth)
        elif cls is tuple:
            self.list_head(len(value) + 1)
            self.marker(TUPLE)
            self._items(value, depth)
        elif cls is str:
            self.text(value)
        elif cls is set or cls is frozenset:
            self._set(value, depth)
        elif cls is bytes and len(value) < LONG_BYTES:
            self.binary(value)
        elif cls is bytes or cls is bytearray:
            self._entry(BytesLeaf(value))
        else:
            binding = self._binding(cls)
            return (
                self._other(value, depth) if binding is None else self._typed(binding, value, depth)
            )
        return True

    def _binding(self, cls: type) -> Binding | None:
        binding = self._bindings.get(cls)
        if binding is None:
            binding = self._registry._for_type(cls)
            if binding is not None:
                self._bindings[cls] = binding
        return binding

    def _too_deep(self) -> Exception:
        if self._graph is None:  # it may be a cycle, which something further on holds
            return _NeedsGraph()
        return Refusal(f"it nests deeper than {MAX_DEPTH} levels; send a flatter value")

    def _items(self, items: Any, depth: int) -> None:
        """The head that came before has promised `len(items)` of them."""
        if depth > MAX_DEPTH:
            raise self._too_deep()
        count, done = len(items), 0
        try:
            for item in items:
                if done == count:
                    break
                self._node(item, depth + 1)
                done += 1
        except Refusal as refusal:
            refusal.at(done, items)
            raise
        if not done == count == len(items):
            raise RuntimeError("a list changed its size")

    def _dict(self, value: dict[Any, Any], depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self._too_deep()
        for key in value:
            if type(key) is not str:
                self._pairs(value, depth)
                return
        count = len(value)
        self.map_head(count)
        try:
            for key, item in value.items():
                if type(key) is not str:
                    break
                self.text(key)
                self._node(item, depth + 1)
                count -= 1
        except Refusal as refusal:
            refusal.at(key, value)
            raise
        if count:
            raise RuntimeError("a dict changed its keys")

    def _pairs(self, value: dict[Any, Any], depth: int) -> None:
        _check_hashes(value)
        count, done = len(value), 0
        self.list_head(2 * count + 1)
        self.marker(PAIRS)
        entries: set[bytes] = set()
        for key, item in value.items():
            try:
                self._key(key, depth + 1, entries)
            except Refusal as refusal:
                refusal.at(Aside(f"key {done}"), value)
                raise
            try:
                self._node(item, depth + 1)
            except Refusal as refusal:
                refusal.at(key, value)
                raise
            done += 1
        if done != count:
            raise RuntimeError("a dict changed its keys")

    def _key(self, key: Any, depth: int, entries: set[bytes] | None) -> None:
        """Tensors hash by identity, and tied ones come back as one object."""
        start = self.tell()
        self._node(key, depth)
        if entries is not None and self.tell() - start == _ENTRY_SIZE and type(key) is not str:
            written = self.since(start)
            if written in entries:
                raise Refusal("two of the keys are tied tensors, which would merge; send a list")
            entries.add(written)

    def _set(self, value: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self._too_deep()
        try:
            entries: set[bytes] | None = None
            members = _sorted_atoms(value)
            if members is None:
                _check_hashes(value)
                members, entries = self._sorted(value, depth), set()
            self.list_head(len(members) + 1)
            self.marker(SET if type(value) is set else FROZENSET)
            for member in members:
                self._key(member, depth + 1, entries)
        except Refusal as refusal:
            refusal.at(Aside("member"), value)
            raise

    def _sorted(self, value: Any, depth: int) -> list[Any]:
        """By their encodings, which unlike their hashes are the same in every process."""
        if self._set_orders is None:
            self._set_orders = {}
        if id(value) in self._set_orders:
            return self._set_orders[id(value)][1]
        members = list(value)
        self._set_orders[id(value)] = value, members
        if len(members) > 1:
            alone = _Flattener(self._options, None)
            alone._set_orders, alone._bindings = self._set_orders, self._bindings
            alone._copied, is_tree = self._copied, self._graph is None
            try:
                keys = [alone._sort_key(member, depth + 1, is_tree) for member in members]
            finally:
                self._copied = alone._copied
            order = sorted(range(len(members)), key=keys.__getitem__)
            members = [members[index] for index in order]
        self._set_orders[id(value)] = value, members
        return members

    def _sort_key(self, member: Any, depth: int, is_tree: bool) -> tuple[Any, ...]:
        """A member of a graph may lead to all of it, so there the keys are cut short."""
        self.truncate(0)
        try:
            if is_tree:
                self._node(member, depth)
            elif self._copied <= _MAX_SORTED_BYTES or type(member) in ATOMS:
                self._node(member, MAX_DEPTH - _SORTED_DEPTH)
        except _NeedsGraph:
            if is_tree:
                raise
        finally:
            self._copied += max(0, self.tell() - _LONG_TEXT)
        if not (self._types or self._leaves):
            return (self.since(0),)
        leaves = [leaf for leaf in self._leaves if not isinstance(leaf, LazyLeaf)]
        content = chunk_digests(JoinedBody(leaves), 2 << 20, XXH3)
        key = self.since(0), list(self._types), [leaf.spec.packed for leaf in leaves], content
        self._types, self._leaves, self._indices, self._last_name = {}, [], {}, None
        return key

    def _entry(self, leaf: Leaf) -> bool:
        index = count = len(self._leaves)
        if leaf.key is not None:
            index = self._indices.setdefault(leaf.key, count)
        if index == count:
            self._leaves.append(leaf)
        elif isinstance(leaf, LazyLeaf):
            self._leaves[index].value += leaf.value
        if self._opaque:
            self._exact = self._exact or set()
            self._exact.add(index)
        self.indexed(ENTRY + leaf.flags, index)
        return leaf.key is None

    def _array(self, leaf: Leaf, shard: Shard | None, depth: int) -> bool:
        conversion = None if self._opaque else self._conversion
        if shard is None and conversion is None:
            return self._entry(leaf)
        data = (conversion or Conversion(None, None)).convert(leaf, shard)
        if isinstance(data, Leaf):
            return self._entry(data)
        self.list_head(2)
        self.indexed(TYPED, self._type_index(SHARD, 1))
        self._dict(data, depth + 1)
        return shard is not None

    def _other(self, value: Any, depth: int) -> bool:
        """A value whose type has no decomposer."""
        if isinstance(value, Leaf):  # a tile
            self._entry(value)
            return False
        if isinstance(value, PendingArray):
            if self._conversion is None and value.node.only_piece() is not None:
                return self._entry(LazyLeaf(value))
            return self._object(self._fetched(value), depth)
        if isinstance(value, PendingValue):
            return self._pending(value, depth)
        try:
            if isinstance(value, Buffer):
                return self._entry(BytesLeaf(value))
            shard = as_shard(value)
            leaf = None if shard is None else self._leaf_of(shard.local)
        except Exception as error:
            raise Refusal(show_error(error)) from error
        if leaf is not None:
            return self._array(leaf, shard, depth)
        name = self._registry._name_of(value)
        if name is not None and not self._pickles_as_released(name, value):
            self.indexed(CLASS, self._type_index(name, 0))
            return False
        if not self._options["allow_pickle"]:
            raise Refusal(None).at(None, value)
        return self._pickled(value, depth)

    def _fetched(self, lazy: PendingArray) -> Any:
        """A lazy array that cannot be passed on as it is. Tied ones come once."""
        self._downloads = self._downloads or {}
        if lazy.identity not in self._downloads:
            self._downloads[lazy.identity] = lazy.origin.receive([lazy.node])
        return self._downloads[lazy.identity].value(lazy.node)

    def _leaf_of(self, array: Any) -> Leaf:
        array = self._fetched(array) if isinstance(array, PendingArray) else array
        binding = self._binding(type(array))
        leaf = None if binding is None else binding.decomposer.decompose(array)
        if not isinstance(leaf, Leaf):
            raise EncodeError("a shard must hold a dense array, and not on the meta device")
        return leaf

    def _pickles_as_released(self, name: str, value: Any) -> bool:
        if not self._options["allow_pickle"] or self._options["shared"]:
            return False
        from tensorpost.codecs.pickled import was_pickled

        return was_pickled(name, value)

    def _pickled(self, value: Any, depth: int) -> bool:
        from tensorpost.codecs.pickled import BINDING, is_pickled_by_name

        has_identity = not is_pickled_by_name(value)
        if has_identity and self._graph is None:
            raise _NeedsGraph
        if has_identity and self.unknown is not None:
            self.unknown.append(value)
            self._mark(value, True, False)
            self.constant(None)
        else:
            self._typed(BINDING, value, depth)
        return has_identity

    def _pending(self, lazy: PendingValue, depth: int) -> bool:
        node = lazy.node
        kind: Any = node.kind
        if kind.name in (PICKLE, PICKLED_ITEM) and not self._options["allow_pickle"]:
            raise Refusal("it is a pickle; pass allow_pickle=True to pass it on")
        self._children(kind.binding, kind.version, lazy, node.arguments, node.children, depth)
        return True

    def _type_index(self, name: str, version: int) -> int:
        if name is not self._last_name or version is not self._last_version:
            self._last_index = self._types.setdefault((name, version), len(self._types))
            self._last_name, self._last_version = name, version
        return self._last_index

    def _typed(self, binding: Binding, value: Any, depth: int) -> bool:
        if binding.built_in and self._pickles_as_released(binding.name, value):
            if binding.identity:
                return self._pickled(value, depth)
            from tensorpost.codecs.pickled import BINDING

            binding = BINDING
        if binding.identity and self._graph is None:
            raise _NeedsGraph
        try:
            data = binding.decomposer.decompose(value)
            if isinstance(data, Leaf):
                arguments = children = None
            elif binding.container:
                arguments, items, extra = container_parts(data)
                children = [items, extra]
            else:
                arguments, children = (), [data]
        except EncodeError as error:
            raise Refusal(str(error)) from error.__cause__
        except Exception as error:
            reason = f"decomposing a {show_type(type(value))} raised {show_error(error)}"
            raise Refusal(reason) from error
        if children is None:
            return self._array(data, None, depth)
        if binding.built_in and self._graph is None and binding.name in TENSORS:
            raise _NeedsGraph  # in which a sparse tensor is checked once for all its mentions
        self._children(binding, binding.version, value, arguments, children, depth)
        return True

    def _children(
        self, binding: Binding, version: int, value: Any, arguments: Any, children: Any, depth: int
    ) -> None:
        if depth > MAX_DEPTH or (binding.identity and self._graph is None):
            raise self._too_deep()
        start, step = self.tell(), ARGUMENTS
        self.list_head(4 if arguments else 1 + len(children))
        self.indexed(CONSTRUCTED if arguments else TYPED, self._type_index(binding.name, version))
        try:
            if arguments:
                self._version = 2
                self._mark(value, binding.identity, False)
                self._object(list(arguments), depth + 1)
            if self._graph is not None:
                self._mark(value, binding.identity, binding.two_phase)
            step = None  # type: ignore[assignment]
            if len(children) == 1:
                self._typed_data(binding, children[0], start, depth + 1)
            else:
                self._object(children[0], depth + 1)  # the items are the container's own
                step = EXTRA
                self._node(children[1], depth + 1)
        except Refusal as refusal:
            refusal.inside(value, step, len(children) == 2)
            raise

    def _typed_data(self, binding: Binding, data: Any, start: int, depth: int) -> None:
        sealed, opaque = self._sealed, self._opaque
        if binding.decomposer.exact:
            self._opaque += 1
        if not (binding.built_in or binding.two_phase or binding.name == PICKLE):
            self._sealed = start  # its `recompose` would be given lists that are not filled yet
        self._node(data, depth)
        self._sealed, self._opaque = sealed, opaque

    def _mark(self, value: Any, identity: bool, ready: bool) -> None:
        seen = None if self._graph is None else self._graph.current
        if seen is not None and seen.value is value:
            seen.identity, seen.ready = identity, ready


def _sorted_atoms(value: Any) -> list[Any] | None:
    """The order of `_sorted`, if the members are all ASCII or all counts: it is known."""
    members = list(value)
    texts = counts = 0
    for member in members:
        if type(member) is str:
            texts += member.isascii()
        elif type(member) is int:
            counts += 0 <= member < _LARGEST_COUNT
        else:
            return None
    if texts != len(members) and counts != len(members):
        return None
    members.sort()
    if texts:
        members.sort(key=len)
    return members


def _check_hashes(keys: Any) -> None:
    try:
        if not are_plain_keys(list(keys)):
            check_keys(list(keys))
    except LimitError:
        raise Refusal("too many of its keys have one hash; send a list of them") from None
