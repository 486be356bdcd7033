"""A body: a byte string that is never built, only read a range at a time."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from tensorpost.buffers.access import ByteReader, MemoryReader
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.digests import digest, digest_all
from tensorpost.buffers.memory import SMALL, Bytes, copy_into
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
        """A range in pieces of bounded size, uncopied where that is possible."""
        raise NotImplementedError

    def read(self, offset: int, n: int) -> bytes:
        return b"".join(self.views(offset, min(offset + n, self.size)))

    def uncopied(self, start: int, stop: int) -> memoryview | None:
        """The range as one view of the memory that holds it, if there is such."""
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

    def uncopied(self, start: int, stop: int) -> memoryview | None:
        index = bisect_right(self._starts, start) - 1
        part, offset = self._parts[index], self._starts[index]
        if isinstance(part, MemoryReader) and stop <= offset + part.size:
            return part.data[start - offset : stop - offset]
        return None


def chunk_digests(
    body: Body, chunk_size: int, algorithm: str, copy_to: memoryview | None = None
) -> bytes:
    """Read the body once, for its digests and, if asked, for a copy."""

    def read_chunk(start: int) -> bytes:
        stop = min(start + chunk_size, body.size)
        if copy_to is None:
            return digest_all(body.views(start, stop), algorithm)
        offset = start
        for piece in body.views(start, stop):
            copy_into(copy_to, offset, piece)
            offset += len(piece)
        return digest(copy_to[start:stop], algorithm)  # while the copy is still in cache

    return b"".join(map_threads(read_chunk, range(0, body.size, chunk_size), body.size))
