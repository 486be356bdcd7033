"""The download loop. Every way to receive is this loop with other targets.

Streams are read by workers, each on a thread. The caller's thread only watches, so progress,
cancellation and the timeout work even while a source blocks. Two promises hold:

- If `download` returns, every byte of every target was verified and placed.
- Once it has returned or raised, no worker touches a target again. Those that are writing are
  waited for, and the others are fenced off.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from tensorpost.buffers.digests import digest
from tensorpost.buffers.threads import Fence, thread_count
from tensorpost.errors import (
    TensorpostError,
    TransferCancelledError,
    TransferError,
    TransferTimeoutError,
    UsageError,
    check_seconds,
    require,
    show_error,
)
from tensorpost.options import DEFAULT_TIMEOUT
from tensorpost.options import Flag as Flag
from tensorpost.options import Progress as Progress
from tensorpost.transfer.chunks import Chunks, Job, scatter, verify
from tensorpost.transfer.log import log
from tensorpost.transfer.worker import Worker, is_local

_TICK = 0.05
_CLOSING = 0.5  # how long workers that were fenced off get to close their streams


class AnyFlag:
    """Is set when any of its flags is."""

    def __init__(self, *flags: Flag | None) -> None:
        self._flags = [flag for flag in flags if flag is not None]

    def is_set(self) -> bool:
        return any(flag.is_set() for flag in self._flags)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Controls:
    """Progress, cancellation and timeout for one download."""

    progress: Progress = None
    cancel: Flag | None = None
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        check_seconds("timeout", self.timeout)
        if not (self.progress is None or type(self.progress) is bool or callable(self.progress)):
            raise UsageError("progress must be True, or a function of (done, total) bytes")
        if self.cancel is not None and not hasattr(self.cancel, "is_set"):
            raise UsageError("cancel must be a threading.Event")

    def check_cancel(self) -> None:
        if self.cancel is not None and self.cancel.is_set():
            raise TransferCancelledError("the transfer was cancelled")


QUIET = Controls()


@contextlib.contextmanager
def reporter(progress: Progress, total: int) -> Iterator[Callable[[int], object]]:
    """Yield a function that takes the number of bytes done so far, and reports it."""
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
    """Fill the targets of each job, or raise."""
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
        for job, size, before in zip(jobs, sizes, accumulate(sizes, initial=0), strict=False):
            placed = _Download(job, controls, shifted(report, before)).run()
            if placed != size:
                raise TransferError(
                    f"the download placed {placed:,} of the {size:,} bytes that were wanted; "
                    "try again"
                )


class _Download:
    """One job, as the caller's thread sees it."""

    def __init__(self, job: Job, controls: Controls, report: Callable[[int], object]) -> None:
        self._job, self._controls, self._report = job, controls, report
        self._chunks = Chunks(job)
        self._fence = Fence()
        self._from_spares = self._reported = 0
        self._workers: list[Worker] = []
        self._threads: list[threading.Thread] = []
        self._outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run(self) -> int:
        """Return how many bytes the targets took."""
        began, local = time.monotonic(), is_local(self._job.origin)
        spares = dict(tuple(self._job.spare or ()))
        wanted = []
        for chunk in self._chunks.wanted:
            if chunk in spares:
                self._from_spares += self._chunks.place(chunk, spares[chunk])
            else:
                wanted.append(chunk)
        if local and self._worker_count(wanted) == 1:
            self._new_worker().run(wanted, self._attend)
        elif wanted:
            try:
                self._fence.close_after(partial(self._watch, wanted), self._interrupt)
            finally:
                self._tidy()
        self._attend()
        if not local:
            text = "received %d bytes in %.3f s on %d streams, with %d retries"
            retries = sum(worker.retries for worker in self._workers)
            log().info(text, self._placed(), time.monotonic() - began, len(self._workers), retries)
        return self._placed()

    def _placed(self) -> int:
        return self._from_spares + sum([worker.placed for worker in self._workers])

    def _worker_count(self, wanted: list[int]) -> int:
        origin, nbytes = self._job.origin, len(wanted) * self._job.body.chunk_size
        count = getattr(origin, "stream_count", thread_count)(nbytes)
        return max(1, min(int(count), len(wanted)))

    def _new_worker(self) -> Worker:
        worker = Worker(self._job.origin, self._chunks, self._fence, self._controls.timeout)
        self._workers.append(worker)
        return worker

    def _attend(self) -> None:
        """Report progress, and notice `cancel=`. Only the caller's thread does this."""
        if (placed := self._placed()) != self._reported:
            self._reported = placed
            self._report(placed)
        self._controls.check_cancel()

    def _watch(self, wanted: list[int]) -> None:
        self._start(partial(self._divide, self._new_worker(), wanted))
        finished = 0
        while finished < len(self._workers):  # the first adds the others before it can finish
            try:
                failure = self._outcomes.get(timeout=_TICK)
            except queue.Empty:
                failure = None
            else:
                finished += 1
            try:
                if failure is not None:
                    raise failure
            finally:
                del failure  # its traceback leads back here
            self._attend()
            active_at = max(worker.active_at for worker in self._workers)
            # A slow progress callback is no timeout if the workers have ended meanwhile.
            is_waiting = finished < len(self._workers) and self._outcomes.empty()
            if is_waiting and time.monotonic() - active_at > self._controls.timeout:
                self._time_out()

    def _time_out(self) -> None:
        fault = next((worker.last_fault for worker in self._workers if worker.last_fault), None)
        raise TransferTimeoutError(
            f"the download timed out: no data came for {self._controls.timeout:g} s"
            + (f" (last fault: {show_error(fault)})" if fault else "")
            + "; check the provider and the network, or raise timeout="
        ) from fault

    def _interrupt(self) -> None:
        for worker in tuple(self._workers):
            worker.interrupt()

    def _tidy(self) -> None:
        """Wait briefly for the workers. One that is stuck stays behind, outside the fence."""
        deadline = time.monotonic() + _CLOSING
        for thread in tuple(self._threads):
            thread.join(max(0, deadline - time.monotonic()))
        # Tracebacks lead back here, and would keep the targets alive until the next collection.
        for worker in tuple(self._workers):
            worker.last_fault = None
        while not self._outcomes.empty():
            self._outcomes.get()

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                self._run_worker(work)
            except BaseException as error:
                self._fence.leave()
                self._outcomes.put(error)
            else:
                self._outcomes.put(None)

        thread = threading.Thread(target=run, name="tensorpost-download", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise TransferError(
                f"the download cannot start a thread ({show_error(error)}); "
                "free some memory, or raise the limit on threads"
            ) from error
        self._threads.append(thread)

    def _run_worker(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if isinstance(error, (TensorpostError, MemoryError)) or is_local(self._job.origin):
                raise
            raise TransferError(f"the download failed: {show_error(error)}; try again") from error

    def _divide(self, first: Worker, wanted: list[int]) -> None:
        """Give each worker one contiguous share, so that it needs a single request."""
        count = self._worker_count(wanted)  # it may connect, so the caller's thread must not ask
        shares = [
            wanted[len(wanted) * i // count : len(wanted) * (i + 1) // count] for i in range(count)
        ]
        for share in shares[1:]:
            self._start(partial(self._new_worker().run, share, self._fence.check))
        first.run(shares[0], self._fence.check)
