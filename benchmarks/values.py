"""Ordinary values, to `bytes` and back, beside pickle and the fastest other serializers."""

from __future__ import annotations

import datetime as dt
import enum
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import scipy.sparse
import torch
from PIL import Image
from sklearn.ensemble import RandomForestClassifier

import tensorpost as tp
from benchmarks.harness import US, in_turns, show_time, table
from benchmarks.peers import ROUND_TRIPS, fory, typed_msgspec

MANY = 5000
PEERS = "pickle 5", "msgspec", "Fory"


class Split(enum.Enum):
    TRAIN, TEST, HELD_OUT = range(3)


class Hit(NamedTuple):
    document: int
    score: float
    source: str


class Request(pydantic.BaseModel):
    user: int
    prompt: str
    weights: list[float]


@dataclass
class Sample:
    id: int
    name: str
    loss: float


class Reading:
    def __init__(self, number: int) -> None:
        self.number, self.labels = number, ["sensor", number]


def _frame(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    sites = [f"site {row % 700}" for row in range(rows)]
    return pd.DataFrame({"id": np.arange(rows), "loss": rng.random(rows), "site": sites})


def _records(rng: np.random.Generator) -> dict[str, tuple[Any, Any]]:
    """Each value, with the type that msgspec needs to give it back as it was."""
    rows, start = range(MANY), dt.datetime(2024, 3, 1)
    moments = [start + dt.timedelta(seconds=61 * n) for n in rows]
    zoned = [moment.replace(tzinfo=dt.timezone.utc) for moment in moments]
    return {
        "a dict of two fields": ({"op": "ping", "id": 7}, Any),
        "5,000 dicts": ([{"id": n, "name": f"row {n}", "tags": ["a", "b"]} for n in rows], Any),
        "5,000 tuples": ([(n, n / 7, "ok") for n in rows], list[tuple]),
        "5,000 small sets": ([{n, n + 1, 3 * n + 2} for n in rows], list[set]),
        "a dict with 5,000 int keys": ({n: 3 * n for n in rows}, Any),
        "5,000 dataclasses": ([Sample(n, f"row {n}", n / 7) for n in rows], list[Sample]),
        "5,000 named tuples": ([Hit(n, n / 7, "index") for n in rows], list[Hit]),
        "5,000 enum members": ([Split(n % 3) for n in rows], list[Split]),
        "5,000 datetimes": (moments, list[dt.datetime]),
        "5,000 datetimes with a zone": (zoned, list[dt.datetime]),
        "5,000 UUIDs": ([UUID(bytes=rng.bytes(16)) for _ in rows], list[UUID]),
        "5,000 decimals": ([Decimal(n) / 3 for n in rows], list[Decimal]),
        "100,000 floats": (rng.random(100_000).tolist(), Any),
        "200 lists of 512 token IDs": (rng.integers(0, 50_257, (200, 512)).tolist(), Any),
        "50,000 words": ([f"word {n}" for n in range(50_000)], Any),
        "two labels, 25,000 times each": (["entailment", "contradiction"] * 25_000, Any),
        "500 `bytes` of 8 kB": ([rng.bytes(8192) for _ in range(500)], Any),
    }


def _objects(rng: np.random.Generator) -> dict[str, Any]:
    rows, lengths = range(MANY), rng.integers(1, 2000, MANY).tolist()
    grid, features = rng.random((200, 2000), np.float32), rng.random((2000, 10))
    step = {"obs": np.ones(64, "f4"), "action": np.ones(8, "f4"), "legal": np.ones(8, bool)}
    layers = (torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU()) for _ in range(50))
    labels = features[:, 0] + rng.random(2000) > 1
    return {
        "5,000 instances of a plain class": [Reading(n) for n in rows],
        "5,000 pydantic models": [Request(user=n, prompt="hi", weights=[0.5]) for n in rows],
        "an exception": KeyError("weights"),
        "a dict with three small arrays": {"step": 7, **step},
        "5,000 arrays of ragged lengths": [np.ones(n, "f4") for n in lengths],
        "500 tensors of ragged lengths": [torch.ones(n) for n in lengths[:500]],
        "2,000 columns of a matrix": list(grid.T),
        "an array of 150 kB": np.ones((224, 224, 3), "u1"),
        "an array of 1 MB": np.ones(1 << 18, "f4"),
        "an array of 16 MB": np.ones(1 << 22, "f4"),
        "a tensor of 600 kB": torch.ones(3, 224, 224),
        "a frame of 100 rows": _frame(100, rng),
        "a frame of a million rows": _frame(10**6, rng),
        "an Arrow table of a million rows": pa.Table.from_pandas(_frame(10**6, rng)),
        "a small CSR matrix": scipy.sparse.csr_matrix(grid[:100, :100] * (grid[:100, :100] < 0.05)),
        "an image of 224 by 224": Image.new("RGB", (224, 224), "teal"),
        "a module of 100 layers": torch.nn.Sequential(*layers),
        "a forest of 100 trees": RandomForestClassifier(random_state=0).fit(features, labels),
    }


def _carries(trip: Callable[[Any], Any], value: Any) -> bool:
    try:
        tp.testing.assert_same(value, trip(value))
    except Exception:
        return False
    return True


def ratios(value: Any, schema: Any = None) -> tuple[float, dict[str, float]]:
    """Our time, and that over the time of each peer that gives the value back as it was."""
    others = {"Fory": fory(Sample, Split, Hit)}
    if schema is not None:
        others["msgspec"] = typed_msgspec(schema)
    trips = {name: ROUND_TRIPS[name] for name in (US, "pickle 5")}
    trips |= {name: trip for name, trip in others.items() if _carries(trip, value)}
    times = in_turns({name: partial(trip, value) for name, trip in trips.items()}, 9)
    return times[US], {name: times[US] / times[name] for name in PEERS if name in times}


def small() -> Iterator[str]:
    tp.register([Split, Hit, Request, Sample, Reading])
    tp.register(tp.preset("sklearn"))
    tp.register(tp.preset("torch"))
    rng = np.random.default_rng(0)
    values = _records(rng) | {name: (value, None) for name, value in _objects(rng).items()}
    found = {name: ratios(*described) for name, described in values.items()}
    lines = [
        [name, show_time(ours), *(f"{shares[p]:.2f}" if p in shares else "" for p in PEERS)]
        for name, (ours, shares) in sorted(found.items(), key=lambda row: -row[1][1]["pickle 5"])
    ]
    means = [
        statistics.geometric_mean(shares[peer] for _, shares in found.values() if peer in shares)
        for peer in PEERS
    ]
    lines.insert(0, ["geometric mean", "", *(f"{mean:.2f}" for mean in means)])
    yield table(["to `bytes` and back", "our time", *(f"÷ {name}" for name in PEERS)], lines)
