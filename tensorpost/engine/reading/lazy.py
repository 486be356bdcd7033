"""Lazy reads: a value whose arrays are `Lazy`s, and the way from that to the real value."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import EllipsisType
from typing import Any

from tensorpost.arrays.lazy import Lazy, PendingArray, PendingValue
from tensorpost.arrays.shards import Shard
from tensorpost.engine.options import DEFAULT_DECODE, DecodeConfig
from tensorpost.engine.reading.bases import match_base
from tensorpost.engine.reading.blocks import Base
from tensorpost.engine.reading.into import place
from tensorpost.engine.reading.plan import Spares, where_is
from tensorpost.engine.reading.receiver import NewArrays, Receiver
from tensorpost.engine.reading.sums import have_same_bytes
from tensorpost.engine.reading.values import PARTLY_WRITTEN, ValueBuilder, as_sent, has_delta
from tensorpost.errors import DecodeError, LimitError, Path, TensorpostError, UsageError, restate
from tensorpost.registry.binding import Binding
from tensorpost.registry.node_types import BoundType
from tensorpost.registry.registry import Registry, default_registry
from tensorpost.registry.walk import Builder, Building, Walk, own_parts
from tensorpost.registry.withheld import WithholdingType, withhold
from tensorpost.transfer.download import Controls
from tensorpost.transfer.lease import Hold, Lease
from tensorpost.transfer.source import Source
from tensorpost.wire.boxes import Box, box_at, size_of, whole, within
from tensorpost.wire.message import Message, budget_for
from tensorpost.wire.node_type import NodeType
from tensorpost.wire.nodes import ArrayNode, LiveNode, Node, TypedNode, parts_of_node
from tensorpost.wire.paths import array_nodes, holders, nodes
from tensorpost.wire.table import Entry

# By id, the containers that were given Lazys: `fetch` opens each with the registry that made it.
_made_by: weakref.WeakValueDictionary[int, LazyOrigin] = weakref.WeakValueDictionary()


class LazyOrigin:
    """What the lazies of one call share."""

    def __init__(
        self,
        messages: list[Message],
        receiver: Receiver,
        lease: Lease | None,
        bases: dict[Entry, Base],
    ) -> None:
        self.messages, self.receiver, self.controls = messages, receiver, receiver.controls
        self.lease, self.bases, self.spares = lease, bases, Spares()
        # A file, unlike a provider, does not care when it is no longer needed.
        source = lease and lease.source
        is_deaf = (
            isinstance(source, Source) and source.is_local and type(source).done is Source.done
        )
        self.counts_holds = lease is not None and not is_deaf

    def receive(
        self, nodes: Iterable[ArrayNode], controls: Controls | None = None, box: Box | None = None
    ) -> NewArrays:
        arrays = NewArrays(self.receiver)
        for node in nodes:
            arrays.add(node, box)
        arrays.run(controls or self.controls, self.bases, self.spares)
        return arrays


class LazyArray(PendingArray):
    __slots__ = ()
    origin: LazyOrigin

    def __init__(self, node: ArrayNode, origin: LazyOrigin) -> None:
        self.node, self.origin, self.spec = node, origin, origin.receiver.spec(node.spec)
        self.hold = self.attributes = None
        if origin.counts_holds and origin.lease and _is_referenced(node):
            self.hold = Hold(origin.lease)

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self.spec.shape if self.spec.is_array else None

    @property
    def dtype(self) -> Any:
        spec = self.spec
        return self.origin.receiver.backend(spec)._dtype_of(spec) if spec.is_array else None

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes

    def __repr__(self) -> str:
        return f"<Lazy {self.spec.kind} {self.spec}>"

    def fetch(self, into: object = None, *, cast: bool = False) -> Any:
        return resolve(self, None, given(into=into, cast=cast))

    def __getitem__(self, rows: slice | tuple[slice | EllipsisType, ...]) -> Any:
        if not self.shape:
            return super().__getitem__(rows)
        return self.origin.receive([self.node], None, _box_of(rows, self.shape)).value(self.node)

    def close(self) -> None:
        if self.hold is not None:
            self.hold.release()


def _is_referenced(node: ArrayNode) -> bool:
    if node.entry is not None:
        return node.message.table.bodies[node.entry.body].ref is not None
    return True in [p.message.table.bodies[p.entry.body].ref is not None for p in node.pieces]


def _box_of(index: object, shape: tuple[int, ...]) -> Box:
    ranges = list(index) if type(index) is tuple else [index]
    at = next((position for position, item in enumerate(ranges) if item is ...), len(ranges))
    del ranges[at : at + 1]
    ranges[at:at] = [slice(None)] * (len(shape) - len(ranges))
    try:
        bounds = [
            operator.methodcaller("indices", n)(r) for r, n in zip(ranges, shape, strict=True)
        ]
        if all(step == 1 for _, _, step in bounds):
            return tuple((start, max(start, stop)) for start, stop, _ in bounds)
    except (AttributeError, TypeError, ValueError):
        pass
    raise UsageError(
        "a Lazy takes a range on each axis, as in lazy[a:b] or lazy[:, c:d]; fetch() it for more"
    )


class LazyValue(PendingValue):
    __slots__ = ("shared",)
    shared: Container[int]  # the ids of the lists and dicts that the message has at several paths

    @property
    def nbytes(self) -> int:
        return sum({array.identity: array.nbytes for array in arrays_in(self)}.values())

    def __repr__(self) -> str:
        return f"<Lazy {self.node.name} of {self.nbytes:,} bytes>"

    def fetch(self, into: object = None, *, cast: bool = False) -> Any:
        return resolve(self, None, given(into=into, cast=cast))

    def close(self) -> None:
        for array in arrays_in(self):
            array.close()


class _LazyBuilder(Builder):
    def __init__(self, origin: LazyOrigin, waiting: set[int]) -> None:
        super().__init__({})
        self._origin, self._waiting = origin, waiting
        self.made: list[LazyValue] = []

    def leaf(self, node: ArrayNode) -> object:
        lazy = LazyArray(_local(node) if node.is_shard else node, self._origin)
        if self._origin.receiver.arrays is not None:
            try:
                _ = lazy.dtype
            except DecodeError as error:
                where = where_is(node.pieces[0].message, node.pieces[0].entry)
                raise restate(error, f"cannot decode {where}: {error}") from None
        return as_sent(node, lazy)

    def set_attributes(self, array: object, attributes: dict[str, object]) -> None:
        if isinstance(array, LazyArray):
            array.attributes = attributes

    def building(self, node: TypedNode) -> Building:
        kind = node.kind
        if id(node) not in self._waiting or not isinstance(kind, BoundType):
            return (yield from super().building(node))
        # An upgrade is user code, which expects arrays. So does `create`.
        if (
            kind.binding.holds_lazies
            and kind.version == kind.binding.version
            and not node.arguments
        ):
            value = yield from super().building(node)
            _made_by[id(value)] = self._origin
            return value
        lazy = self.values[id(node)] = LazyValue()
        lazy.node = replace(node, children=[], arguments=[])
        self.made.append(lazy)
        for argument in node.arguments:
            lazy.node.arguments.append((yield argument))
        for child in node.children:
            lazy.node.children.append((yield child))
        return lazy


def _local(shard: ArrayNode) -> ArrayNode:
    """Return a shard's own array, without the larger one around it."""
    pieces = [replace(piece, box=within(piece.box, shard.box)) for piece in shard.pieces]
    size = size_of(shard.box)
    return shard.replace(pieces=pieces, shape=size, box=whole(size), is_shard=False)


