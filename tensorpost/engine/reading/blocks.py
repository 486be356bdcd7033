"""Turn the reads of one entry into the byte ranges and buffers that the download loop fills.

An array that cannot be written as it arrives (strided, on a device, cast, wanted in part or by
several, compressed, quantized or a delta) is cut into blocks. Each is collected until it is whole,
then decoded and written once.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np

from tensorpost.arrays.casting import CastWriter
from tensorpost.buffers.access import ByteReader, ByteWriter
from tensorpost.buffers.memory import Bytes, copy_into, scratch
from tensorpost.encodings.blockwise import Blockwise
from tensorpost.encodings.delta import Delta, patch_target
from tensorpost.transfer.chunks import Target
from tensorpost.wire.boxes import (
    Box,
    count_before,
    index_of,
    intersection,
    runs,
    size_of,
    span_of,
    within,
)
from tensorpost.wire.encodings import block_size_for
from tensorpost.wire.specs import ArraySpec
from tensorpost.wire.table import Entry

Task = Callable[[], None]

_CAST_BLOCK = 256 << 10  # most then lie inside one chunk, and need no buffer of their own


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Base:
    """The receiver's array that a delta applies to."""

    reader: ByteReader
    key: Hashable
    encoding: Delta


class Sink:
    """Passes a box of an entry, which lies from byte `start` to `stop` of it, to a writer."""

    __slots__ = ("_box", "_itemsize", "_shape", "is_base", "is_run", "start", "stop", "writer")

    def __init__(self, entry: Entry, box: Box | None, writer: ByteWriter, is_base: bool) -> None:
        self.writer, self.is_base = writer, is_base
        self.start, self.stop, self.is_run = 0, entry.spec.nbytes, True
        if box is not None:
            axes = entry.stored_order() or range(len(box))
            self._shape = tuple(entry.spec.shape[axis] for axis in axes)
            self._box = tuple(box[axis] for axis in axes)
            self._itemsize = entry.spec.itemsize
            first, last = span_of(self._shape, self._box)
            self.start, self.stop = first * self._itemsize, last * self._itemsize
            self.is_run = last - first == math.prod(size_of(box))

    def wants(self, start: int, stop: int) -> bool:
        if stop <= self.start or self.stop <= start:
            return False
        return self.is_run or self._before(start) < self._before(stop)

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """Return the first byte that it `wants` in this range, and the one after the last."""
        if self.is_run:
            return max(start, self.start), min(stop, self.stop)
        width = self._itemsize
        parts = (
            intersection(r, self._box) for r in runs(self._shape, start // width, stop // width)
        )
        spans = [span_of(self._shape, part) for part in parts if part is not None]
        return spans[0][0] * width, spans[-1][1] * width

    def take(self, offset: int, data: Bytes) -> None:
        """`data` is whole elements of the entry, from this offset on."""
        if self.is_run:
            skip = max(0, self.start - offset)
            self.writer.write(
                offset + skip - self.start, memoryview(data)[skip : self.stop - offset]
            )
            return
        rest, position = np.frombuffer(data, f"V{self._itemsize}"), self._before(offset)
        first = offset // self._itemsize
        for run in runs(self._shape, first, first + len(rest)):
            elements = rest[: math.prod(size_of(run))].reshape(size_of(run))
            rest = rest[elements.size :]
            if (part := intersection(run, self._box)) is not None:
                gathered = np.ascontiguousarray(elements[index_of(within(part, run))])
                self.writer.write(position, gathered.reshape(-1).view(np.uint8).data)
                position += gathered.nbytes

    def _before(self, offset: int) -> int:
        return self._itemsize * count_before(self._shape, self._box, offset // self._itemsize)


class _Block(ByteWriter):
    """Collects a block, and hands it on once it is whole."""

    __slots__ = ("_lock", "_missing", "_size", "_whole")

    def __init__(self, size: int, whole: Callable[[Bytes], None]) -> None:
        super().__init__(None, None)
        self._size = self._missing = size
        self._whole = whole
        self._lock = threading.Lock()  # two workers may each bring a part

    def write(self, offset: int, data: Bytes) -> None:
        if len(data) < self._size:
            with self._lock:
                if self.value is None:
                    self.value = scratch(self._size)
                copy_into(self.value, offset, data)
                self._missing -= len(data)
                if self._missing:
                    return
                data, self.value = self.value, None
        self._whole(data)


def targets_for(
    entry: Entry,
    base: Base | None,
    sinks: list[Sink],
    later: list[Task] | None = None,
    chunk_size: int = 1,
) -> tuple[list[Target], list[Task]]:
    """Return what to download for these sinks, and the work that needs no download.

    With `later`, a delta's block is not applied when it arrives: that work is added to the list.
    `chunk_size` is that of the entry's body.
    """
    start, stop = min(sink.start for sink in sinks), max(sink.stop for sink in sinks)
    encoding = base.encoding if base else entry.encoding
    targets: list[Target] = []
    if not isinstance(encoding, Blockwise):
        writer, width = sinks[0].writer, entry.spec.itemsize
        # A cast needs whole elements, and gets them if no border of a chunk cuts one.
        is_cast_as_it_comes = type(writer) is CastWriter and not (
            entry.offset % width or chunk_size % width
        )
        if (
            len(sinks) == 1
            and sinks[0].is_run
            and (writer.takes_any_bytes() or is_cast_as_it_comes)
        ):
            return [(entry.offset + start, entry.offset + stop, writer)], []
        is_cast = any(type(sink.writer) is CastWriter for sink in sinks)
        step = _CAST_BLOCK if is_cast else block_size_for(entry.spec)
        for at in range(start, stop, step):
            if takers := [sink for sink in sinks if sink.wants(at, min(at + step, stop))]:
                spans = [sink.span(at, min(at + step, stop)) for sink in takers]
                first, last = min(span[0] for span in spans), max(span[1] for span in spans)
                collector = _Block(last - first, partial(_deliver, takers, first))
                targets.append((entry.offset + first, entry.offset + last, collector))
        return targets, []
    tasks: list[Task] = []
    offsets, step = list(accumulate(encoding.sizes, initial=entry.offset)), encoding.block_size
    for block in range(start // step, -(-stop // step)):
        last = min((block + 1) * step, entry.spec.nbytes)
        if takers := [sink for sink in sinks if sink.wants(block * step, last)]:
            decode = partial(_decode, entry.spec, encoding, base, block, takers)
            if size := encoding.sizes[block]:
                take = decode if later is None or not base else partial(_postpone, later, decode)
                targets.append((offsets[block], offsets[block + 1], _Block(size, take)))
            else:
                tasks.append(partial(decode, b""))
    return targets, tasks


def _postpone(later: list[Task], decode: Callable[[Bytes], None], stored: Bytes) -> None:
    later.append(partial(decode, bytes(stored)))


def _decode(
    spec: ArraySpec,
    encoding: Blockwise,
    base: Base | None,
    block: int,
    sinks: list[Sink],
    stored: Bytes,
) -> None:
    offset = block * encoding.block_size
    size = min(encoding.block_size, spec.nbytes - offset)
    in_place = next((sink for sink in sinks if sink.is_base), None)
    if base is not None and in_place is not None:
        patch_target(base.reader, in_place.writer, stored, base.encoding, block)
        sinks = [sink for sink in sinks if sink is not in_place]
        data = base.reader.view(offset, size) if sinks else b""
    else:
        data = encoding.decode_block(
            stored, block, size, spec, None if base is None else base.reader
        )
    _deliver(sinks, offset, data)


def _deliver(sinks: list[Sink], offset: int, data: Bytes) -> None:
    for sink in sinks:
        sink.take(offset, data)
