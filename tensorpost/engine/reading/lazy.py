"""Lazy reads: a value whose arrays are `Lazy`s, and the way from that to the real value."""

from __future__ import annotations

import operator
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tensorpost.arrays.lazy import Lazy, PendingArray, PendingValue
from tensorpost.arrays.shards import Shard
from tensorpost.engine.options import DEFAULT_DECODE, DecodeConfig
from tensorpost.engine.reading.bases import match_base
from tensorpost.engine.reading.build import PARTLY_WRITTEN, as_sent
from tensorpost.engine.reading.into import Placement, place
from tensorpost.engine.reading.plan import run, where_is
from tensorpost.engine.reading.receiver import NewArrays, Receiver
from tensorpost.errors import DecodeError, LimitError, Path, TensorpostError, UsageError, restate
from tensorpost.registry.binding import Binding
from tensorpost.registry.node_types import BoundType
from tensorpost.registry.registry import default_registry
from tensorpost.registry.walk import Builder, Walk, own_parts
from tensorpost.registry.withheld import WithholdingType, withhold
from tensorpost.transfer.download import Controls
from tensorpost.transfer.lease import Hold, Lease
from tensorpost.wire.boxes import Box, box_at, size_of, whole, within
from tensorpost.wire.message import Message
from tensorpost.wire.outline import ArrayNode, LiveNode, TypedNode
from tensorpost.wire.paths import holders, nodes
from tensorpost.wire.scans import one_call
from tensorpost.wire.table import BodyInfo
from tensorpost.wire.tree_reader import NodeType

_SPARE_CHUNKS = 2  # so that small neighbours, fetched one by one, move their chunk once

# By id, the containers that were given Lazys: `fetch` opens each with the registry that made it.
_made_by: weakref.WeakValueDictionary[int, LazyOrigin] = weakref.WeakValueDictionary()


