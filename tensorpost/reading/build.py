"""From a message and its arrays to the value.

When all of a message is wanted as it is, its tree is parsed straight into the value. Any other read
goes through an outline, which can be edited and matched first.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensorpost.arrays.shards import Shard
from tensorpost.errors import TensorpostError, restate
from tensorpost.reading.bases import match_base
from tensorpost.reading.into import Placement, place
from tensorpost.reading.receiver import NewArrays, Receiver
from tensorpost.registry.walk import Builder
from tensorpost.wire.message import Message
from tensorpost.wire.outline import ArrayNode
from tensorpost.wire.paths import nodes
from tensorpost.wire.tree_reader import SET_TYPES, NodeType, TreeReader

PARTLY_WRITTEN = "into= may be partly written: discard it, or decode into it again to complete it"


class _ValueReader(TreeReader):
    __slots__ = ("_arrays", "_entries")

    def __init__(self, message: Message, types: list[NodeType], arrays: Any) -> None:
        TreeReader.__init__(
            self, message.tree, message.version, message.max_depth, types, SET_TYPES
        )
        self._entries, self._arrays = message.table.entries, arrays

    def entry(self, index: int, flags: int) -> Any:
        entry = self._entries[index]
        if not entry.spec.is_array:
            self.name_bytes(index, entry.spec.nbytes)
        return self._arrays.get(entry, entry.spec, flags)


def read_whole(message: Message, types: list[NodeType], receiver: Receiver) -> Any:
    arrays = None
    if message.table.entries or receiver.options["cancel"] or receiver.options["progress"]:
        arrays = NewArrays(receiver)
        for entry in message.table.entries:
            arrays.add_entry(message, entry)
        arrays.run(receiver.controls)
    return _ValueReader(message, types, arrays).read()


class _ValueBuilder(Builder):
    def __init__(self, values: dict[int, Any], arrays: NewArrays) -> None:
        super().__init__(values)
        self._arrays = arrays

    def leaf(self, node: Any) -> Any:
        return as_sent(node, self._arrays.value(node))


def as_sent(node: ArrayNode, array: Any) -> Any:
    """A shard comes back as a `Shard`."""
    return Shard(array, node.shape, tuple(at for at, _ in node.box)) if node.is_shard else array


def read_outlined(root: Any, base_roots: Iterable[Any], receiver: Receiver) -> Any:
    """The value of an outline, in `into=` as far as that has a place for it."""
    into, base = receiver.options["into"], receiver.options["base"]
    placement = Placement() if into is None else place(root, into, receiver)
    arrays = NewArrays(receiver)
    arrays.plan += placement.plan
    for _, node in nodes(root):
        if type(node) is ArrayNode and id(node) not in placement.values:
            arrays.add(node)
    bases = match_base(base_roots, [read.entry for read in arrays.plan], base, receiver.registry)
    try:
        arrays.run(receiver.controls, bases)
        builder = _ValueBuilder(dict(placement.values), arrays)
        value = builder.build(root)
        placement.finish(builder)
    except TensorpostError as error:
        if into is not None:
            restate(error, f"{error}. {PARTLY_WRITTEN}")
        raise
    return value
