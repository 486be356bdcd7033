"""Reading a view that is parted from its parent, as it is by `select=`, `into=` or `lazy=`.

A view has no bytes of its own in a body. So the rows of its parent that hold it are read into a
temporary array, and the view's elements are then gathered from there into their destination.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.numpy_memory import ArrayLeaf, adopt
from tensorpost.arrays.views import gathered
from tensorpost.buffers.access import ByteReader
from tensorpost.buffers.body import CHUNK_SIZE, JoinedBody
from tensorpost.buffers.digests import UNCHECKED
from tensorpost.buffers.memory import scratch
from tensorpost.engine.reading.direct import Read
from tensorpost.engine.reading.plan import ReadPlan
from tensorpost.wire.boxes import size_of
from tensorpost.wire.message import Message
from tensorpost.wire.nodes import ArrayNode
from tensorpost.wire.specs import make_spec
from tensorpost.wire.table import BodyInfo, Entry, Table
from tensorpost.wire.views import View


def parted(reads: ReadPlan) -> tuple[ReadPlan, ReadPlan]:
    """Turn reads of views into reads of their parents, and reads from memory to run after those."""
    groups: dict[Entry, list[tuple[tuple[int, int], View, Read]]] = {}
    for read in reads:
        view = read.entry.view
        assert view is not None
        parent = read.message.table.entries[view.parent]
        groups.setdefault(parent, []).append((view.span(read.entry.spec), view, read))
    first, leaves, wanted = [], [], []
    for parent, group in groups.items():
        for start, stop, members in _clusters(sorted(group, key=lambda member: member[0])):
            rows, memory, start = _rows(members[0][1].message, parent, start, stop)
            first.append(rows)
            leaves += [gathered(memory, start, read.entry.spec, view) for view, read in members]
            wanted += [read for _, read in members]
    return first, from_memory(leaves, wanted)


def _clusters(
    group: list[tuple[tuple[int, int], View, Read]],
) -> list[tuple[int, int, list[tuple[View, Read]]]]:
    """Views that lie close together share one range of their parent's bytes."""
    clusters: list[tuple[int, int, list[tuple[View, Read]]]] = []
    for (start, stop), view, read in group:
        members: list[tuple[View, Read]] = []
        if clusters and start <= clusters[-1][1] + CHUNK_SIZE:
            start, reached, members = clusters.pop()
            stop = max(stop, reached)
        members.append((view, read))
        clusters.append((start, stop, members))
    return clusters


def _rows(message: Message, parent: Entry, start: int, stop: int) -> tuple[Read, memoryview, int]:
    """Return a read of the rows that hold a range of bytes, their memory and their first byte."""
    spec, box = parent.spec, list(parent.spec.box)
    axes = [axis for axis in spec.order or range(len(box)) if spec.shape[axis] > 1]
    if axes:
        row = spec.nbytes // spec.shape[axes[0]]
        box[axes[0]] = start // row, -(-stop // row)
        start -= start % row
    else:
        start = 0
    opaque = make_spec("numpy", f"|V{spec.itemsize}", size_of(tuple(box)), spec.order)
    memory = scratch(opaque.nbytes)
    writer = ArrayLeaf(adopt(opaque, memory)).writer(parent.stored_order())
    return (
        Read(message, parent, None if tuple(box) == spec.box else tuple(box), writer),
        memory,
        start,
    )


def from_memory(leaves: Sequence[ByteReader], reads: ReadPlan) -> ReadPlan:
    """Return the same reads, from a message whose body is these leaves."""
    body = JoinedBody(leaves)
    table = Table((), [BodyInfo(None, body.size, CHUNK_SIZE, UNCHECKED, b"")], [])
    message, plan, offset = Message(table, b"").with_bodies(body), [], 0
    for leaf, read in zip(leaves, reads, strict=True):
        entry = Entry(read.entry.spec, 0, offset, leaf.size, None)
        plan.append(Read(message, entry, read.box, read.destination))
        offset += leaf.size
    return plan


def origin_of_view(sent: ArrayNode, target: Leaf) -> tuple[Hashable, bool]:
    """Return where the target's parent would start, and whether the array was sent as a view.

    The place is None unless the target has the dtype and the strides that the array had. For an
    array that is no view, it is where the target itself starts.
    """
    entry, extent = sent.entry, target.extent()
    is_view = entry is not None and entry.view is not None
    if entry is None or extent is None:
        return None, is_view
    spec = entry.spec
    view = entry.view or View(sent.index, 0, tuple(n * spec.itemsize for n in spec.strides()))
    if (target.spec.dtype, target.spec.shape) != (spec.dtype, spec.shape):
        return None, is_view
    if any(n > 1 and a != b for n, a, b in zip(spec.shape, view.strides, extent[2], strict=True)):
        return None, is_view
    return (sent.message.table.entries[view.parent], extent[0], extent[1] - view.offset), is_view
