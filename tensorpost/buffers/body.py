"""A body: a byte string that is never built, only read a range at a time."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from tensorpost.buffers.access import ByteReader, MemoryReader
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.cursor import array_address, copy_to
from tensorpost.buffers.digests import digest, digest_all
from tensorpost.buffers.memory import ADDRESS_SPACE, SMALL, Bytes, copy_into
from tensorpost.buffers.threads import map_threads

CHUNK_SIZE = 2 << 20
MAX_CHUNK_SIZE = 1 << 30
_MAX_CHUNKS = 16384
_GATHERED = 256 << 10


def default_chunk_size(size: int, least: int | None = None) -> int:
    chunk_size = least or CHUNK_SIZE
    while size > chunk_size * _MAX_CHUNKS and chunk_size < MAX_CHUNK_SIZE:
        chunk_size *= 2
    return chunk_size


class Body(Buffer):
    """What a provider is offered."""

    def views(self, start: int, stop: int) -> Iterator[Bytes]:
        """Yield a range in pieces of bounded size, uncopied where that is possible."""
        raise NotImplementedError

    def read(self, offset: int, n: int) -> bytes:
        return b"".join(self.views(offset, min(offset + n, self.size)))

    def uncopied(self, start: int, stop: int) -> memoryview | None:
        """Return the range as one view of the memory that holds it, if there is such."""
        return None


def views_of(buffer: Buffer, start: int, stop: int) -> Iterator[Bytes]:
    if isinstance(buffer, Body):
        return buffer.views(start, stop)
    offsets = range(start, stop, CHUNK_SIZE)
    return (buffer.read(offset, min(CHUNK_SIZE, stop - offset)) for offset in offsets)


class JoinedBody(Body):
    """Parts, one after another."""

    def __init__(self, parts: Sequence[ByteReader]) -> None:
        self._parts = parts
        self._starts = list(accumulate([part.size for part in parts], initial=0))
        self.size = self._starts[-1]

    def views(self, start: int, stop: int, most: int = 0) -> Iterator[Bytes]:
        parts, starts = self._parts, self._starts
        index = bisect_right(starts, start) - 1
        small: list[Bytes] = []  # joined, so that a socket is not called for each
        gathered_from = start
        while start < stop:
            end = starts[index + 1]
            if end > stop:
                end = stop
            n = end - start
            if n >= SMALL:
                if small:
                    yield b"".join(small)
                    small = []
                step = most or getattr(parts[index], "most_at_once", CHUNK_SIZE)
                for offset in range(start, end, step):
                    yield parts[index].view(offset - starts[index], min(step, end - offset))
                gathered_from = end
            elif n:
                small.append(parts[index].view(start - starts[index], n))
                if end - gathered_from >= _GATHERED:
                    yield b"".join(small)
                    small, gathered_from = [], end
            start = end
            index += 1
        if small:
            yield b"".join(small)

    def copy(self, start: int, stop: int, address: int) -> None:
        """Copy a range to the memory at this address."""
        _copy_range(self._parts, self._starts, start, stop, address)

    def uncopied(self, start: int, stop: int) -> memoryview | None:
        index = bisect_right(self._starts, start) - 1
        part, offset = self._parts[index], self._starts[index]
        if isinstance(part, MemoryReader) and stop <= offset + part.size:
            return part.data[start - offset : stop - offset]
        return None


def _copy_range(
    parts: Sequence[ByteReader], starts: list[int], start: int, stop: int, address: int
) -> None:
    index = bisect_right(starts, start) - 1
    while start < stop:
        part, first, end = parts[index], starts[index], starts[index + 1]
        n = min(end, stop) - start
        if n >= _GATHERED:  # this copy lets other threads run
            n = min(n, getattr(part, "most_at_once", CHUNK_SIZE))
            copy_into(ADDRESS_SPACE[address : address + n], 0, part.view(start - first, n))
        elif n and n == end - first:  # a whole array needs no view
            part.copy_all(address)
        elif n:
            copy_to(address, part.view(start - first, n), 0, n)
        start, address = start + n, address + n
        if start == end:
            index += 1


def chunk_digests(
    body: JoinedBody, chunk_size: int, algorithm: str, copy: memoryview | None = None
) -> bytes:
    """Read the body once, for its digests and, if there is memory for it, for a copy."""
    address = 0 if copy is None else array_address(copy)

    def read_chunk(start: int) -> bytes:
        stop = min(start + chunk_size, body.size)
        if copy is None:
            return digest_all(body.views(start, stop), algorithm)
        body.copy(start, stop, address + start)
        return digest(copy[start:stop], algorithm)  # while the copy is still in cache

    return b"".join(map_threads(read_chunk, range(0, body.size, chunk_size), body.size))
