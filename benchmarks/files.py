"""Checkpoints. Every save ends with an fsync, and every load with a read of every byte."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open

import tensorpost as tp
from benchmarks.harness import (
    US,
    Times,
    extra_memory,
    gpt2,
    race,
    show_time,
    size_of,
    standings,
    table,
)


def durably(save: Callable[[Any, Path], object], weights: Any, path: Path) -> None:
    save(weights, path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def touched(weights: dict[str, torch.Tensor]) -> Any:
    """A mapped tensor has not been read until its bytes are used."""
    return weights, [tensor.view(torch.int32).max() for tensor in weights.values()]


def evict(paths: Any) -> None:
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def files() -> Iterator[str]:
    weights = gpt2()
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{name}.file") for name in (US, "safetensors", "torch")}
        saves = {US: tp.save, "safetensors": safetensors.torch.save_file, "torch": torch.save}
        runners = {
            name: partial(durably, save, weights, paths[name]) for name, save in saves.items()
        }
        yield standings("save GPT-2, with fsync", race(runners, 7))
        loads = {
            f"{US}, verified": lambda: touched(tp.load(paths[US])),
            f"{US}, `mmap=True`": lambda: touched(tp.load(paths[US], mmap=True)),
            "safetensors (maps the file)": lambda: touched(
                safetensors.torch.load_file(paths["safetensors"])
            ),
            "torch": lambda: touched(torch.load(paths["torch"], weights_only=True)),
            "torch, `mmap=True`": lambda: touched(
                torch.load(paths["torch"], weights_only=True, mmap=True)
            ),
        }
        yield standings(
            "load it from the disk", race(loads, 7, between=partial(evict, paths.values()))
        )
        yield standings("load it from the page cache", race(loads, 11))
        yield costs(
            weights,
            {
                "one file": partial(tp.save, path=paths[US]),
                "shards": partial(tp.save, path=Path(folder, "shards"), max_shard_size="100MB"),
            },
        )


def costs(weights: dict[str, torch.Tensor], saves: dict[str, Callable[[Any], object]]) -> str:
    """The reads are counted by giving each tensor's bytes to the save as a `Buffer`."""
    reads: list[int] = []

    def read(data: memoryview, offset: int, n: int) -> memoryview:
        reads.append(n)
        return data[offset : offset + n]

    views = {name: tensor.numpy().data.cast("B") for name, tensor in weights.items()}
    counted = {name: tp.Buffer(len(view), partial(read, view)) for name, view in views.items()}
    rows = []
    for name, save in saves.items():
        reads.clear()
        save(counted)
        memory = extra_memory(partial(save, weights))
        rows.append((name, f"{sum(reads) / size_of(weights):.2f}", f"{memory:.0f} MB"))
    return table(["`save` to", "reads of each byte", "extra memory"], rows)


def background() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield standings("training's stall in a repeated save of GPT-2", stalls(gpt2(), folder))


def stalls(weights: dict[str, torch.Tensor], folder: str, rounds: int = 7) -> Times:
    """The time until the call returns. Each save ends before the next, and the first is untimed."""
    from torch.distributed.checkpoint import async_save

    starts = {
        US: lambda: tp.save_in_background(weights, f"{folder}/ours/"),
        "`dcp.async_save`": lambda: async_save(weights, checkpoint_id=f"{folder}/dcp"),
    }
    times: Times = {name: [] for name in starts}
    for _ in range(rounds + 1):
        for name, start in starts.items():
            began = time.perf_counter()
            future = start()
            times[name].append(time.perf_counter() - began)
            future.result()
    return {name: runs[1:] for name, runs in times.items()}


def merging(size: int = 2_000_000_000, shape: tuple[int, int] = (2048, 4096)) -> Iterator[str]:
    """Average two checkpoints of `size` bytes. Each tensor needs its two parents and its result."""
    tensor = torch.rand(shape)
    names = [f"layer.{number}.weight" for number in range(-(-size // tensor.nbytes))]
    with tempfile.TemporaryDirectory() as folder:
        first, second, merged = (Path(folder, f"{name}.safetensors") for name in "abc")
        for path in (first, second):
            model = {n: tp.Deferred(tensor.clone, shape=shape, dtype=tensor.dtype) for n in names}
            tp.save(model, path)

        def mean(x: tp.Lazy, y: tp.Lazy) -> tp.Deferred:
            return tp.Deferred(lambda: x.fetch().lerp(y.fetch(), 0.5), shape=shape, dtype=x.dtype)

        def ours() -> None:
            a, b = tp.load(first, lazy=True), tp.load(second, lazy=True)
            tp.save({name: mean(a[name], b[name]) for name in a}, merged)

        def theirs() -> None:
            with safe_open(first, "pt") as a, safe_open(second, "pt") as b:
                means = {name: a.get_tensor(name).lerp(b.get_tensor(name), 0.5) for name in names}
            durably(safetensors.torch.save_file, means, merged)

        rows = []
        for name, merge in {US: ours, "safetensors (maps its inputs)": theirs}.items():
            began = time.perf_counter()
            memory = extra_memory(merge)
            took, beyond = time.perf_counter() - began, memory - 3 * tensor.nbytes / 1e6
            rows.append((name, show_time(took), f"{memory:,.0f} MB", f"{beyond:,.0f} MB"))
    title = f"average two models of {size / 1e9:g} GB"
    yield table([title, "one run", "extra memory", "beyond three tensors"], rows)


def s3() -> Iterator[str]:
    """To a server on loopback. obstore is given the finished file, in memory."""
    if not shutil.which("weed"):
        yield "Not measured: this needs the S3 server `weed`, of conda-forge's seaweedfs."
        return
    from obstore.store import S3Store

    from tests.support.services import s3_server

    weights = gpt2()
    data = safetensors.torch.save(weights)
    with tempfile.TemporaryDirectory() as folder, s3_server(Path(folder)) as options:
        bucket = S3Store(
            "bucket",
            endpoint=options["endpoint_url"],
            access_key_id=options["key"],
            secret_access_key=options["secret"],
            region="us-east-1",
            client_options={"allow_http": True},
        )
        save = partial(tp.save, path="s3://bucket/a.safetensors", storage_options=options)
        runners = {
            US: partial(save, weights),
            "obstore": partial(bucket.put, "b.safetensors", data),
        }
        measured = costs(weights, {"S3": save})  # first, so that the server has grown its volumes
        yield standings("save GPT-2 to S3", race(runners, 5, warm=False))
        yield measured
