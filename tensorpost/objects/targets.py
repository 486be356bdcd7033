"""From an entry and its window to the download loop's targets.

An array that cannot be written as it arrives (strided, on a device, compressed, or a delta)
is cut into blocks. Each is collected until it is whole, then decoded and written once.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from tensorpost.buffers.access import ByteReader, ByteWriter
from tensorpost.buffers.memory import Bytes, copy_into, scratch
from tensorpost.encodings.compression import expand_block
from tensorpost.encodings.delta import patch_block, patch_target
from tensorpost.transfer.chunks import Target
from tensorpost.wire.encodings import PLANES, Encoding, block_size_for
from tensorpost.wire.table import Entry

Task = Callable[[], None]


@dataclass(slots=True, eq=False, repr=False)
class Base:
    """The receiver's array that a delta applies to."""

    reader: ByteReader
    key: Hashable
    encoding: Encoding
    in_place: bool = False


class _Block(ByteWriter):
    __slots__ = ("_lock", "_missing", "_size", "_whole")

    def __init__(self, size: int, whole: Callable[[Bytes], None]) -> None:
        super().__init__(None, None)
        self._size = self._missing = size
        self._whole = whole
        self._lock = threading.Lock()  # two lanes may each bring a part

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


def plan(
    entry: Entry, base: Base | None, window: ByteWriter, start: int, stop: int
) -> tuple[list[Target], list[Task]]:
    """How to put bytes `start` to `stop` of an array in `window`: what to download, and the
    work that needs no download."""
    if start >= stop:
        return [], []
    encoding = base.encoding if base else entry.encoding
    if encoding is None or not encoding.block_size:
        first, last = entry.offset + start, entry.offset + stop
        if window.memory is not None:
            return [(first, last, window)], []
        step = block_size_for(entry.spec)
        spans = [(at, min(at + step, last)) for at in range(first, last, step)]
        return [(a, b, _Block(b - a, partial(window.write, a - first))) for a, b in spans], []

    def finish(block: int, stored: Bytes) -> None:
        offset = block * encoding.block_size
        size = min(encoding.block_size, entry.spec.nbytes - offset)
        if base is None:
            assert encoding.name == PLANES
            data = expand_block(stored, size, encoding)
        elif base.in_place:  # which is only ever a whole array
            patch_target(base.reader, window, stored, encoding, block)
            return
        else:
            data = patch_block(base.reader.view(offset, size), stored, encoding, block)
        skip = max(0, start - offset)
        window.write(offset + skip - start, memoryview(data)[skip : stop - offset])

    targets: list[Target] = []
    chores: list[Task] = []
    offsets = list(accumulate(encoding.sizes, initial=entry.offset))
    for block in range(start // encoding.block_size, -(-stop // encoding.block_size)):
        if size := encoding.sizes[block]:
            targets.append(
                (offsets[block], offsets[block + 1], _Block(size, partial(finish, block)))
            )
        else:
            chores.append(partial(finish, block, b""))
    return targets, chores
