"""Reading a container's arrays as opaque elements, with no registry and none of their libraries.

The commands that convert and compare use this. They hold only the range that they are working on.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from tensorpost.arrays.leaves import Extent, Leaf
from tensorpost.arrays.numpy_memory import Array
from tensorpost.arrays.shards import Shard
from tensorpost.buffers.access import ByteReader
from tensorpost.buffers.memory import Bytes
from tensorpost.engine.containers import ReadContainer
from tensorpost.engine.options import DEFAULT_ENCODE, DecodeConfig
from tensorpost.engine.reader import Messages, check_joined_size, needs_no_outline, outline_of
from tensorpost.engine.reading.editing import edited
from tensorpost.engine.reading.plan import Spares
from tensorpost.engine.reading.receiver import NewArrays, Receiver
from tensorpost.engine.reading.types import check_types
from tensorpost.engine.reading.values import has_delta
from tensorpost.engine.writing.flatten import Flattened, flatten
from tensorpost.errors import BaseMismatchError
from tensorpost.transfer.download import Controls
from tensorpost.wire.boxes import Box, box_at, runs, size_of
from tensorpost.wire.message import Message
from tensorpost.wire.nodes import ArrayNode, mention
from tensorpost.wire.specs import ArraySpec, Order, Shape, make_spec


class _OpaqueReceiver(Receiver):
    __slots__ = ()

    def spec(self, sent: ArraySpec) -> ArraySpec:
        return make_spec("numpy", f"|V{sent.itemsize}", sent.shape, sent.order)


class BoxReader:
    """Reads boxes of an outline's arrays. It keeps the last chunks, which neighbours may share."""

    def __init__(self, config: DecodeConfig) -> None:
        self._receiver, self._spares = _OpaqueReceiver(config), Spares()
        self._controls = Controls(None, config.cancel, config.timeout)

    def read(self, node: ArrayNode, box: Box) -> Array:
        """Return the elements in a box of an array or of a run of bytes, with a void dtype."""
        arrays = NewArrays(self._receiver)
        arrays.add(node, box)
        arrays.run(self._controls, None, self._spares)
        elements = arrays.get(node.key, node.spec, 0)
        assert isinstance(elements, np.ndarray)
        return elements


class _StoredLeaf(Leaf):
    """An array of a container, as a leaf to write. Each of its ranges is read when it is due."""

    __slots__ = ("_node", "_order", "_reader")

    def __init__(self, node: ArrayNode, reader: BoxReader, order: Order) -> None:
        self._node, self._reader, self._order = node, reader, order
        self.spec, self.size, self.flags, self.value = node.spec, node.spec.nbytes, node.flags, self
        self.key = node.key if node.spec.is_array else None

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    def in_order(self, order: Order) -> ByteReader:
        return self if order == self._order else _StoredLeaf(self._node, self._reader, order)

    def attributes(self) -> dict[str, object] | None:
        return self._node.attributes  # type: ignore[return-value]

    def start(self) -> int:
        return 1  # it has no address, so only `extent` can tell whether it is a view

    def extent(self) -> Extent | None:
        """A view lies in its parent's entry, so the writer finds it again if both are written."""
        node, spec = self._node, self.spec
        if node.entry is None or not (spec.is_array and self.size):
            return None
        if (view := node.entry.view) is not None:
            return node.message.table.entries[view.parent], view.offset, view.strides
        return node.entry, 0, tuple([step * spec.itemsize for step in spec.strides()])

    def view(self, offset: int, n: int) -> Bytes:
        if not n:
            return b""
        width, corner = self.spec.itemsize, [start for start, _ in self._node.box]
        axes = self._order or range(len(corner))
        shape, pieces = tuple([self.spec.shape[axis] for axis in axes]), []
        for run in runs(shape, offset // width, -(-(offset + n) // width)):
            bounds = [bound for _, bound in sorted(zip(axes, run, strict=True))]
            starts = [at + start for at, (start, _) in zip(corner, bounds, strict=True)]
            elements = self._reader.read(self._node, box_at(starts, size_of(tuple(bounds))))
            pieces.append(elements.transpose(axes).ravel())
        joined = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return joined.view(np.uint8).data[offset % width :][:n]


def read_flat(container: ReadContainer | Message, config: DecodeConfig) -> Flattened:
    """Return a container's value for `write`, as `select=` and `rename=` leave it.

    No array is read yet, so a value of any size can be passed on.
    """
    container = Messages([container]) if isinstance(container, Message) else container
    messages, reader = container.messages(), BoxReader(config)
    if any(has_delta(message.table) for message in messages):
        raise BaseMismatchError("this message is a delta; decode it in Python, with base=")
    root = outline_of(container)  # a tree that is not valid is not passed on
    if (
        len(messages) == 1
        and needs_no_outline(container)
        and config.select is config.rename is None
    ):
        message, entries = messages[0], messages[0].table.entries
        nodes = (mention(message, index, 0, 0) for index in range(len(entries)))
        leaves: list[Leaf] = [_StoredLeaf(node, reader, node.spec.order) for node in nodes]
        views = {at: entry.view for at, entry in enumerate(entries) if entry.view is not None}
        return Flattened(
            bytes(message.tree), message.version, message.table.types, leaves, views=views
        )
    check_joined_size(root, config.limits)
    root = edited(root, config, config.registry)
    container.check_wanted(root, config.controls)
    check_types(root, config.registry)
    return flatten(root, DEFAULT_ENCODE.replace(allow_pickle=True), _as_leaves(reader))


def _as_leaves(reader: BoxReader) -> Callable[[type], Callable[[ArrayNode], object] | None]:
    made: dict[Hashable, _StoredLeaf] = {}

    def leaf_of(node: ArrayNode) -> object:
        leaf = _StoredLeaf(node, reader, node.spec.order)
        leaf = made.setdefault((node.key, node.flags, node.alias, node.box), leaf)
        return Shard(leaf, node.shape, tuple(at for at, _ in node.box)) if node.is_shard else leaf

    return lambda cls: leaf_of if cls is ArrayNode else None
