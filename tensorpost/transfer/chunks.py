"""One chunk at a time: read it, verify it, and put its bytes where they belong.

A window with memory may be written before its chunk is verified, and again on a retry.
A window without memory gets each of its bytes once, verified.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.digests import digest, new_hasher
from tensorpost.buffers.memory import SMALL, Bytes
from tensorpost.errors import CorruptError
from tensorpost.transfer.source import Source
from tensorpost.wire.table import BodyInfo

Target = tuple[int, int, ByteWriter]  # a non-empty range of a body, and where it goes
Spare = deque[tuple[int, bytes]]  # verified chunks of which a later download may want the rest

_READ_IN_PLACE = 64 << 10  # for smaller targets, one read and many copies is faster


@dataclass(slots=True, eq=False, repr=False)
class Job:
    """The ranges that are wanted of one body."""

    body: BodyInfo
    origin: memoryview | Source
    targets: list[Target]
    spare: Spare | None = None


class DamagedChunkError(CorruptError):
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
    for start, stop, window in targets:
        if offset <= start and stop <= end:
            if stop - start < SMALL and window.memory is not None:
                window.memory[:] = data[start - offset : stop - offset]
            else:
                window.write(0, data[start - offset : stop - offset])
        else:
            first = max(start, offset)
            window.write(first - start, data[first - offset : stop - offset])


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
        """The targets in a range, and how many of its bytes they take."""
        first, last = bisect_right(self._stops, start), bisect_left(self._starts, stop)
        taken = sum(self._stops[first:last]) - sum(self._starts[first:last])
        taken -= max(0, start - self._starts[first]) + max(0, self._stops[last - 1] - stop)
        return self._targets[first:last], taken

    def place(self, chunk: int, data: Bytes) -> int:
        """Take a chunk that is in memory. Return how many bytes the targets took."""
        verify(self.body, chunk, digest(data, self.body.algorithm))
        start, stop = self.bounds(chunk)
        targets, taken = self._touched(start, stop)
        scatter(targets, start, memoryview(data))
        return taken

    def read(
        self, chunk: int, fill: Callable[[memoryview], None], scratch: Callable[[], memoryview]
    ) -> int:
        """Take a chunk from a stream, straight into the targets if they can all be reached."""
        start, stop = self.bounds(chunk)
        targets, taken = self._touched(start, stop)
        if taken == stop - start and len(targets) <= 2 + taken // _READ_IN_PLACE:
            views = [
                window.memory[max(0, start - first) : stop - first]
                for first, _, window in targets
                if window.memory is not None
            ]
            if len(views) == len(targets):
                hasher = new_hasher(self.body.algorithm)
                for view in views:
                    fill(view)
                    hasher.update(view)
                verify(self.body, chunk, hasher.digest())
                return taken
        data = scratch()[: stop - start]
        fill(data)
        self.place(chunk, data)
        if self._spare is not None and taken < len(data):
            self._spare.append((chunk, bytes(data)))
        return taken