def _placed(local: ArrayNode, shard: Shard) -> ArrayNode:
    """Undo `_local`, for a shard that lies here."""
    around = box_at([-start for start in shard.offset], shard.shape)
    pieces = [replace(piece, box=within(piece.box, around)) for piece in local.pieces]
    box = within(local.box, around)
    return local.replace(pieces=pieces, shape=shard.shape, box=box, is_shard=True)


def read_lazily(
    root: Node,
    base_roots: Iterable[Node],
    messages: list[Message],
    receiver: Receiver,
    lease: Lease | None,
) -> object:
    """Return the outline's value, with a `Lazy` in place of each array."""
    config, bases = receiver.config, {}
    has_types = any(message.table.types for message in messages)
    has_deltas = any(has_delta(message.table) for message in messages)
    arrays = array_nodes(root) if has_types or has_deltas else []
    if has_deltas:
        pieces = [piece for node in arrays for piece in node.pieces]
        entries = [
            p.message.table.entries[p.entry.view.parent if p.entry.view else p.index]
            for p in pieces
        ]
        bases = match_base(base_roots, entries, config.base, config.registry)
    origin = LazyOrigin(messages, receiver, lease, bases)
    builder = _LazyBuilder(origin, holders(root, arrays) if has_types else set())
    value = builder.build(root)
    shared = {id(builder.values.get(key)) for key in _repeated(root)} if builder.made else ()
    for lazy in builder.made:
        lazy.shared = shared
    return value