class LazyOrigin:
    """What the lazies of one call share."""

    def __init__(
        self, bodies: Iterable[BodyInfo], receiver: Receiver, lease: Lease | None, bases: Any
    ) -> None:
        self.receiver, self.controls, self.lease, self.bases = (
            receiver,
            receiver.controls,
            lease,
            bases,
        )
        self.spares: Any = {body: deque(maxlen=_SPARE_CHUNKS) for body in bodies}

    def receive(
        self, nodes: Iterable[ArrayNode], controls: Any = None, box: Box | None = None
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
        bodies = (piece.message.table.bodies[piece.entry.body] for piece in node.pieces)
        is_referenced = any(body.ref is not None for body in bodies)
        self.hold = Hold(origin.lease) if origin.lease and is_referenced else None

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

    def fetch(self, into: Any = None, *, cast: bool = False) -> Any:
        return resolve(self, None, given(into=into, cast=cast))

    def __getitem__(self, rows: slice | tuple[Any, ...]) -> Any:
        if not self.shape:
            return super().__getitem__(rows)
        return self.origin.receive([self.node], None, _box_of(rows, self.shape)).value(self.node)

    def close(self) -> None:
        if self.hold is not None:
            self.hold.release()


def _box_of(index: Any, shape: tuple[int, ...]) -> Box:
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
    __slots__ = ()

    @property
    def nbytes(self) -> int:
        return sum({array.identity: array.nbytes for array in arrays_in(self)}.values())

    def __repr__(self) -> str:
        return f"<Lazy {self.node.name} of {self.nbytes:,} bytes>"

    def fetch(self, into: Any = None, *, cast: bool = False) -> Any:
        return resolve(self, None, given(into=into, cast=cast))

    def close(self) -> None:
        for array in arrays_in(self):
            array.close()


class _LazyBuilder(Builder):
    def __init__(self, origin: LazyOrigin, waiting: set[int]) -> None:
        super().__init__({})
        self._origin, self._waiting = origin, waiting

    def leaf(self, node: Any) -> Any:
        lazy = LazyArray(_local(node) if node.is_shard else node, self._origin)
        if self._origin.receiver.arrays is not None:
            try:
                _ = lazy.dtype
            except DecodeError as error:
                where = where_is(node.pieces[0].message, node.pieces[0].entry)
                raise restate(error, f"cannot decode {where}: {error}") from None
        return as_sent(node, lazy)

    def typed(self, node: TypedNode) -> Any:
        kind = node.kind
        if id(node) not in self._waiting or not isinstance(kind, BoundType):
            return super().typed(node)
        # An upgrade is user code, which expects arrays. So does `create`.
        if (
            kind.binding.holds_lazies
            and kind.version == kind.binding.version
            and not node.arguments
        ):
            value = super().typed(node)
            _made_by[id(value)] = self._origin
            return value
        lazy = self.values[id(node)] = LazyValue()
        lazy.node = replace(node, children=[], arguments=[])
        lazy.node.arguments = [self.build(argument) for argument in node.arguments]
        lazy.node.children = [self.build(child) for child in node.children]
        return lazy


def _local(shard: ArrayNode) -> ArrayNode:
    """A shard's own array, without the larger one around it."""
    pieces = [replace(piece, box=within(piece.box, shard.box)) for piece in shard.pieces]
    size = size_of(shard.box)
    return replace(shard, pieces=pieces, shape=size, box=whole(size), is_shard=False)


def _placed(local: ArrayNode, shard: Shard) -> ArrayNode:
    """The reverse of `_local`."""
    around = box_at([-start for start in shard.offset], shard.shape)
    pieces = [replace(piece, box=within(piece.box, around)) for piece in local.pieces]
    box = within(local.box, around)
    return replace(local, pieces=pieces, shape=shard.shape, box=box, is_shard=True)


def read_lazily(
    root: Any,
    base_roots: Iterable[Any],
    messages: list[Message],
    receiver: Receiver,
    lease: Lease | None,
) -> Any:
    arrays = [node for _, node in nodes(root) if type(node) is ArrayNode]
    entries = [piece.entry for node in arrays for piece in node.pieces]
    bases = match_base(base_roots, entries, receiver.config.base, receiver.registry)
    bodies = (body for message in messages for body in message.table.bodies)
    origin = LazyOrigin(bodies, receiver, lease, bases)
    waiting = holders(root, arrays) if any(m.table.types for m in messages) else set()
    with one_call():
        return _LazyBuilder(origin, waiting).build(root)


class _ShardType(NodeType):
    __slots__ = ("_shard",)

    def __init__(self, shard: Shard) -> None:
        super().__init__("Shard", 1)
        self._shard = shard

    def make(self, children: list[Any], position: int) -> Any:
        return replace(self._shard, local=children[0])


class _LazyWalk(Walk):
    """Opens whatever can hold a Lazy, and with `deep` the lazy values too."""

    def __init__(self, deep: bool) -> None:
        super().__init__(default_registry)
        self._deep = deep
        self._registries: list[Any] | None = None
        self.arrays: dict[ArrayNode, LazyArray] = {}
        self.values: list[TypedNode] = []

    def outline(self, value: Any) -> Any:
        if isinstance(value, Lazy) and not self._deep:
            return LiveNode(value)  # a new node for each mention
        return super().outline(value)

    def other(self, value: Any) -> Any:
        if isinstance(value, LazyArray):
            self.arrays[value.node] = value
            return value.node
        if isinstance(value, LazyValue):
            node = self.typed(value, value.node.kind, value.node.arguments, value.node.children)
            node.position = value.node.position
            self.values.append(node)
            return node
        if isinstance(value, Shard) and isinstance(value.local, LazyArray) and self._deep:
            shard = _placed(value.local.node, value)
            self.arrays[shard] = value.local
            return shard
        if isinstance(value, Shard):
            return self.typed(value, _ShardType(value), (), [value.local])
        binding = self._container(value)
        return LiveNode(value) if binding is None else self.decomposed(value, binding)

    def _container(self, value: Any) -> Binding | None:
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
def find_lazies(tree: Any) -> list[tuple[Path, Lazy]]:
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


def given(**options: Any) -> dict[str, Any]:
    """The options of a fetch that are not defaults, checked. They override those of `decode`."""
    options = {
        name: value for name, value in options.items() if value is not getattr(DEFAULT_DECODE, name)
    }
    DecodeConfig.of(options)
    return options


@_within_the_stack()
def resolve(tree: Any, controls: Controls | None, options: dict[str, Any]) -> Any:
    """`tree`, which holds at least one Lazy, with real values. A message's arrays come at once."""
    walk = _LazyWalk(deep=True)
    root = walk.outline(tree)
    groups: dict[LazyOrigin, list[ArrayNode]] = {}
    for node, lazy in walk.arrays.items():
        groups.setdefault(lazy.origin, []).append(node)
    first = next(iter(groups))
    into, placement = options.get("into"), Placement()
    if into is not None:
        combined = first.receiver.config.replace(**options, lazy=False)
        placement = place(root, into, Receiver(combined))
    values = dict(placement.values)
    try:
        if placement.plan:
            bases = {entry: base for origin in groups for entry, base in origin.bases.items()}
            spares = {body: spare for origin in groups for body, spare in origin.spares.items()}
            run(placement.plan, controls or first.controls, bases, spares)
        for origin, group in groups.items():
            if wanted := [node for node in group if id(node) not in values]:
                arrays = origin.receive(wanted, controls)
                values.update({id(node): as_sent(node, arrays.value(node)) for node in wanted})
        builder = walk.rebuilder(root, values, _renewed(walk))
        with one_call():
            _withhold_again(walk.values, builder)
            value = builder.build(root)
        placement.finish(builder)
    except TensorpostError as error:
        if into is not None:
            restate(error, f"{error}. {PARTLY_WRITTEN}")
        raise
    for lazy in walk.arrays.values():
        lazy.close()
    return value


def _renewed(walk: _LazyWalk) -> list[Any]:
    """Two fetches of one lazy value share none of its lists and dicts, unless a graph has them."""
    if any(node.pieces[0].message.version > 1 for node in walk.arrays):
        return [part for node in walk.values for part in (node, *own_parts(node))]
    inside = (node for _, node in nodes(walk.values) if node is not walk.values)
    return [*walk.values, *(node for node in inside if type(node) in (list, dict))]


def _withhold_again(waiting: list[TypedNode], builder: Builder) -> None:
    """A lazy value's own code runs only now, on data whose functions were released long ago."""
    guarded = [node.kind for node in waiting if type(node.kind) is WithholdingType]
    functions = {function for kind in set(guarded) for function in kind.functions}
    for _, node in nodes(waiting) if guarded else ():
        if type(node) is LiveNode or (type(node) is TypedNode and id(node) in builder.values):
            withhold(builder.build(node), functions)
        elif type(node) is TypedNode and type(kind := node.kind) is BoundType:
            node.kind = WithholdingType(kind.binding, kind.version, None, functions)
