"""Reading a tree as an outline. That needs no registry, and reads no array."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any

from tensorpost.wire.boxes import Box, box_at, contains, size_of, whole, within
from tensorpost.wire.budget import OBJECT_COST, current_budget, spend
from tensorpost.wire.chains import check_chains
from tensorpost.wire.message import Message, budget_for
from tensorpost.wire.node_type import SET_TYPES, NodeType
from tensorpost.wire.nodes import ArrayNode, LiveNode, Node, Piece, TypedNode, mention
from tensorpost.wire.specs import ArraySpec, is_shape, make_spec
from tensorpost.wire.table import SHARD, Entry, Table
from tensorpost.wire.tree_reader import TreeReader

__all__ = ["ArrayNode", "LiveNode", "Node", "Piece", "TypedNode", "outline_of_tree", "read_outline"]


class _Outlined(NodeType):
    """Makes nodes where `kind` makes values."""

    __slots__ = ("_kind",)

    def __init__(self, kind: NodeType) -> None:
        super().__init__(kind.name, kind.version)
        self._kind, self.two_phase, self.frees_recursively = kind, True, kind.frees_recursively

    def make(self, children: list[Node], position: int) -> TypedNode:
        return TypedNode(self._kind, children, position)

    def create(self, arguments: list[Any], position: int) -> Node:
        if type(arguments) is not list:
            raise ValueError
        return TypedNode(self._kind, [], position, arguments, shared=True)

    def fill(self, value: TypedNode, children: list[Node], position: int) -> None:
        value.children = children

    def itself(self) -> Node:
        return TypedNode(self._kind, [])


class _Shards(NodeType):
    """Joins the tiles of a shard node."""

    __slots__ = ("_owners",)

    def __init__(self, owners: dict[Entry, Hashable]) -> None:
        super().__init__(SHARD, 1)
        self._owners = owners

    def create(self, arguments: list[Any], position: int) -> Node:
        raise ValueError

    def make(self, children: list[Any], position: int) -> Node:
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
        # Shard nodes may share these lists, and each reads them.
        spend(OBJECT_COST * (len(shape) + len(at) + len(tiles) + len(bounds or ())))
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
            if piece.entry.view is not None and len(tiles) > 1:
                raise ValueError
            pieces.append(Piece(piece.message, piece.index, piece.entry, place))
        if len(pieces) == 1 and pieces[0].box == box:
            spec, key = first, tiles[0].key
        else:
            spec = make_spec(first.kind, first.dtype, size_of(box))
            key = frozenset((piece.entry, within(piece.box, box)) for piece in pieces)
            self._claim(pieces, key)
        node = ArrayNode(spec, tiles[0].flags, pieces, tuple(shape), box, bounds is not None, key)
        node.alias, node.attributes = tiles[0].alias, tiles[0].attributes
        return node

    def _claim(self, pieces: list[Piece], key: Hashable) -> None:
        """A tile belongs to one array. Or a small entry could be copied to any number of places."""
        owners = {self._owners.setdefault(piece.entry, key) for piece in pieces}
        if owners != {key} or len({piece.entry for piece in pieces}) < len(pieces):
            raise ValueError


def _box(offset: object, size: object, shape: list[int]) -> Box:
    if not (isinstance(offset, (list, tuple)) and isinstance(size, (list, tuple))):
        raise ValueError
    if not (is_shape(offset) and is_shape(size) and is_shape(shape)):
        raise ValueError
    box = box_at(offset, size)
    if not contains(whole(tuple(shape)), box):
        raise ValueError
    return box


class _OutlineReader(TreeReader):
    __slots__ = ("_attributes", "_message", "may_chain")

    def __init__(self, message: Message, types: Sequence[NodeType]) -> None:
        owners: dict[Entry, Hashable] = {}
        outlined: list[NodeType] = [
            _Shards(owners) if (kind.name, kind.version) == (SHARD, 1) else _Outlined(kind)
            for kind in types
        ]
        self.begin(message.tree, message.version, message.max_depth, outlined, _OUTLINED_SETS)
        self._message = message
        # A tree gives an object's attributes once, and an outline has them at every mention.
        self._attributes: dict[tuple[int, int, int], dict[Node, Node]] = {}
        self.may_chain = False

    def entry(self, index: int, flags: int, alias: int) -> ArrayNode:
        node = mention(self._message, index, flags, alias)
        if not node.spec.is_array:
            self.name_bytes(index)
        if self._attributes:
            node.attributes = self._attributes.get((index, flags, alias))
        return node

    def set_attributes(self, array: object, attributes: dict[Any, Any]) -> None:
        if type(array) is not ArrayNode or not array.spec.is_array:
            raise ValueError
        array.attributes = attributes
        self._attributes[array.index, array.flags, array.alias] = attributes

    def picked(self, choices: list[object], indices: bytes) -> list[object]:
        """Each mention of an array has a node of its own, as `into=` gives each its own target."""
        items = TreeReader.picked(self, choices, indices)
        if ArrayNode not in map(type, choices):
            return items
        return [i.replace() if type(i) is ArrayNode and i.spec.is_array else i for i in items]

    def check_chains(self) -> None:
        self.may_chain = True


_OUTLINED_SETS: list[NodeType] = [_Outlined(kind) for kind in SET_TYPES]


def read_outline(message: Message, types: Sequence[NodeType] | None = None) -> Node:
    """The root of a message's outline. Its typed nodes keep their `types`, to be built later."""
    types = [NodeType(*row) for row in message.table.types] if types is None else types
    reader = _OutlineReader(message, types)
    with budget_for([message]) if types and current_budget() is None else nullcontext():
        root: Node = reader.read()
    if reader.may_chain:
        check_chains(root)
    return root


def outline_of_tree(
    tree: bytes, version: int, types: Sequence[NodeType], specs: Sequence[ArraySpec]
) -> Node:
    """The same for a tree whose arrays have no place in a body yet."""
    entries = [Entry(spec, 0, 0, 0, None) for spec in specs]
    return read_outline(Message(Table((), [], entries), tree, version), types)