def _repeated(root: Node) -> Iterator[int]:
    """Yield the ids of the lists and dicts that an outline has in more than one place."""
    seen = {id(root)}
    for _, node in nodes(root):
        for part in parts_of_node(node):
            if type(part) in (list, dict):
                if id(part) in seen:
                    yield id(part)
                seen.add(id(part))


class _ShardType(NodeType):
    __slots__ = ("_shard",)

    def __init__(self, shard: Shard) -> None:
        super().__init__("Shard", 1)
        self._shard = shard

    def make(self, children: list[object], position: int) -> object:
        return replace(self._shard, local=children[0])


class _LazyWalk(Walk):
    """Opens whatever can hold a Lazy, and with `deep` the lazy values too."""

    def __init__(self, deep: bool) -> None:
        super().__init__(default_registry)
        self._deep = deep
        self._registries: list[Registry] | None = None
        self.arrays: dict[ArrayNode, LazyArray] = {}
        self.values: list[TypedNode] = []
        self.shared: dict[int, Container[int]] = {}  # those of the lazy values, by their own ids
        self.originals: dict[int, object] = {}  # the live lists and dicts, by their nodes' ids

    def outline(self, value: object) -> Node:
        if isinstance(value, Lazy) and not self._deep:
            return LiveNode(value)  # a new node for each mention
        node = super().outline(value)
        if self.shared and type(value) in (list, dict):
            self.originals[id(node)] = value
        return node

    def other(self, value: object) -> Node:
        if isinstance(value, LazyArray):
            node = value.node if value.attributes is None else value.node.replace()
            self.arrays[node] = value
            if value.attributes is not None:
                self.remember(value, node)  # an attribute may lead back to it
                node.attributes = self.outline(value.attributes)  # type: ignore[assignment]
            return node
        if isinstance(value, LazyValue):
            self.shared[id(value.shared)] = value.shared
            typed = self.typed(value, value.node.kind, value.node.arguments, value.node.children)
            typed.position = value.node.position
            self.values.append(typed)
            return typed
        if isinstance(value, Shard) and isinstance(value.local, LazyArray) and self._deep:
            shard = _placed(value.local.node, value)
            self.arrays[shard] = value.local
            return shard
        if isinstance(value, Shard):
            return self.typed(value, _ShardType(value), (), [value.local])
        binding = self._container(value)
        return LiveNode(value) if binding is None else self.decomposed(value, binding)

    def _container(self, value: object) -> Binding | None:
        maker = _made_by.get(id(value))
        binding = (maker.receiver.registry if maker else self.registry)._for_type(type(value))
        if binding is None:  # such as a copy that the user made of one of those
            if self._registries is None:
                self._registries = list({origin.receiver.registry for origin in _made_by.values()})
            found = (registry._for_type(type(value)) for registry in self._registries)
            binding = next((binding for binding in found if binding is not None), None)
        return binding if binding is not None and binding.holds_lazies else None


@contextmanager
def _within_the_stack() -> Iterator[None]:
    """From a part of a graph, the way to a node can be far longer than it is from the root."""
    try:
        yield
    except RecursionError:
        raise LimitError(
            "this part nests too deeply for Python's recursion limit; "
            "fetch the whole value at once, or raise that with sys.setrecursionlimit"
        ) from None


@_within_the_stack()
def find_lazies(tree: object) -> list[tuple[Path, Lazy]]:
    found = nodes(_LazyWalk(deep=False).outline(tree))
    return [
        (tuple(p), n.value) for p, n in found if type(n) is LiveNode and isinstance(n.value, Lazy)
    ]


