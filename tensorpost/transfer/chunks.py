"""Which chunks of a body a download needs, and where the bytes of each belong.

A writer with memory may be written before its chunk is verified, and again on a retry.
A writer without memory gets each of its bytes once, verified.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import deque
from dataclasses import dataclass

from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.digests import digest
from tensorpost.buffers.memory import SMALL, Bytes
from tensorpost.errors import CorruptError
from tensorpost.transfer.source import Source
from tensorpost.wire.table import BodyInfo

Target = tuple[int, int, ByteWriter]  # a non-empty range of a body, and where it goes
Spare = deque[tuple[int, bytes]]  # verified chunks of which a later download may want the rest

_READ_IN_PLACE = 64 << 10  # for smaller targets, one read and many copies is faster


@dataclass(slots=True, eq=False, repr=False)
class Job:
    """The ranges that are wanted of one body. They must not overlap."""

    body: BodyInfo
    origin: memoryview | Source
    targets: list[Target]
    spare: Spare | None = None


class DamagedChunkError(CorruptError):
    """Says which chunk, so that the caller can name the arrays in it."""

    def __init__(self, body: BodyInfo, chunk: int, found: bytes) -> None:
        self.body, self.found = body, found
        self.start = chunk * body.chunk_size
        self.stop = min(self.start + body.chunk_size, body.size)
        super().__init__(f"bytes {self.start:,} to {self.stop:,} do not match their digest")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return CorruptError, self.args


def verify(body: BodyInfo, chunk: int, found: bytes) -> None:
    if found != body.digest(chunk):
        raise DamagedChunkError(body, chunk, found)


def scatter(targets: list[Target], offset: int, data: memoryview) -> None:
    """Write `data`, which starts at `offset` of the body, to the targets that it touches."""
    end = offset + len(data)
    for start, stop, writer in targets:
        if offset <= start and stop <= end:
            if stop - start < SMALL and writer.memory is not None:
                writer.memory[:] = data[start - offset : stop - offset]
            else:
                writer.write(0, data[start - offset : stop - offset])
        else:
            first = max(start, offset)
            writer.write(first - start, data[first - offset : stop - offset])


class Chunks:
    """The chunks of a body that a job's targets touch."""

    def __init__(self, job: Job) -> None:
        self.body = job.body
        self._spare = job.spare
        self._targets = sorted(job.targets, key=lambda target: target[0])
        self._starts = [target[0] for target in self._targets]
        self._stops = [target[1] for target in self._targets]
        self.wanted: list[int] = []
        size, following = job.body.chunk_size, 0
        for start, stop, _ in self._targets:
            if stop > following * size:
                first, following = max(following, start // size), -(-stop // size)
                self.wanted += range(first, following)

    def bounds(self, chunk: int) -> tuple[int, int]:
        start = chunk * self.body.chunk_size
        return start, min(start + self.body.chunk_size, self.body.size)

    def _touched(self, start: int, stop: int) -> tuple[list[Target], int]:
        """Return the targets in a range, and how many of its bytes they take."""
        first, last = bisect_right(self._stops, start), bisect_left(self._starts, stop)
        taken = sum(self._stops[first:last]) - sum(self._starts[first:last])
        taken -= max(0, start - self._starts[first]) + max(0, self._stops[last - 1] - stop)
        return self._targets[first:last], taken

    def place(self, chunk: int, data: Bytes) -> int:
        """Verify and place a chunk that is in memory. Return how many bytes the targets took."""
        verify(self.body, chunk, digest(data, self.body.algorithm))
        return self.place_verified(chunk, data)

    def place_verified(self, chunk: int, data: Bytes) -> int:
        start, stop = self.bounds(chunk)
        targets, taken = self._touched(start, stop)
        scatter(targets, start, memoryview(data))
        return taken

    def keep_if_unfinished(self, chunk: int, data: Bytes, taken: int) -> None:
        """Save a later download from fetching this chunk again for the rest of its bytes."""
        if self._spare is not None and taken < len(data):
            self._spare.append((chunk, bytes(data)))

    def in_place(self, chunk: int) -> list[Target]:
        """Return a chunk's targets, in order, if it should be read straight into their memory.

        Some of them may have none, since a few small arrays must not cost a copy of the others.
        """
        start, stop = self.bounds(chunk)
        targets, taken = self._touched(start, stop)
        if taken != stop - start or len(targets) > 2 + taken // _READ_IN_PLACE:
            return []
        return targets if any(writer.memory is not None for _, _, writer in targets) else []
