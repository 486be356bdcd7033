"""Telling whether two arrays of a message are equal, with neither of them in memory."""

from __future__ import annotations

from collections.abc import Callable

from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.digests import digest
from tensorpost.buffers.memory import Bytes
from tensorpost.engine.reading.plan import Read, run
from tensorpost.transfer.download import Controls
from tensorpost.transfer.source import OneWaySource
from tensorpost.wire.encodings import DELTA, SAME
from tensorpost.wire.outline import ArrayNode

Comparison = Callable[[ArrayNode, ArrayNode, Controls], bool]


class _Digests(ByteWriter):
    """Keeps the digest of each block, by its offset."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__({}, None)

    def write(self, offset: int, data: Bytes) -> None:
        self.value[offset] = digest(data)


def have_same_bytes(first: ArrayNode, second: ArrayNode, controls: Controls) -> bool:
    """It reads both. False too for those that cannot be read ahead: of a delta, or on a stream."""
    plan, found = [], (_Digests(), _Digests())
    for node, digests in zip((first, second), found, strict=True):
        piece = node.only_piece()
        if piece is None or node.spec.packed != first.spec.packed or node.box != first.box:
            return False
        encoding, attached = piece.entry.encoding, piece.message.attached
        if isinstance(attached, OneWaySource) or (encoding and encoding.name in (DELTA, SAME)):
            return False
        plan.append(Read(piece.message, piece.entry, None, digests))
    run(plan, Controls(None, controls.cancel, controls.timeout))
    return bool(found[0].value == found[1].value)
