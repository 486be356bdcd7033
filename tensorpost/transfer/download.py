"""The download loop. Every way to receive is this loop with other targets.

Streams are read on lanes, which are threads. The caller's thread only watches, so progress,
cancellation and the timeout work even while a source blocks.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any, Protocol

from tensorpost.buffers.digests import digest
from tensorpost.buffers.memory import scratch
from tensorpost.buffers.threads import thread_count
from tensorpost.errors import (
    CorruptError,
    EncodeError,
    TransferCancelledError,
    TransferError,
    UsageError,
    check_seconds,
    require,
    show_error,
)
from tensorpost.transfer.chunks import Chunks, DamagedChunkError, Job, scatter, verify
from tensorpost.transfer.log import log
from tensorpost.transfer.retry import DEFAULT_TIMEOUT, Retry
from tensorpost.transfer.source import LocalSource, Source, Stream

Progress = Callable[[int, int], object] | bool | None

_TICK = 0.05
_SAME_DAMAGE = 4  # the same wrong bytes this often are what the provider really has


class Flag(Protocol):
    def is_set(self) -> bool: ...


class AnyFlag:
    def __init__(self, *flags: Flag | None) -> None:
        self._flags = [flag for flag in flags if flag is not None]

    def is_set(self) -> bool:
        return any(flag.is_set() for flag in self._flags)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Controls:
    """The caller's say in a download."""

    progress: Progress = None
    cancel: Flag | None = None
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        check_seconds("timeout", self.timeout)
        if not (self.progress in (None, True, False) or callable(self.progress)):
            raise UsageError("progress must be True, or a function of (done, total) bytes")
        if self.cancel is not None and not hasattr(self.cancel, "is_set"):
            raise UsageError("cancel must be a threading.Event")

    def check_cancel(self) -> None:
        if self.cancel is not None and self.cancel.is_set():
            raise TransferCancelledError("the transfer was cancelled")


QUIET = Controls()


@contextlib.contextmanager
def reporter(progress: Progress, total: int) -> Iterator[Callable[[int], object]]:
    """A function to call with the number of bytes done so far."""
    if progress is True:
        tqdm = require("tqdm.auto", "progress", "progress=True").tqdm
        with tqdm(total=total, unit="B", unit_scale=True) as bar:
            yield lambda done: bar.update(done - bar.n)
    elif callable(progress):
        yield lambda done: progress(done, total)
    else:
        yield lambda done: None


def shifted(report: Callable[[int], object], before: int) -> Callable[[int], object]:
    return lambda done: report(before + done)


def download(jobs: list[Job], controls: Controls) -> None:
    if not jobs and controls is QUIET:
        return
    if len(jobs) == 1 and controls is QUIET:
        job = jobs[0]
        if type(job.origin) is memoryview and job.body.size <= job.body.chunk_size:
            verify(job.body, 0, digest(job.origin, job.body.algorithm))
            scatter(job.targets, 0, job.origin)
            return
    controls.check_cancel()
    sizes = [sum(stop - start for start, stop, _ in job.targets) for job in jobs]
    with reporter(controls.progress, sum(sizes)) as report:
        report(0)
        for job, before in zip(jobs, accumulate(sizes, initial=0), strict=False):
            _Download(job, controls, report, before).run()


class _Stopped(BaseException):
    """Ends a lane whose download is over."""


