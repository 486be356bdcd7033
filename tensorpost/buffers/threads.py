"""Short-lived threads, so that a fork finds no pool, and the fence that ends their work.

When a call has returned or raised, no thread of ours may touch the caller's memory. Ctrl-C can
strike the calling thread between any two of its steps, so that thread takes no lock that a worker
needs, and does not rely on `Thread.join`: it closes a `Fence`.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_BYTES_PER_THREAD = 8 << 20
_MAX_THREADS = 8  # memory bandwidth runs out before cores do
_POLL = 0.002


class FencedOff(BaseException):
    """Ends a worker whose call is over."""


class Fence:
    """Workers touch the caller's memory only inside `with fence:`, which is not reentrant.

    Once it is closed, entering raises `FencedOff`. A worker outside it may be left behind.
    """

    def __init__(self) -> None:
        self.closed = False
        self._inside: set[int] = set()

    def __enter__(self) -> None:
        # In this order, either the worker sees `closed` or the caller sees the worker.
        self._inside.add(threading.get_ident())
        if self.closed:
            self.leave()
            raise FencedOff

    def __exit__(self, *_: object) -> None:
        self.leave()

    def leave(self) -> None:
        """A failing worker calls this once more: `__exit__` itself may have run out of memory."""
        self._inside.discard(threading.get_ident())

    def check(self) -> None:
        if self.closed:
            raise FencedOff

    def sleep(self, seconds: float) -> None:
        """Pause a worker. The pause ends when the fence closes."""
        deadline = time.monotonic() + seconds
        while not self.closed and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 10 * _POLL))
        self.check()

    def close_after(self, work: Callable[[], R], hurry: Callable[[], None] = lambda: None) -> R:
        """Run `work`. However it ends, close, and call `hurry` until no worker is inside."""
        try:
            try:
                return work()
            finally:
                self._close(hurry)
        except BaseException:
            self._close(hurry)  # Ctrl-C may have struck just as the first attempt began
            raise

    def _close(self, hurry: Callable[[], None]) -> None:
        interruptions: list[BaseException] = []
        while not self.closed or self._inside:
            try:
                self.closed = True
                hurry()
                while self._inside:
                    time.sleep(_POLL)
                    hurry()
            except BaseException as error:
                interruptions.append(error)
        if interruptions:
            raise interruptions.pop()


def thread_count(nbytes: int) -> int:
    """Return how many threads pay for themselves on this much data."""
    if nbytes < 2 * _BYTES_PER_THREAD:
        return 1
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min(cores, _MAX_THREADS, nbytes // _BYTES_PER_THREAD)


def map_threads(work: Callable[[T], R], items: Sequence[T], nbytes: int) -> list[R]:
    """Return `[work(item) for item in items]`, on as many threads as `nbytes` calls for.

    When it has returned or raised, no call of `work` is running, and none will start.
    """
    count = min(thread_count(nbytes), len(items))
    if count < 2:
        return [work(item) for item in items]
    results: list[Any] = [None] * len(items)
    failures: list[BaseException] = []
    fence = Fence()
    # Neighbours stay on one thread: two that fault on one huge page would both clear it.
    stride = max(1, len(items) // (count * 8))
    starts = deque([*range(0, len(items), stride), *[None] * count])  # an end for each thread

    def drain() -> None:
        while (start := starts.popleft()) is not None:
            for index in range(start, min(start + stride, len(items))):
                if failures or fence.closed:
                    return
                results[index] = work(items[index])

    def assist() -> None:
        try:
            with fence:
                drain()
        except BaseException as error:
            failures.append(error)
            fence.leave()

    def lead() -> None:
        workers = [
            threading.Thread(target=assist, name="tensorpost-work", daemon=True)
            for _ in range(count - 1)
        ]
        for worker in workers:
            worker.start()
        drain()
        for worker in workers:
            worker.join()

    fence.close_after(lead)
    if failures:
        del failures[1:]
        raise failures.pop()  # left in the list, it would form a cycle with its traceback
    return results
