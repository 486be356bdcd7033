"""A `Publisher` and a worker that follows it, on SmolLM2-135M after real steps of AdamW."""

from __future__ import annotations

import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import cycle, pairwise
from typing import Any

import torch

import tensorpost as tp
from benchmarks.harness import other_process, show_time, size_of, table
from benchmarks.shrinking import changed_share, trained

ROUNDS = 5


def timed(call: Callable[..., object], *arguments: Any) -> float:
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


class Worker:
    """Several models, each with a subscriber of its own."""

    def __init__(self, url: str, shapes: dict[str, tuple[int, ...]]) -> None:
        self._url, self._shapes, self._received = url, shapes, []
        self._subscribers: dict[str, Any] = {}
        recv_into = socket.socket.recv_into

        def counted(*arguments: Any) -> int:
            self._received.append(size := recv_into(*arguments))
            return size

        socket.socket.recv_into = counted

    def join(self, name: str) -> None:
        model = {key: torch.ones(size, dtype=torch.bfloat16) for key, size in self._shapes.items()}
        self._subscribers[name] = tp.Subscriber(self._url, "policy", into=model)

    def call(self, name: str, method: str) -> tuple[float, int]:
        self._received.clear()
        return timed(getattr(self._subscribers[name], method)), sum(self._received)

    def digest(self, name: str) -> str:
        return tp.digest(self._subscribers[name].value)


def versions() -> Iterator[str]:
    steps = trained(1e-5, 4)
    nbytes, shapes = size_of(steps[0]), {name: tuple(w.shape) for name, w in steps[0].items()}
    changed = statistics.mean(changed_share(old, new) for old, new in pairwise(steps))
    order = cycle([*steps[1:], *steps[-2::-1]])  # there and back, so each is one step from the last
    runs: dict[tuple[str, str], list[tuple[float, int]]] = defaultdict(list)
    publishes = []
    with tp.serve() as server, other_process(Worker, server.url, shapes) as worker:

        def update(row: str, weights: Any, *methods: str) -> None:
            for method in methods:
                runs[row, method].append(worker("call", f"{row} {methods}", method))
            assert worker("digest", f"{row} {methods}") == tp.digest(weights)

        rows, ways = ("one step behind", "three steps behind"), [("pull",), ("prefetch", "apply")]
        publisher = tp.Publisher(server, "policy")
        publisher.publish(weights := steps[0])
        for name in (f"{row} {way}" for row in rows for way in ways):
            worker("join", name)
            worker("call", name, "pull")
        for step in range(1, 3 * ROUNDS + 1):
            publishes.append(timed(publisher.publish, weights := next(order)))
            for way in ways:
                update(rows[0], weights, *way)
                if step % 3 == 0:
                    update(rows[1], weights, *way)
                    worker("join", f"new {way}")
                    update("new", weights, *way)
        stored = server.stats()["bytes"]

    def row(name: str) -> list[str]:
        moved = statistics.median(size for _, size in runs[name, "pull"])
        assert not any(size for _, size in runs[name, "apply"])
        methods = ("pull", "prefetch", "apply")
        times = [statistics.median(took for took, _ in runs[name, method]) for method in methods]
        return [name, f"{moved / 1e6:.1f} MB", f"{moved / nbytes:.3f}", *map(show_time, times)]

    title = f"a worker of {nbytes / 1e6:.0f} MB, {changed:.1%} changed a step"
    columns = ["moved", "÷ the model", "`pull`", "`prefetch`", "`apply`: the pause"]
    yield table([title, *columns], [row(name) for name in (*rows, "new")])
    costs = [show_time(statistics.median(publishes)), show_time(max(publishes))]
    columns = ["`publish`, median", "the slowest", "stored ÷ the model"]
    yield table(columns, [[*costs, f"{stored / nbytes:.2f}"]])
