"""One worker of a download: it reads its share of the chunks, verifies them and places them.

Only the source's faults are retried: an error from its stream, a short stream, and a chunk that
fails its digest. Each happens before any byte of the chunk has gone to a writer without memory,
so such a writer gets each byte once. An error while placing a chunk ends the download.

The targets are touched only inside the fence. A read that might never end stays outside it, and
goes to the worker's own buffer.
"""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from tensorpost.buffers.body import CHUNK_SIZE
from tensorpost.buffers.digests import digest, new_hasher
from tensorpost.buffers.memory import copy_into, scratch
from tensorpost.buffers.threads import Fence
from tensorpost.errors import CorruptError, EncodeError
from tensorpost.transfer.chunks import Chunks, DamagedChunkError, Target, verify
from tensorpost.transfer.retry import Retry
from tensorpost.transfer.source import Source

_SAME_DAMAGE = 4  # the same wrong bytes this often are what the provider really has


def is_local(origin: memoryview | Source) -> bool:
    return isinstance(origin, memoryview) or (isinstance(origin, Source) and origin.is_local)


def _defines(stream: object, method: str) -> bool:
    """Tell whether a stream has a method of its own. One that a wrapper forwards does not count."""
    return hasattr(type(stream), method) or method in getattr(stream, "__dict__", ())


class Worker:
    """Its public attributes are read by the thread that watches the download."""

    def __init__(
        self, origin: memoryview | Source, chunks: Chunks, fence: Fence, timeout: float
    ) -> None:
        self.placed = 0  # bytes that the targets took
        self.retries = 0
        self.last_fault: Exception | None = None
        self.active_at = time.monotonic()
        self._origin, self._chunks, self._fence, self._timeout = origin, chunks, fence, timeout
        self._local = is_local(origin)
        self._stream: Any = None
        self._reads_in_place = self._has_answered = self._placing = False
        self._wait_readable: Callable[[], object] | None = None
        self._buffer = memoryview(b"")
        self._damage: Counter[tuple[int, bytes]] = Counter()

    def interrupt(self) -> None:
        """Make a blocked read return, if the stream can. For another thread to call."""
        with contextlib.suppress(Exception):  # it has no such method, or has just been closed
            self._stream.interrupt()

    def run(self, share: list[int], between: Callable[[], None]) -> None:
        """Place these chunks, and call `between` after each."""
        origin, chunks = self._origin, self._chunks
        if isinstance(origin, memoryview):
            for chunk in share:
                with self._fence:
                    self.placed += chunks.place(chunk, origin[slice(*chunks.bounds(chunk))])
                self.active_at = time.monotonic()
                between()
            return
        retry = Retry("the download", self._timeout, self._fence.sleep)
        for first, last in _runs(share):
            while first <= last:
                try:
                    try:
                        self._open(origin, chunks.bounds(first)[0], chunks.bounds(last)[1])
                        while first <= last:
                            self.placed += self._take(first)
                            first += 1
                            self._placing = False  # only now would a retry not place it again
                            self.active_at = time.monotonic()
                            retry.progressed()
                            between()
                    finally:
                        self._close()
                except Exception as error:
                    if self._local or self._placing:
                        raise
                    self._fence.check()
                    retry.pause(self._judge(error))

    def _judge(self, error: Exception) -> Exception:
        """Return the fault as `Retry` should see it. A `TensorpostError` is not retried."""
        self.retries += 1
        if isinstance(error, EncodeError):  # from a provider in this process
            raise CorruptError(f"the sender can no longer read its data: {error}") from error
        if isinstance(error, DamagedChunkError):
            damage = self._damage
            damage[error.start, error.found] += 1
            in_all = sum(n for (start, _), n in damage.items() if start == error.start)
            if damage[error.start, error.found] < _SAME_DAMAGE and in_all < 2 * _SAME_DAMAGE:
                error = ConnectionError(str(error))
        self.last_fault = error
        return error

    def _open(self, source: Source, start: int, stop: int) -> None:
        self._fence.check()
        stream = self._stream = source.open(self._chunks.body.ref or "", start, stop)
        waits = _defines(stream, "wait_readable")
        self._wait_readable = self._stream.wait_readable if waits else None
        self._reads_in_place = self._local or waits or _defines(stream, "interrupt")
        self._has_answered = self._local or waits

    def _close(self) -> None:
        stream, self._stream, self._wait_readable = self._stream, None, None
        with contextlib.suppress(Exception):  # the data has been verified, or has failed already
            stream.close()

    def _take(self, chunk: int) -> int:
        """Take the stream's next chunk. Return how many bytes the targets took."""
        chunks = self._chunks
        start, stop = chunks.bounds(chunk)
        if targets := chunks.in_place(chunk):
            self._take_in_place(chunk, targets)
            return stop - start
        data = rest = self._own(stop - start)
        while len(rest):
            self._fence.check()
            rest = rest[self._read(rest) :]
        verify(chunks.body, chunk, digest(data, chunks.body.algorithm))
        self._placing = True
        with self._fence:
            taken = chunks.place_verified(chunk, data)
        chunks.keep_if_unfinished(chunk, data, taken)
        return taken

    def _take_in_place(self, chunk: int, targets: list[Target]) -> None:
        """Read into the targets' memory. A target without any gets its bytes once verified."""
        body, (start, stop) = self._chunks.body, self._chunks.bounds(chunk)
        hasher, waiting = new_hasher(body.algorithm), []
        for first, last, writer in targets:
            offset, end = max(start, first) - first, min(stop, last) - first
            if writer.memory is None:
                view = scratch(end - offset)
                waiting.append((writer, offset, view))
            else:
                view = writer.memory[offset:end]
            self._fill_target(view)
            with self._fence:
                hasher.update(view)
        verify(body, chunk, hasher.digest())
        self._placing = bool(waiting)
        for writer, offset, view in waiting:
            with self._fence:
                writer.write(offset, view)

    def _fill_target(self, view: memoryview) -> None:
        while len(view):
            self._fence.check()
            if self._reads_in_place and self._has_answered:
                if self._wait_readable is not None:
                    self._wait_readable()
                with self._fence:
                    n = self._read(view)
            else:
                # Not even `interrupt` can end a name lookup, so a stream's first read is made here.
                data = self._own(min(len(view), 4096 if self._reads_in_place else CHUNK_SIZE))
                n = self._read(data)
                with self._fence:
                    copy_into(view, 0, data[:n])
            view = view[n:]

    def _own(self, size: int) -> memoryview:
        if len(self._buffer) < size:
            self._buffer = scratch(size)
        return self._buffer[:size]

    def _read(self, view: memoryview) -> int:
        n: int | None = self._stream.readinto(view)
        if not n:
            if self._local:
                raise CorruptError("the data is truncated: it ends inside the message's body")
            raise ConnectionError("the stream ended early")
        if not 0 < n <= len(view):
            raise ValueError(f"readinto returned {n} for a buffer of {len(view)} bytes")
        self.active_at = time.monotonic()
        self._has_answered = True
        return n


def _runs(chunks: list[int]) -> Iterator[tuple[int, int]]:
    """Yield the first and the last of each run of consecutive numbers."""
    start = 0
    for end in range(1, len(chunks) + 1):
        if end == len(chunks) or chunks[end] != chunks[end - 1] + 1:
            yield chunks[start], chunks[end - 1]
            start = end
