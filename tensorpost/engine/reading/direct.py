"""`Read`, and the quick way for the reads whose bytes can simply be copied to an address.

Most arrays are dense, on the host, and stored as they lie in memory. They need no writer of their
own: neighbours in a body share one, so a value of many small arrays costs little more than its
copies. Whoever holds the `Read` keeps its destination, and so that address, alive.
"""

from __future__ import annotations

from bisect import bisect_right
from typing import Final

from tensorpost.arrays.leaves import Leaf
from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.cursor import array_address, copy_to, memory_at
from tensorpost.buffers.digests import digest
from tensorpost.buffers.memory import SMALL, Bytes
from tensorpost.transfer.chunks import Target
from tensorpost.wire.boxes import Box
from tensorpost.wire.message import Message
from tensorpost.wire.table import BodyInfo, Entry

_MOST_AT_ONCE = 32 << 20  # beyond this size, the threads of a download pay for themselves
_LEAST_SHARED = 4  # fewer small arrays get their own memory, so that a stream can read into it


class Read:
    """A `box` of an entry, or with None all of it, and where it goes.

    The destination is an array of the box's shape, to whose dtype the elements are cast. Or it is
    a writer that takes the bytes as they are stored.
    """

    __slots__ = ("address", "box", "destination", "entry", "message")

    def __init__(
        self, message: Message, entry: Entry, box: Box | None, destination: Leaf | ByteWriter
    ) -> None:
        self.message: Final = message
        self.entry: Final = entry
        self.box: Final = box
        self.destination: Final = destination
        self.address = 0  # `find_address` sets it

    def find_address(self) -> bool:
        """Find the address to which the stored bytes can be copied. Return whether there is one."""
        entry, destination = self.entry, self.destination
        self.address = 0
        if self.box is None and entry.encoding is None and entry.size:
            if type(destination) is AtAddress:
                writer = destination
                self.address = writer.address
            elif type(destination) is ByteWriter:
                self.address = array_address(destination.memory) if destination.memory else 0
            elif isinstance(destination, Leaf):
                leaf = destination
                ours, theirs = leaf.spec, entry.spec
                if ours is theirs or (ours.dtype == theirs.dtype and ours.order == theirs.order):
                    self.address = leaf.address()
        return self.address != 0


class AtAddress(ByteWriter):
    """The place for the bytes of a new array on the host."""

    __slots__ = ("address",)

    def __init__(self, value: object, address: int) -> None:
        self.value, self.memory, self.address = value, None, address

    def write(self, offset: int, data: Bytes) -> None:
        copy_to(self.address + offset, memoryview(data), 0, len(data))

    def takes_any_bytes(self) -> bool:
        return True


class _Neighbours(ByteWriter):
    """The place for the bytes of small arrays that follow each other in a body."""

    __slots__ = ("_reads", "_starts")

    def __init__(self, reads: list[Read]) -> None:
        self.value = self.memory = None
        self._reads, self._starts = reads, [read.entry.offset for read in reads]

    def write(self, offset: int, data: Bytes) -> None:
        first = self._starts[0] + offset
        last, view = first + len(data), memoryview(data)
        for index in range(bisect_right(self._starts, first) - 1, len(self._reads)):
            read = self._reads[index]
            at = read.entry.offset
            if at >= last:
                break
            start, stop = max(at, first), min(at + read.entry.size, last)
            copy_to(read.address + (start - at), view, start - first, stop - start)


def targets_of(reads: list[Read]) -> list[Target]:
    """Return the download loop's targets for reads by address, of different entries of a body."""
    targets: list[Target] = []
    run: list[Read] = []
    end = 0
    for read in sorted(reads, key=_offset_of):
        is_small = read.entry.size < 4 * SMALL
        if run and not (is_small and read.entry.offset == end):
            _add_run(targets, run, end)
            run = []
        run.append(read)
        end = read.entry.offset + read.entry.size
        if not is_small:
            _add_run(targets, run, end)
            run = []
    _add_run(targets, run, end)
    return targets


def _offset_of(read: Read) -> int:
    return read.entry.offset


def _add_run(targets: list[Target], run: list[Read], end: int) -> None:
    if len(run) >= _LEAST_SHARED:
        targets.append((_offset_of(run[0]), end, _Neighbours(run)))
        return
    for read in run:
        start, size = read.entry.offset, read.entry.size
        memory = memory_at(read.address, size)
        targets.append((start, start + size, ByteWriter(read.destination, memory)))


def copy_at_once(reads: list[Read], body: BodyInfo, data: memoryview) -> bool:
    """Carry out reads by address from a body in memory. Return False if that cannot be.

    Each chunk is verified just before its first byte is copied, so the copy finds it in cache.
    """
    size, chunk_size = len(data), body.chunk_size
    if size != body.size or size > _MOST_AT_ONCE:
        return False
    is_verified = [False] * (size // chunk_size + 1)
    for read in reads:
        address, start = read.address, read.entry.offset
        stop = start + read.entry.size
        while start < stop:
            chunk = start // chunk_size
            end = (chunk + 1) * chunk_size
            if not is_verified[chunk]:
                whole = data if size <= chunk_size else data[end - chunk_size : end]
                if digest(whole, body.algorithm) != body.digest(chunk):
                    return False  # the download finds that too, and says where
                is_verified[chunk] = True
            count = min(end, stop) - start
            copy_to(address, data, start, count)
            address, start = address + count, start + count
    return True
