"""Telling whether two stored arrays are equal, with neither in memory and little downloaded.

An entry's *sum* is the xxh3 of the joined xxh3s of its blocks. A table may list the sums, and a
delta's digests imply them. Two entries that lie alike in their bodies can also be compared by the
digests of their chunks. Only if all that fails are the two read and hashed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tensorpost.arrays.numpy_memory import ArrayLeaf
from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.digests import DIGEST_SIZES, digest
from tensorpost.buffers.memory import Bytes
from tensorpost.encodings.delta import Delta
from tensorpost.encodings.same import Same
from tensorpost.engine.options import DEFAULT_DECODE
from tensorpost.engine.reading.plan import Read, run
from tensorpost.engine.reading.receiver import NewArrays, Receiver
from tensorpost.transfer.download import Controls
from tensorpost.transfer.source import OneWaySource
from tensorpost.wire.boxes import Box, size_of, within
from tensorpost.wire.encodings import BLOCK_DIGEST_SIZE, BLOCK_SIZE
from tensorpost.wire.nodes import ArrayNode, Piece

Comparison = Callable[[ArrayNode, ArrayNode, Controls], bool | None]

_UNKNOWN = bytes(BLOCK_DIGEST_SIZE)


class Content(NamedTuple):
    """The elements that a piece holds in this box of its array."""

    piece: Piece
    box: Box


def have_same_bytes(first: ArrayNode, second: ArrayNode, controls: Controls) -> bool | None:
    """Tell whether two arrays are equal, or return None if they cannot be read ahead."""
    ours, theirs = first.only_piece(), second.only_piece()
    if ours is None or theirs is None or first.box != second.box:
        return None
    if first.spec.dtype != second.spec.dtype:
        return False
    pair = Content(ours, first.box), Content(theirs, first.box)
    known = _are_known_equal(*pair)
    if known is None and all(map(_can_be_read_ahead, pair)):
        return not differing([pair], controls)
    return known


def differing(pairs: Sequence[tuple[Content, Content]], controls: Controls) -> list[int]:
    """Return the positions of pairs that differ. A pair that cannot be compared is left out."""
    known = [_are_known_equal(*pair) for pair in pairs]
    if False in known:
        return [index for index, are_equal in enumerate(known) if are_equal is False]
    unsettled = [
        index
        for index, pair in enumerate(pairs)
        if known[index] is None and all(map(_can_be_read_ahead, pair))
    ]
    hashed: dict[Hashable, _Digests] = {}
    plan, found = [], list[tuple[int, _Digests, _Digests]]()
    for index in unsettled:
        if not _lie_alike(*pairs[index]):
            continue
        for piece, box in pairs[index]:
            if (key := (piece.entry, piece.box, box)) not in hashed:
                hashed[key] = _Digests()
                plan.append(Read(piece.message, piece.entry, None, hashed[key]))
        first, second = (hashed[p.entry, p.box, box] for p, box in pairs[index])
        found.append((index, first, second))
    quiet = Controls(None, controls.cancel, controls.timeout)
    run(plan, quiet)
    wrong = [index for index, first, second in found if first.value != second.value]
    others = (index for index in unsettled if not _lie_alike(*pairs[index]))
    return wrong + [index for index in others if not _are_equal_in_memory(pairs[index], quiet)]


def _lie_alike(first: Content, second: Content) -> bool:
    """Whether both are whole entries, whose bytes arrive in the same order and blocks."""
    entries = first.piece.entry, second.piece.entry
    blocks = {(e.stored_order(), getattr(e.encoding, "block_size", 0)) for e in entries}
    are_whole = first.piece.box == first.box == second.piece.box
    return are_whole and len(blocks) == 1 and not any(entry.view for entry in entries)


def _are_known_equal(first: Content, second: Content) -> bool | None:
    ours, theirs = first.piece, second.piece
    if ours.box != first.box or theirs.box != first.box:
        return None
    if ours.entry.view or theirs.entry.view or ours.entry.spec.order != theirs.entry.spec.order:
        return None
    sums = _sum_of(ours), _sum_of(theirs)
    if _UNKNOWN not in sums:
        return sums[0] == sums[1]
    chunks = _chunks_of(ours), _chunks_of(theirs)
    return True if chunks[0] is not None and chunks[0] == chunks[1] else None


def _sum_of(piece: Piece) -> bytes:
    size, encoding = BLOCK_DIGEST_SIZE, piece.entry.encoding
    if isinstance(encoding, (Delta, Same)) and encoding.block_size == BLOCK_SIZE:
        return encoding.result_sum()
    sums = piece.message.table.sums
    return sums[piece.index * size : (piece.index + 1) * size] or _UNKNOWN


def _chunks_of(piece: Piece) -> object:
    """Return how an entry lies in its chunks, with their digests. It is None if they have none."""
    entry = piece.entry
    body = piece.message.table.bodies[entry.body]
    if body.algorithm not in DIGEST_SIZES or not entry.size:
        return None
    first, skip = divmod(entry.offset, body.chunk_size)
    last = (entry.offset + entry.size - 1) // body.chunk_size
    digests = [body.digest(chunk) for chunk in range(first, last + 1)]
    return skip, body.chunk_size, entry.encoding and entry.encoding.to_wire(), digests


def _can_be_read_ahead(content: Content) -> bool:
    """A stream gives each byte once, and a delta needs its base."""
    entry, message = content.piece.entry, content.piece.message
    stored = entry if entry.view is None else message.table.entries[entry.view.parent]
    encoding, attached = stored.encoding, message.attached
    is_delta = encoding is not None and encoding.needs_base
    return not (is_delta or isinstance(attached, OneWaySource))


class _Digests(ByteWriter):
    """Keeps the digest of each block, by its offset."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__({}, None)

    def write(self, offset: int, data: Bytes) -> None:
        self.value[offset] = digest(data)


def _are_equal_in_memory(pair: tuple[Content, Content], controls: Controls) -> bool:
    found, plan = [], []
    for piece, box in pair:
        found.append(np.empty(size_of(box), f"V{piece.entry.spec.itemsize}"))
        writer = ArrayLeaf(found[-1]).writer(piece.entry.stored_order())
        plan.append(Read(piece.message, piece.entry, within(box, piece.box), writer))
    arrays = NewArrays(Receiver(DEFAULT_DECODE))
    arrays.plan += plan
    arrays.run(controls)
    return found[0].tobytes() == found[1].tobytes()