class _Download:
    def __init__(
        self, job: Job, controls: Controls, report: Callable[[int], object], done: int
    ) -> None:
        self._job = job
        self._chunks = Chunks(job)
        self._controls = controls
        self._report = report
        self._done = self._reported = done
        self._lock = threading.Lock()
        self._lanes: list[threading.Thread] = []
        self._running = 0
        self._streams: set[Any] = set()
        self._over = threading.Event()
        self._failure: BaseException | None = None
        self._last_fault: Exception | None = None
        self._retries = 0
        self._active_at = time.monotonic()

    def run(self) -> None:
        began, done_before = time.monotonic(), self._done
        origin = self._job.origin
        spare = dict(tuple(self._job.spare or ()))
        wanted = []
        for chunk in self._chunks.wanted:
            if chunk in spare:
                self._done += self._chunks.place(chunk, spare[chunk])
            else:
                wanted.append(chunk)
        if isinstance(origin, (memoryview, LocalSource)) and self._lane_count(wanted) == 1:
            self._read(wanted, self._attend)
        elif wanted:
            self._supervise(wanted)
        self._attend()
        if not isinstance(origin, (memoryview, LocalSource)):
            totals = self._done - done_before, time.monotonic() - began, len(self._lanes)
            text = "received %d bytes in %.3f s on %d streams, with %d retries"
            log().info(text, *totals, self._retries)

    def _lane_count(self, wanted: list[int]) -> int:
        origin, nbytes = self._job.origin, len(wanted) * self._job.body.chunk_size
        count = getattr(origin, "stream_count", thread_count)(nbytes)
        return max(1, min(int(count), len(wanted)))

    def _attend(self) -> None:
        """What only the caller's thread does."""
        if self._done != self._reported:
            self._reported = self._done
            self._report(self._reported)
        self._controls.check_cancel()

    def _supervise(self, wanted: list[int]) -> None:
        try:
            self._start_lane(lambda: self._divide(wanted))
            while not self._over.wait(_TICK):
                self._attend()
                if time.monotonic() - self._active_at > self._controls.timeout:
                    raise self._timed_out() from self._last_fault
            if self._failure is not None:
                raise self._failure
        finally:
            self._over.set()
            for stream in tuple(self._streams):
                getattr(stream, "interrupt", lambda: None)()
            # A lane stuck in someone else's source is left behind; it holds what it writes to.
            deadline = time.monotonic() + 10 * _TICK
            for lane in tuple(self._lanes):
                lane.join(max(0, deadline - time.monotonic()))
            self._failure = self._last_fault = None  # their tracebacks lead back here

    def _timed_out(self) -> TransferError:
        fault = self._last_fault
        return TransferError(
            f"the download timed out: no data came for {self._controls.timeout:g} s"
            + (f" (last fault: {show_error(fault)})" if fault else "")
            + "; check the provider and the network, or raise timeout="
        )

    def _start_lane(self, work: Callable[[], None]) -> None:
        def lane() -> None:
            try:
                work()
            except _Stopped:
                pass
            except BaseException as error:
                with self._lock:
                    if not self._over.is_set():
                        self._failure = error
                        self._over.set()
            with self._lock:
                self._running -= 1
                if not self._running:
                    self._over.set()

        thread = threading.Thread(target=lane, name="tensorpost-download", daemon=True)
        with self._lock:
            self._running += 1
        thread.start()
        self._lanes.append(thread)

    def _divide(self, wanted: list[int]) -> None:
        """One request for each lane, all at once: no round trip is ever waited out idle."""
        count = self._lane_count(wanted)  # may connect, so it runs on a lane
        shares = [
            wanted[len(wanted) * i // count : len(wanted) * (i + 1) // count] for i in range(count)
        ]
        for share in shares[1:]:
            self._start_lane(partial(self._read, share, self._stop_if_over))
        self._read(shares[0], self._stop_if_over)

    def _stop_if_over(self) -> None:
        if self._over.is_set():
            raise _Stopped

    def _count(self, taken: int) -> None:
        with self._lock:
            self._done += taken
        self._active_at = time.monotonic()

    def _read(self, share: list[int], between: Callable[[], None]) -> None:
        origin, chunks = self._job.origin, self._chunks
        if isinstance(origin, memoryview):
            for chunk in share:
                self._count(chunks.place(chunk, origin[slice(*chunks.bounds(chunk))]))
                between()
            return
        spare_memory = cache(lambda: scratch(min(chunks.body.chunk_size, chunks.body.size)))
        retry = Retry("the download", self._controls.timeout, self._over.wait)
        damage: Counter[tuple[int, bytes]] = Counter()
        for first, last in _runs(share):
            while first <= last:
                try:
                    with self._open(
                        origin, chunks.bounds(first)[0], chunks.bounds(last)[1]
                    ) as fill:
                        while first <= last:
                            self._count(chunks.read(first, fill, spare_memory))
                            first += 1
                            retry.progressed()
                            between()
                except Exception as error:
                    if isinstance(origin, LocalSource):
                        raise
                    self._stop_if_over()
                    retry.pause(self._fault(error, damage))
                    self._stop_if_over()

    def _fault(self, error: Exception, damage: Counter[tuple[int, bytes]]) -> Exception:
        self._retries += 1
        if isinstance(error, EncodeError):  # from a provider in this process
            raise CorruptError(f"the sender can no longer read its data: {error}") from error
        if isinstance(error, DamagedChunkError):
            damage[error.start, error.found] += 1
            changing = sum(n for (start, _), n in damage.items() if start == error.start)
            if damage[error.start, error.found] < _SAME_DAMAGE and changing < 2 * _SAME_DAMAGE:
                error = ConnectionError(str(error))
        self._last_fault = error
        return error

    @contextlib.contextmanager
    def _open(
        self, source: Source, start: int, stop: int
    ) -> Iterator[Callable[[memoryview], None]]:
        stream = source.open(self._job.body.ref or "", start, stop)
        if hasattr(stream, "interrupt"):
            self._streams.add(stream)
        try:
            yield lambda view: self._fill(stream, view)
        finally:
            if hasattr(stream, "interrupt"):
                self._streams.discard(stream)
            with contextlib.suppress(
                Exception
            ):  # the data has been verified, or has failed already
                getattr(stream, "close", lambda: None)()

    def _fill(self, stream: Stream, view: memoryview) -> None:
        while len(view):
            self._stop_if_over()
            n = stream.readinto(view)
            if not n:
                if isinstance(self._job.origin, LocalSource):
                    raise CorruptError("the data is truncated: it ends inside the message's body")
                raise ConnectionError("the stream ended early")
            self._active_at = time.monotonic()
            view = view[n:]


def _runs(chunks: list[int]) -> Iterator[tuple[int, int]]:
    """The first and last of each run of consecutive numbers."""
    start = 0
    for end in range(1, len(chunks) + 1):
        if end == len(chunks) or chunks[end] != chunks[end - 1] + 1:
            yield chunks[start], chunks[end - 1]
            start = end
