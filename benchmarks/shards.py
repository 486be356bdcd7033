"""Shards: what a worker downloads, and torch.distributed.checkpoint on two ranks."""

from __future__ import annotations

import itertools
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorpost as tp
from benchmarks.collective import world
from benchmarks.files import evict
from benchmarks.harness import US, Times, extra_memory, gpt2, hub_folder, race, standings, table
from tensorpost.integrations.dcp import LoadPlanner, Reader, SavePlanner, Writer

TRAINERS, WORKERS = 3, 4
AXES = {
    "by rows": lambda name: 0,
    "by columns": lambda name: 1,
    "tensor-parallel, a mix of both": lambda name: int("o_proj" in name or "down_proj" in name),
}


class Counting(tp.Source):
    """Counts the bytes that are asked of a provider."""

    def __init__(self, provider: Any) -> None:
        self._provider, self.sizes = provider, []

    def open(self, ref: str, start: int, stop: int) -> Any:
        self.sizes.append(stop - start)
        return self._provider.open(ref, start, stop)


def part(whole: torch.Tensor, axis: int, rank: int, count: int) -> tp.Shard:
    parts, offset = whole.chunk(count, axis), [0] * whole.ndim
    offset[axis] = rank * parts[0].shape[axis]
    return tp.Shard(parts[rank], whole.shape, offset)


def shares(weights: dict[str, torch.Tensor]) -> str:
    """The worst of four workers. Each has all of the vectors."""
    provider, moved = tp.MemoryProvider(), {}
    ranks = [{n: part(w, 0, r, TRAINERS) for n, w in weights.items()} for r in range(TRAINERS)]
    for split in (WORKERS, None):
        messages = [tp.encode(r, provider=provider, split=split) for r in ranks]
        blank = {name: torch.empty_like(w) for name, w in weights.items()}
        for layout, axis_of in AXES.items():
            for rank in range(WORKERS):
                cuts = {n: (axis_of(n), rank, WORKERS) for n, w in weights.items() if w.ndim > 1}
                own = {n: part(w, *cuts.get(n, (0, 0, 1))) for n, w in blank.items()}
                source = Counting(provider)
                tp.decode_shards(messages, source=source, into=own)
                for name, cut in cuts.items():
                    assert torch.equal(own[name].local, part(weights[name], *cut).local)
                size = sum(source.sizes) + sum(map(len, messages))
                ratio = size / sum(shard.local.nbytes for shard in own.values())
                moved[layout, split] = max(ratio, moved.get((layout, split), 0))
    size = sum(w.nbytes for w in blank.values()) / 1e6
    title = f"bytes moved ÷ a worker's quarter of {size:.0f} MB"
    rows = [(name, *(f"{moved[name, split]:.2f}" for split in (WORKERS, None))) for name in AXES]
    return table([title, f"`split={WORKERS}`", "no `split`"], rows)


def casts(weights: dict[str, torch.Tensor]) -> str:
    """Both ends are in this process, and the target exists already."""
    target = {name: weight.bfloat16() for name, weight in weights.items()}
    with tp.serve() as server:

        def send(split: int | None) -> None:
            message = tp.encode(weights, provider=server, dtype=torch.bfloat16, split=split)
            tp.decode(message, source=server.url, into=target)

        rows = [
            (name, f"{extra_memory(partial(send, split)):.0f} MB")
            for name, split in (("no `split`", None), (f"`split={WORKERS}`", WORKERS))
        ]
    return table(["GPT-2 by reference, with `dtype=bfloat16`", "extra memory of both ends"], rows)


class Rank:
    def __init__(self, rank: int, size: int, store: str) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)  # as under torchrun
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
        mesh = init_device_mesh("cpu", (size,))
        self.state = {
            name: distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None)
            for name, weight in gpt2().items()
            if not name.endswith(".attn.bias")  # masks, not weights
        }

    def save(self, folder: str, ours: bool) -> None:
        options = {"storage_writer": Writer(), "planner": SavePlanner()} if ours else {}
        dcp.save(self.state, checkpoint_id=folder, **options)

    def load(self, folder: str, ours: bool) -> None:
        options = {"storage_reader": Reader(), "planner": LoadPlanner()} if ours else {}
        dcp.load(self.state, checkpoint_id=folder, **options)


def pauses(weights: dict[str, torch.Tensor], folder: str, rounds: int = 7) -> Times:
    """The time until a save returns. Each save ends before the next, and the first is untimed."""
    run, steps = tp.Checkpoints(f"{folder}/run", keep=1), itertools.count()
    spare = {name: weight.clone() for name, weight in weights.items()}

    def copy() -> None:
        for name, weight in weights.items():
            spare[name].copy_(weight)

    starts = {
        f"{US}, `Checkpoints.save`": lambda: run.save(weights, next(steps)),
        "`dcp.async_save`": lambda: dcp.async_save(weights, checkpoint_id=f"{folder}/dcp"),
        "one bare copy, into memory that is already in use": copy,
    }
    times: Times = {name: [] for name in starts}
    for _ in range(rounds + 1):
        for name, start in starts.items():
            began = time.perf_counter()
            future = start()
            times[name].append(time.perf_counter() - began)
            if future is not None:
                future.result()
    return {name: runs[1:] for name, runs in times.items()}


def runs() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield standings("a training loop's pause for a checkpoint of GPT-2", pauses(gpt2(), folder))


def shards() -> Iterator[str]:
    yield shares(tp.load(hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")))
    yield casts(gpt2())
    with tempfile.TemporaryDirectory() as folder, world(2, Rank) as everywhere:

        def runners(method: str) -> dict[str, Any]:
            return {
                US: partial(everywhere, method, f"{folder}/ours", True),
                "torch's storage and planners": partial(
                    everywhere, method, f"{folder}/torch", False
                ),
            }

        yield standings("`dcp.save` of GPT-2 on two ranks", race(runners("save"), 5))
        yield standings("`dcp.load` from the page cache", race(runners("load"), 7))
        from_disk = race(runners("load"), 5, between=lambda: evict(Path(folder).glob("*/*")))
        yield standings("`dcp.load` from the disk", from_disk)
