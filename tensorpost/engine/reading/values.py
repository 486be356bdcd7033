"""From a message and its arrays to the value.

When all of a message is wanted as it is, its tree is parsed straight into the value. Any other read
goes through an outline, which can be edited and matched first.
"""

from __future__ import annotations

from tensorpost.arrays.attributes import set_attributes
from tensorpost.arrays.shards import Shard
from tensorpost.buffers.collector import pause, resume
from tensorpost.engine.reading.plan import no_source
from tensorpost.engine.reading.receiver import NewArrays, Receiver
from tensorpost.engine.reading.types import UnusableType, resolve_types
from tensorpost.registry.walk import Builder
from tensorpost.transfer.download import QUIET
from tensorpost.wire.budget import Budget
from tensorpost.wire.message import Message
from tensorpost.wire.node_type import SET_TYPES, NodeType
from tensorpost.wire.nodes import ArrayNode
from tensorpost.wire.outline import read_outline
from tensorpost.wire.table import Table
from tensorpost.wire.tree_reader import TreeReader

PARTLY_WRITTEN = "into= may be partly written, so do not use it until a read into it succeeds"
NEEDS_OUTLINE = object()
_NO_TYPES: list[NodeType] = []


class _ValueReader(TreeReader):
    __slots__ = ("_arrays", "_message")

    def __init__(self, message: Message, types: list[NodeType], arrays: NewArrays | None) -> None:
        self.begin(message.tree, message.version, message.max_depth, types, SET_TYPES)
        self._message, self._arrays = message, arrays

    def entry(self, index: int, flags: int, alias: int) -> object:
        entry = self._message.table.entries[index]
        if not entry.spec.is_array:
            self.name_bytes(index)
        assert self._arrays is not None
        return self._arrays.get(entry, entry.spec, flags, alias)

    def set_attributes(self, array: object, attributes: dict[str, object]) -> None:
        set_attributes(array, attributes)

    def check_chains(self) -> None:
        read_outline(self._message, self._types)


def read_whole(message: Message, receiver: Receiver) -> object:
    """Return the value, or NEEDS_OUTLINE if that is the only way to it."""
    if not receiver.wants_all_as_sent:
        return NEEDS_OUTLINE
    table = message.table
    types = resolve_types(message, receiver) if table.types else _NO_TYPES
    # Shards are joined in the outline, and errors and the bases of deltas need its paths.
    for kind in types:
        if type(kind) is NodeType or type(kind) is UnusableType:
            return NEEDS_OUTLINE
    if has_delta(table):
        return NEEDS_OUTLINE
    check_source(message)
    arrays = None
    if table.entries or receiver.controls is not QUIET:
        arrays = NewArrays(receiver)
        is_paused = pause(len(table.entries))
        try:
            arrays.add_all(message)
        finally:
            resume(is_paused)
        arrays.run(receiver.controls)
    if not types:  # the reader opens a budget itself if it meets a repeat
        return _ValueReader(message, types, arrays).read()
    budget = Budget(receiver.config.limits, len(message.tree), table.array_bytes())
    budget.shares = False
    with budget:
        return _ValueReader(message, types, arrays).read()


def has_delta(table: Table) -> bool:
    """Whether some entry needs a base."""
    for entry in table.entries:  # noqa: SIM110 - compiled, a generator would be slow
        if entry.encoding is not None and entry.encoding.needs_base:
            return True
    return False


def check_source(message: Message) -> None:
    if message.source is None and message.table.has_refs():
        raise no_source()


class ValueBuilder(Builder):
    """Builds a value from its outline. Arrays that are not in `values` come from `arrays`."""

    def __init__(self, values: dict[int, object], arrays: NewArrays) -> None:
        super().__init__(values)
        self._arrays = arrays

    def leaf(self, node: ArrayNode) -> object:
        return as_sent(node, self._arrays.value(node))

    def set_attributes(self, array: object, attributes: dict[str, object]) -> None:
        set_attributes(array, attributes)


def as_sent(node: ArrayNode, array: object) -> object:
    """A shard comes back as a `Shard`."""
    return Shard(array, node.shape, tuple(at for at, _ in node.box)) if node.is_shard else array
