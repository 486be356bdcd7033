"""The nodes of an outline: a tree in memory, with nothing recomposed and no array read.

An outline is made of plain values, of lists, tuples and dicts of nodes, and of the classes in this
file. Like the value that it stands for, it may share nodes and have cycles. Nodes of these classes
compare by identity.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensorpost.wire.boxes import Box
from tensorpost.wire.message import Message
from tensorpost.wire.node_type import NodeType
from tensorpost.wire.specs import ArraySpec, Shape
from tensorpost.wire.table import Entry

Atom: TypeAlias = bool | int | float | str | bytes | None
Node: TypeAlias = (
    "Atom | list[Node] | tuple[Node, ...] | dict[Node, Node] | TypedNode | ArrayNode | LiveNode"
)


@dataclass(slots=True, eq=False, repr=False)
class TypedNode:
    """A value of a registered type, a set, or a class."""

    kind: NodeType
    children: list[Node]  # none for a class; else the data, or a container's items and extra
    position: int = 0
    arguments: list[Node] = field(default_factory=list)  # for `create`
    shared: bool = False

    @property
    def name(self) -> str:
        return self.kind.name


class ArrayNode:
    """A mention of an array or a run of bytes: one entry of a table, or several that are tiles.

    Attributes:
        spec: That of the box.
        shape: That of the whole array, of which this node is the `box`.
        key: It is the same for all mentions of one memory.
        alias: It tells apart the objects over that memory.
        attributes: Those that were set on a tensor, or None.
        entry: The entry, if the node is exactly one and no shard. `message` and `index` locate it.
    """

    __slots__ = (
        "_pieces",
        "alias",
        "attributes",
        "box",
        "entry",
        "flags",
        "index",
        "is_shard",
        "key",
        "message",
        "shape",
        "spec",
    )
    _pieces: Sequence[Piece] | None
    entry: Entry | None
    message: Message
    index: int

    def __init__(
        self,
        spec: ArraySpec,
        flags: int,
        pieces: Sequence[Piece],
        shape: Shape,
        box: Box,
        is_shard: bool,
        key: Hashable,
        alias: int = 0,
        attributes: dict[Node, Node] | None = None,
    ) -> None:
        self.spec, self.flags, self._pieces, self.shape, self.box = spec, flags, pieces, shape, box
        self.is_shard, self.key, self.alias, self.attributes = is_shard, key, alias, attributes
        first = pieces[0]
        self.message, self.index = first.message, first.index
        is_entry = key is first.entry and not is_shard and box == first.box == spec.box
        self.entry = first.entry if is_entry else None

    @property
    def pieces(self) -> Sequence[Piece]:
        """The entries that hold its elements. There is at least one."""
        if self._pieces is None:
            assert self.entry is not None
            self._pieces = (Piece(self.message, self.index, self.entry, self.box),)
        return self._pieces

    def replace(self, **changes: Any) -> ArrayNode:
        """A new node, with other values for some arguments of the constructor."""
        return ArrayNode(**{name: getattr(self, name) for name in _ARGUMENTS} | changes)

    def only_piece(self) -> Piece | None:
        """The entry that is exactly this array, if there is one."""
        return self.pieces[0] if len(self.pieces) == 1 and self.pieces[0].box == self.box else None


@dataclass(slots=True, eq=False, repr=False)
class Piece:
    """An entry, and the box of its array that it holds."""

    message: Message
    index: int
    entry: Entry
    box: Box


@dataclass(slots=True, eq=False, repr=False)
class LiveNode:
    """In the outline of a live value, something that the walk did not open."""

    value: Any
    leaf: Any = None  # if it is an array


_ARGUMENTS = "spec", "flags", "pieces", "shape", "box", "is_shard", "key", "alias", "attributes"


def mention(message: Message, index: int, flags: int, alias: int) -> ArrayNode:
    """The node for a whole entry. A message can have many, so its piece is made only on demand."""
    entry = message.table.entries[index]
    node = ArrayNode.__new__(ArrayNode)
    spec = node.spec = entry.spec
    node.message, node.index, node.flags, node.alias = message, index, flags, alias
    node.shape, node.box, node.is_shard = spec.shape, spec.box, False
    node.key = node.entry = entry
    node._pieces = node.attributes = None
    return node


NODES = frozenset({list, tuple, dict, TypedNode, ArrayNode, LiveNode})  # all but the atoms


def parts_of_node(node: object) -> Sequence[object]:
    """The nodes directly below this one, with a dict's keys."""
    if type(node) is dict:
        return [*node, *node.values()]
    if type(node) is TypedNode:
        return [node.arguments, *node.children]
    if type(node) is ArrayNode:
        return [node.attributes]
    return node if type(node) is list or type(node) is tuple else ()
