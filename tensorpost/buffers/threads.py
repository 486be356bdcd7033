"""Work that releases the GIL, spread over short-lived threads, so that a fork finds no pool."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_BYTES_PER_THREAD = 8 << 20
_MAX_THREADS = 8  # memory bandwidth runs out before cores do


def thread_count(nbytes: int) -> int:
    """How many threads pay for themselves on this much data."""
    if nbytes < 2 * _BYTES_PER_THREAD:
        return 1
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min(cores, _MAX_THREADS, nbytes // _BYTES_PER_THREAD)


def map_threads(work: Callable[[T], R], items: Sequence[T], nbytes: int) -> list[R]:
    """`[work(item) for item in items]`, on as many threads as `nbytes` calls for."""
    count = min(thread_count(nbytes), len(items))
    if count < 2:
        return [work(item) for item in items]
    results: list[Any] = [None] * len(items)
    failures: list[BaseException] = []
    # Neighbours stay on one thread: two that fault on one huge page would both clear it.
    stride = max(1, len(items) // (count * 8))
    starts = iter(range(0, len(items), stride))
    taking = threading.Lock()

    def drain() -> None:
        try:
            while True:
                with taking:
                    start = next(starts, len(items))
                for index in range(start, min(start + stride, len(items))):
                    if failures:
                        return
                    results[index] = work(items[index])
                if start == len(items):
                    return
        except BaseException as error:
            failures.append(error)

    helpers = [threading.Thread(target=drain, name="tensorpost-work") for _ in range(count - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    return results
