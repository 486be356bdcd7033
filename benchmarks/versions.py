"""A `Publisher` and a worker that follows it, on SmolLM2-135M after real steps of AdamW."""

from __future__ import annotations

import socket
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import tensorpost as tp
from benchmarks.files import evict
from benchmarks.harness import extra_memory, other_process, race, show_time, size_of, table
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


class Engine(Worker):
    """It has its own weights, as an inference engine has, and a subscriber beside them."""

    def __init__(self, url: str, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__(url, shapes)
        self._model = {key: torch.ones(size, dtype=torch.bfloat16) for key, size in shapes.items()}
        self._subscriber = tp.Subscriber(url, "policy")

    def stage(self) -> tuple[float, int, float]:
        """The seconds, bytes and extra MB of bringing the subscriber's own value up to date."""
        self._received.clear()
        took = []
        peak = extra_memory(
            lambda: took.append(timed(lambda: self._subscriber.pull(into=self._subscriber.value)))
        )
        return took[0], sum(self._received), peak

    def _load(self, weights: dict[str, torch.Tensor], names: list[str]) -> None:
        for name in names:
            self._model[name].copy_(weights[name])

    def pauses(self, path: str) -> dict[str, tuple[float, float]]:
        """The seconds and extra MB of each way to give the engine the staged version."""
        subscriber, found = self._subscriber, {}
        plain = {name: subscriber.value[name].clone() for name in subscriber.changed}
        ways = {
            "ours": lambda: self._load(subscriber.value, subscriber.changed),
            "copy": lambda: self._load(plain, list(plain)),
            "cached": lambda: self._load(safetensors.torch.load_file(path), list(self._model)),
        }
        for way, load in {**ways, "cold": ways["cached"]}.items():
            between = (lambda: evict([path])) if way == "cold" else (lambda: None)
            found[way] = min(race({way: load}, 3, between=between)[way]), extra_memory(load)
        ways["ours"]()
        return found

    def model_digest(self) -> str:
        return tp.digest(self._model)


def _engine(steps: list[Any], order: Iterator[Any]) -> str:
    """The target: with the delta applied and checked beforehand, at most 1.1 times one copy."""
    nbytes, shapes = size_of(steps[0]), {name: tuple(w.shape) for name, w in steps[0].items()}
    stagings, pauses = [], []
    with (
        tp.serve() as server,
        other_process(Engine, server.url, shapes) as engine,
        tempfile.TemporaryDirectory(dir=".") as folder,  # /tmp may be memory, and never cold
    ):
        publisher, path = tp.Publisher(server, "policy"), str(Path(folder, "model.safetensors"))
        publisher.publish(next(order))
        _, first_moved, first_peak = engine("stage")
        for _ in range(ROUNDS):
            publisher.publish(weights := next(order))
            tp.save(weights, path)  # it returns when the file is on the disk, so it can be evicted
            stagings.append(engine("stage"))
            pauses.append(engine("pauses", path))
            assert engine("model_digest") == tp.digest(weights)
        size = Path(path).stat().st_size
    staging, moved, extra = (statistics.median(column) for column in zip(*stagings, strict=True))
    pause = {way: statistics.median(found[way][0] for found in pauses) for way in pauses[0]}
    peak = {way: statistics.median(found[way][1] for found in pauses) for way in pauses[0]}

    def row(title: str, way: str, moved: float, before: str, memory: float) -> list[str]:
        times = [before, show_time(pause[way]), f"{pause[way] / pause['copy']:.2f}"]
        return [title, f"{moved / 1e6:.1f} MB", *times, f"{memory * 1e6 / nbytes:.2f}"]

    held = nbytes / 1e6 + max(extra, peak["ours"])
    rows = [
        row("tensorpost, with `changed`", "ours", moved, show_time(staging), held),
        row("safetensors, from the page cache", "cached", size, "", peak["cached"]),
        row("safetensors, from a cold disk", "cold", size, "", peak["cold"]),
        ["tensorpost, the first pull", f"{first_moved / 1e6:.1f} MB", "", "", ""],
    ]
    rows[-1].append(f"{first_peak * 1e6 / nbytes:.2f}")
    columns = [
        "moved",
        "beforehand",
        "the pause",
        "÷ one copy",
        "peak beside the engine ÷ the model",
    ]
    return table(["an engine's worker, one step behind", *columns], rows)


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
    yield _engine(steps, order)
