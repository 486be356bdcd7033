"""From a message and its arrays to the value.

When all of a message is wanted as it is, its tree is parsed straight into the value. Any other read
goes through an outline, which can be edited and matched first.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensorpost.arrays.attributes import set_attributes
from tensorpost.arrays.shards import Shard
from tensorpost.engine.reading.bases import match_base, set_aside
from tensorpost.engine.reading.doubles import Comparison, have_same_bytes
from tensorpost.engine.reading.into import Placement, place
from tensorpost.engine.reading.plan import no_source
from tensorpost.engine.reading.receiver import NewArrays, Receiver
from tensorpost.engine.reading.types import UnusableType, resolve_types
from tensorpost.errors import TensorpostError, restate
from tensorpost.registry.walk import Builder
from tensorpost.transfer.download import QUIET
from tensorpost.wire.budget import Budget
from tensorpost.wire.encodings import DELTA, SAME
from tensorpost.wire.message import Message
from tensorpost.wire.outline import ArrayNode, read_outline
from tensorpost.wire.paths import nodes
from tensorpost.wire.scans import one_call
from tensorpost.wire.node_type import SET_TYPES, NodeType
from tensorpost.wire.tree_reader import TreeReader

PARTLY_WRITTEN = "into= may be partly written: discard it, or decode into it again to complete it"
NEEDS_OUTLINE = object()
_NO_TYPES: list[NodeType] = []


class _ValueReader(TreeReader):
    __slots__ = ("_arrays", "_message")

    def __init__(self, message: Message, types: list[NodeType], arrays: Any) -> None:
        self.begin(message.tree, message.version, message.max_depth, types, SET_TYPES)
        self._message, self._arrays = message, arrays

    def entry(self, index: int, flags: int, alias: int) -> Any:
        entry = self._message.table.entries[index]
        if not entry.spec.is_array:
            self.name_bytes(index)
        if alias:
            return self._arrays.get(entry, entry.spec, flags, alias)
        return self._arrays.get(entry, entry.spec, flags)

    def set_attributes(self, array: object, attributes: dict[str, object]) -> None:
        set_attributes(array, attributes)

    def check_chains(self) -> None:
        read_outline(self._message, self._types)


def read_whole(message: Message, receiver: Receiver) -> Any:
    """The value, or NEEDS_OUTLINE if that is the only way to it."""
    if not receiver.wants_all_as_sent:
        return NEEDS_OUTLINE
    table = message.table
    types = resolve_types(message, receiver) if table.types else _NO_TYPES
    # Shards are joined in the outline, and errors and the bases of deltas need its paths.
    for kind in types:
        if type(kind) is NodeType or type(kind) is UnusableType:
            return NEEDS_OUTLINE
    for entry in table.entries:
        if entry.encoding is not None and entry.encoding.name in (DELTA, SAME):
            return NEEDS_OUTLINE
    check_source(message)
    arrays = None
    if table.entries or receiver.controls is not QUIET:
        arrays = NewArrays(receiver)
        arrays.add_all(message)
        arrays.run(receiver.controls)
    if not types:  # the reader opens a budget itself if it meets a repeat
        return _ValueReader(message, types, arrays).read()
    budget = Budget(receiver.config.limits, len(message.tree), table.array_bytes())
    budget.shares = False
    with budget:
        return _ValueReader(message, types, arrays).read()


def check_source(message: Message) -> None:
    if message.source is None and message.table.has_refs():
        raise no_source()


class _ValueBuilder(Builder):
    def __init__(self, values: dict[int, Any], arrays: NewArrays) -> None:
        super().__init__(values)
        self._arrays = arrays

    def leaf(self, node: Any) -> Any:
        return as_sent(node, self._arrays.value(node))

    def set_attributes(self, array: object, attributes: dict[str, object]) -> None:
        set_attributes(array, attributes)


def as_sent(node: ArrayNode, array: Any) -> Any:
    """A shard comes back as a `Shard`."""
    return Shard(array, node.shape, tuple(at for at, _ in node.box)) if node.is_shard else array


def read_outlined(root: Any, base_roots: Iterable[Any], receiver: Receiver) -> Any:
    """The value of an outline, in `into=` as far as that has a place for it."""
    placement, arrays = plan_outlined(root, receiver)
    entries = [read.entry for read in arrays.plan]
    bases = match_base(base_roots, entries, receiver.options["base"], receiver.registry)
    set_aside(bases, placement.plan)
    try:
        arrays.run(receiver.controls, bases)
        return build_outlined(root, placement, arrays)
    except TensorpostError as error:
        if receiver.options["into"] is not None:
            restate(error, f"{error}. {PARTLY_WRITTEN}")
        raise


def plan_outlined(
    root: Any, receiver: Receiver, are_equal: Comparison = have_same_bytes
) -> tuple[Placement, NewArrays]:
    """A destination for each array. The plan of the new arrays has the placement's reads too."""
    into = receiver.options["into"]
    placement = Placement() if into is None else place(root, into, receiver, are_equal)
    arrays = NewArrays(receiver)
    arrays.plan += placement.plan
    for _, node in nodes(root):
        if type(node) is ArrayNode and id(node) not in placement.values:
            arrays.add(node)
    return placement, arrays


def build_outlined(root: Any, placement: Placement, arrays: NewArrays) -> Any:
    """The value, once `arrays` has run."""
    builder = _ValueBuilder(dict(placement.values), arrays)
    with one_call():
        value = builder.build(root)
    placement.finish(builder)
    return value