def arrays_in(lazy: Lazy) -> list[LazyArray]:
    if isinstance(lazy, LazyArray):
        return [lazy]
    walk = _LazyWalk(deep=True)
    with _within_the_stack():
        walk.outline(lazy)
    return list(walk.arrays.values())


def given(**options: object) -> dict[str, object]:
    """Return the options of a fetch that are not defaults, checked.

    They override those of `decode`.
    """
    options = {
        name: value for name, value in options.items() if value is not getattr(DEFAULT_DECODE, name)
    }
    DecodeConfig.of(options)
    return options


@_within_the_stack()
def resolve(tree: object, controls: Controls | None, options: dict[str, object]) -> object:
    """Return `tree`, which holds at least one Lazy, with real values.

    A message's arrays come at once.
    """
    walk = _LazyWalk(deep=True)
    root = walk.outline(tree)
    groups: dict[LazyOrigin, list[ArrayNode]] = {}
    for node, lazy in walk.arrays.items():
        groups.setdefault(lazy.origin, []).append(node)
    first = next(iter(groups))
    controls, into, placement = controls or first.controls, options.get("into"), None
    budget = budget_for(
        [m for origin in groups for m in origin.messages], first.receiver.config.limits
    )
    try:
        with budget:
            if into is not None:
                receiver = Receiver(first.receiver.config.replace(**options, lazy=False))
                placement = place(root, into, receiver, have_same_bytes, False)
            placed = {} if placement is None else placement.values
            received = {origin: NewArrays(origin.receiver) for origin in groups}
            received[first].plan += [] if placement is None else placement.plan
            bases = {entry: base for origin in groups for entry, base in origin.bases.items()}
            for origin, group in groups.items():
                for node in group:
                    if id(node) not in placed:
                        received[origin].add(node)
            for origin, arrays in received.items():
                arrays.run(controls, bases, origin.spares)
            kept = walk.rebuilder(root, placed, [*walk.arrays, *_renewed(walk)]).values
            builder = _FetchedBuilder(
                kept, {n: received[lazy.origin] for n, lazy in walk.arrays.items()}
            )
            _withhold_again(walk.values, builder)
            value = builder.build(root) if placement is None else placement.build(builder, root)
    except TensorpostError as error:
        if placement is not None and not placement.is_restored:
            restate(error, f"{error}. {PARTLY_WRITTEN}")
        raise
    for lazy in walk.arrays.values():
        lazy.close()
    return value


class _FetchedBuilder(ValueBuilder):
    """The arrays of one tree may have come from several messages."""

    def __init__(self, values: dict[int, object], homes: dict[ArrayNode, NewArrays]) -> None:
        Builder.__init__(self, values)
        self._homes = homes

    def leaf(self, node: Any) -> object:
        return (
            node.value if type(node) is LiveNode else as_sent(node, self._homes[node].value(node))
        )


def _renewed(walk: _LazyWalk) -> list[Node]:
    """Two fetches of one lazy value share only the lists and dicts that the message shared."""
    found: dict[int, Node] = {}
    pending: list[Node] = [part for node in walk.values for part in (node, *own_parts(node))]
    while pending:
        node = pending.pop()
        if id(node) not in found:
            found[id(node)] = node
            for part in parts_of_node(node):
                live = id(walk.originals.get(id(part)))
                if type(part) in (list, dict, tuple) and not any(
                    live in ids for ids in walk.shared.values()
                ):
                    pending.append(part)  # type: ignore[arg-type]
    return list(found.values())


def _withhold_again(waiting: list[TypedNode], builder: Builder) -> None:
    """A lazy value's own code runs only now, on data whose functions were released long ago."""
    guarded = [node.kind for node in waiting if type(node.kind) is WithholdingType]
    functions = {function for kind in set(guarded) for function in kind.functions}
    for _, node in nodes(waiting) if guarded else ():
        if type(node) is LiveNode or (type(node) is TypedNode and id(node) in builder.values):
            withhold(builder.build(node), functions)
        elif type(node) is TypedNode and type(kind := node.kind) is BoundType:
            node.kind = WithholdingType(kind.binding, kind.version, None, functions)
