"""Small values, and large numbers of them: to `bytes` and back, beside the fastest serializers."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import tensorpost as tp
from benchmarks.harness import US, race, show_time, table
from benchmarks.peers import ROUND_TRIPS, as_numpy, fory

MANY = 10_000
PEERS = "pickle 5", "msgspec", "Fory", "safetensors"


@tp.register
@dataclass
class Sample:
    id: int
    name: str
    loss: float
    ok: bool


@tp.register
class Reading:
    def __init__(self, number: int) -> None:
        self.id, self.name, self.loss, self.ok = number, f"row {number}", number / 7, True


class Row(NamedTuple):
    """A value, the peers beside pickle that can carry it, and how often to time it in one go."""

    value: Any
    peers: tuple[str, ...] = ("Fory",)
    repeat: int = 1
    shared: bool = False


def rows() -> dict[str, Row]:
    numbers, plain = range(MANY), ("msgspec", "Fory")
    tensors = {"obs": torch.rand(4, 16), "action": torch.randint(9, (4,)), "reward": torch.rand(4)}
    message = {"step": 7, "agent": "worker-3", **tensors}
    dicts = [
        {"id": n, "name": f"row {n}", "loss": n / 7, "ok": True, "tags": ["a", "b"]}
        for n in numbers
    ]
    many = {f"layer.{n}": torch.rand(16, 16) for n in numbers}
    mixed = [[n, f"row {n}", (n / 7, None), {"raw": b"\0\1", "at": [n, -n]}] for n in numbers]
    return {
        '`{"op": "ping", "id": 7}`': Row({"op": "ping", "id": 7}, plain, 10_000),
        "a message with three small numpy arrays": Row(as_numpy(message), repeat=1000),
        "the same with tensors": Row(message, (), 200),
        "10,000 plain dicts": Row(dicts, plain),
        "the same with `shared=True`": Row(dicts, shared=True),
        "10,000 tuples": Row([(n, n / 7, f"row {n}") for n in numbers], plain),
        "10,000 mixed lists": Row(mixed, plain),
        "10,000 sets of three ints": Row([{n, n + 1, 3 * n} for n in numbers], plain),
        "a dict with 10,000 int keys": Row({n: n / 7 for n in numbers}, plain),
        "10,000 dataclasses": Row([Sample(n, f"row {n}", n / 7, True) for n in numbers], plain),
        "10,000 instances of a plain class": Row([Reading(n) for n in numbers], ()),
        "10,000 numpy scalars": Row([np.float32(n) for n in numbers], ()),
        "10,000 numpy arrays of 16 by 16": Row(as_numpy(many)),
        "10,000 such tensors": Row(many, ("safetensors",)),
    }


def _shared(value: Any) -> Any:
    return tp.decode(tp.encode(value, shared=True))


def runners_for(row: Row) -> dict[str, Callable[[], Any]]:
    trips = {**ROUND_TRIPS, "Fory": fory(row.shared, Sample)}
    if row.shared:
        trips[US] = _shared
    return {name: partial(trips[name], row.value) for name in (US, "pickle 5", *row.peers)}


def small() -> Iterator[str]:
    lines = []
    for title, row in rows().items():
        times = race(runners_for(row), 9, row.repeat)
        medians = {name: statistics.median(runs) for name, runs in times.items()}
        ratios = [f"{medians[US] / medians[name]:.2f}" if name in medians else "" for name in PEERS]
        lines.append([title, show_time(medians[US]), *ratios])
    yield table(["to `bytes` and back", "our time", *(f"÷ {name}" for name in PEERS)], lines)

    trips = {
        f"{count:,}": partial(ROUND_TRIPS[US], {f"w{n}": torch.rand(16, 16) for n in range(count)})
        for count in (MANY, 10 * MANY)
    }
    few, many = map(statistics.median, race(trips, 5).values())
    yield table(
        ["10,000 tensors", "100,000 tensors", "ratio"],
        [[show_time(few), show_time(many), f"{many / few:.1f}"]],
    )
