"""An outline: a tree with nothing recomposed and no array read. It needs no registry.

It is made of plain values, lists, tuples and dicts, and of the nodes in this file. Like the value
that it stands for, it may share nodes and have cycles.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorpost.buffers.memory import Bytes
from tensorpost.wire.boxes import Box, box_at, contains, size_of, whole, within
from tensorpost.wire.limits import MAX_DEPTH
from tensorpost.wire.message import Message
from tensorpost.wire.scans import follow, one_call
from tensorpost.wire.specs import ArraySpec, Shape, is_shape, make_spec
from tensorpost.wire.table import SHARD, Entry
from tensorpost.wire.tree_reader import SET_TYPES, NodeType, TreeReader


@dataclass(slots=True, eq=False, repr=False)
class TypedNode:
    """A value of a registered type, a set, or a class."""

    kind: NodeType
    children: list[Any]  # none for a class; else the data, or a container's items and extra
    position: int = 0
    arguments: list[Any] = field(default_factory=list)  # for `create`
    shared: bool = False

    @property
    def name(self) -> str:
        return self.kind.name


@dataclass(slots=True, eq=False, repr=False)
class ArrayNode:
    """A mention of an array or a run of bytes: one entry of a table, or several that are tiles.

    It is the `box` of a larger array of this `shape`, or else all of it.
    """

    spec: ArraySpec  # of the box
    flags: int
    pieces: Sequence[Piece]
    shape: Shape
    box: Box
    is_shard: bool
    key: Hashable  # the same for mentions that are tied

    def only_piece(self) -> Piece | None:
        """The entry that is exactly this array, if there is one."""
        return self.pieces[0] if len(self.pieces) == 1 and self.pieces[0].box == self.box else None


@dataclass(slots=True, eq=False, repr=False)
class Piece:
    """An entry, and the box of its array that it holds."""

    message: Any  # None on the sender's side
    index: int
    entry: Entry
    box: Box


@dataclass(slots=True, eq=False, repr=False)
class LiveNode:
    """In the outline of a live value, something that the walk did not open."""

    value: Any
    leaf: Any = None  # if it is an array


class _Outlined(NodeType):
    """Makes nodes where `kind` makes values."""

    __slots__ = ("_kind",)

    def __init__(self, kind: NodeType) -> None:
        super().__init__(kind.name, kind.version)
        self._kind, self.two_phase = kind, True

    def make(self, children: list[Any], position: int) -> Any:
        return TypedNode(self._kind, children, position)

    def create(self, arguments: list[Any], position: int) -> Any:
        if type(arguments) is not list:
            raise ValueError
        return TypedNode(self._kind, [], position, arguments, shared=True)

    def fill(self, value: Any, children: list[Any], position: int) -> None:
        value.children = children

    def itself(self) -> Any:
        return TypedNode(self._kind, [])


class _Shards(NodeType):
    """Joins the tiles of a shard node."""

    __slots__ = ("_owners",)

    def __init__(self, owners: dict[Entry, Hashable]) -> None:
        super().__init__(SHARD, 1)
        self._owners = owners

    def create(self, arguments: list[Any], position: int) -> Any:
        raise ValueError

    def make(self, children: list[Any], position: int) -> Any:
        follow(children)
        match children:
            case [
                {
                    "shape": [*shape],
                    "box": [*_] | None as bounds,
                    "starts": [*at],
                    "tiles": [*tiles],
                }
            ]:
                pass
            case _:
                raise ValueError
        box = whole(tuple(shape)) if bounds is None else _box(bounds[0], bounds[1], shape)
        if not tiles or not is_shape(shape) or any(type(tile) is not ArrayNode for tile in tiles):
            raise ValueError
        first, pieces = tiles[0].spec, []
        for start, tile in zip(at, tiles, strict=True):
            spec, piece = tile.spec, tile.pieces[0]
            place = _box(start, spec.shape, shape)
            alike = spec.is_array and (spec.kind, spec.dtype) == (first.kind, first.dtype)
            if not (alike and tile.key is piece.entry and contains(box, place)):
                raise ValueError
            pieces.append(Piece(piece.message, piece.index, piece.entry, place))
        if len(pieces) == 1 and pieces[0].box == box:
            spec, key = first, tiles[0].key
        else:
            spec = make_spec(first.kind, first.dtype, size_of(box))
            key = frozenset((piece.entry, within(piece.box, box)) for piece in pieces)
            self._claim(pieces, key)
        return ArrayNode(spec, tiles[0].flags, pieces, tuple(shape), box, bounds is not None, key)

    def _claim(self, pieces: list[Piece], key: Hashable) -> None:
        """A tile belongs to one array. Or a small entry could be copied to any number of places."""
        owners = {self._owners.setdefault(piece.entry, key) for piece in pieces}
        if owners != {key} or len({piece.entry for piece in pieces}) < len(pieces):
            raise ValueError


def _box(offset: Any, size: Any, shape: list[Any]) -> Box:
    if not all(
        isinstance(part, (list, tuple)) and is_shape(part) for part in (offset, size, shape)
    ):
        raise ValueError
    box = box_at(offset, size)
    if not contains(whole(tuple(shape)), box):
        raise ValueError
    return box


class _OutlineReader(TreeReader):
    __slots__ = ("_entries", "_message")

    def __init__(
        self, tree: Bytes, version: int, types: Sequence[NodeType], entries: Any, message: Any
    ) -> None:
        owners: dict[Entry, Hashable] = {}
        outlined = [
            _Shards(owners) if (kind.name, kind.version) == (SHARD, 1) else _Outlined(kind)
            for kind in types
        ]
        depth = MAX_DEPTH if message is None else message.max_depth
        self.begin(tree, version, depth, outlined, _OUTLINED_SETS)
        self._entries, self._message = entries, message

    def entry(self, index: int, flags: int) -> Any:
        entry = self._entries[index]
        spec, box = entry.spec, whole(entry.spec.shape)
        if not spec.is_array:
            self.name_bytes(index)
        piece = Piece(self._message, index, entry, box)
        return ArrayNode(spec, flags, (piece,), spec.shape, box, False, entry)


_OUTLINED_SETS = [_Outlined(kind) for kind in SET_TYPES]


def read_outline(message: Message, types: Sequence[NodeType] | None = None) -> Any:
    """The root of a message's outline. Its typed nodes keep their `types`, to be built later."""
    table = message.table
    types = [NodeType(*row) for row in table.types] if types is None else types
    with one_call(message.version > 1):
        return _OutlineReader(message.tree, message.version, types, table.entries, message).read()


def outline_of_tree(
    tree: bytes, version: int, types: Sequence[tuple[str, int]], specs: Sequence[ArraySpec]
) -> Any:
    """The same for a tree whose arrays have no place in a body yet."""
    entries = [Entry(spec, 0, 0, 0, None) for spec in specs]
    return _OutlineReader(tree, version, [NodeType(*row) for row in types], entries, None).read()
