"""Broadcasts of GPT-2, and `all_gather` and `scatter` beside torch's, over gloo on loopback."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import (
    US,
    Remote,
    extra_memory,
    gpt2,
    other_process,
    race,
    size_of,
    standings,
    table,
)
from tensorpost.integrations.distributed import all_gather, broadcast, scatter
from tensorpost.testing import assert_same

_REPEATS = {"a small dict": 200, "1,000 tensors of 1 kB": 1, "16 tensors of 4 MB": 1}


class Rank:
    def __init__(self, rank: int, size: int, store: str) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self.rank, self.weights = rank, gpt2()
        self.kept: Any = None
        self.values = {
            "a small dict": {"loss": 0.25 * rank, "step": 7, "split": "train", "tokens": [1, 2, 3]},
            "1,000 tensors of 1 kB": {f"t{n}": torch.rand(256) for n in range(1000)},
            "16 tensors of 4 MB": {f"t{n}": torch.rand(1 << 20) for n in range(16)},
        }
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)

    def drop(self) -> None:
        self.kept = None

    def ours(self, in_place: bool = False) -> None:
        self.kept = broadcast(self.weights, into=self.weights if in_place else None)

    def each_tensor(self, in_place: bool = False) -> None:
        fresh = self.rank and not in_place
        self.kept = [torch.empty_like(t) if fresh else t for t in self.weights.values()]
        for tensor in self.kept:
            dist.broadcast(tensor, 0)

    def pickled(self) -> None:
        self.kept = [None if self.rank else self.weights]
        dist.broadcast_object_list(self.kept)

    def repeat(self, call: str, name: str, count: int) -> None:
        """The loop is here, so that the pipe to this process does not count for a small value."""
        value, size = self.values[name], dist.get_world_size()
        calls = {
            "all_gather": lambda: all_gather(value),
            "all_gather_object": lambda: dist.all_gather_object([None] * size, value),
            "scatter": lambda: scatter([value] * size),
            "scatter_object_list": lambda: dist.scatter_object_list([None], [value] * size, src=0),
        }
        for _ in range(count):
            calls[call]()

    def check(self) -> float:
        extra = extra_memory(self.ours) - (size_of(self.weights) / 1e6 if self.rank else 0)
        assert_same(self.weights, self.kept)
        return extra


def _everywhere(ranks: list[Remote], *order: Any) -> list[Any]:
    for rank in ranks:
        rank.start(*order)
    return [rank.result() for rank in ranks]


@contextlib.contextmanager
def world(size: int, cls: Any = Rank) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        starts = (other_process(cls, r, size, f"{folder}/store", wait=False) for r in range(size))
        ranks = [stack.enter_context(start) for start in starts]
        for rank in ranks:
            rank.result()
        yield partial(_everywhere, ranks)


def collective() -> Iterator[str]:
    with world(2) as everywhere:
        ways = {US: "ours", "bare `broadcast` of each tensor": "each_tensor"}
        for title, more, arguments in [
            ("GPT-2 to one other rank", {"`broadcast_object_list`": "pickled"}, ()),
            ("the same, in place", {}, (True,)),
        ]:
            runners = {
                name: partial(everywhere, way, *arguments) for name, way in (ways | more).items()
            }
            yield standings(title, race(runners, 9, between=partial(everywhere, "drop")))
        for ours, theirs in ("all_gather", "all_gather_object"), ("scatter", "scatter_object_list"):
            for name, count in _REPEATS.items():
                runners = {
                    label: partial(everywhere, "repeat", call, name, count)
                    for label, call in {US: ours, f"`{theirs}`": theirs}.items()
                }
                times = {who: [t / count for t in runs] for who, runs in race(runners, 7).items()}
                yield standings(f"`{ours}` of {name}, on two ranks", times)
    with world(4) as everywhere:
        sender, *receivers = everywhere("check")
        row = "identical", f"{sender:.0f} MB", f"{max(receivers):.0f} MB"
        yield table(["four ranks", "sender's extra", "a receiver's, beyond the model"], [row])
