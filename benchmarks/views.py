"""`copy=False`: verified views, beside the hash alone and pickle's out-of-band buffers."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import xxhash

import tensorpost as tp
from benchmarks.harness import (
    US,
    extra_memory,
    gpt2,
    other_process,
    race,
    size_of,
    standings,
    table,
)
from benchmarks.peers import as_numpy, runners

READERS = 8


def views() -> Iterator[str]:
    weights = gpt2()
    arrays = as_numpy(weights)
    with tempfile.TemporaryDirectory() as folder:
        message, path = tp.encode(arrays), Path(folder, "model.safetensors")
        tp.save(weights, path)
        calls = {
            f"{US}, `decode`": partial(tp.decode, message, copy=False),
            f"{US}, `load` from the page cache": partial(tp.load, path, copy=False),
        }
        floor = {"one thread's hash of it": partial(xxhash.xxh3_128_digest, message)}
        yield standings("GPT-2 with `copy=False`", race(calls | floor, 15))
        # A mapped file's pages belong to the page cache, so only anonymous memory counts.
        rows = [
            (name, f"{extra_memory(call, mapped=False):.0f} MB") for name, call in calls.items()
        ]
        yield table(["memory", "extra"], rows)
    trips = {US: lambda: tp.decode(tp.encode(arrays), copy=False)}
    yield standings(
        "GPT-2 to `bytes` and back, as views",
        race(trips | runners(arrays, "pickle 5, out of band")),
    )
    yield shared_memory(arrays)


class Reader:
    def read(self, message: bytes, folder: str) -> int:
        self.before = psutil.Process().memory_full_info().pss
        self.arrays = tp.decode(message, source=folder, copy=False)
        return len(self.arrays)

    def growth(self) -> int:
        """A page that n processes share counts as an n-th in each."""
        return psutil.Process().memory_full_info().pss - self.before


def shared_memory(arrays: dict[str, Any]) -> str:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, contextlib.ExitStack() as stack:
        message = tp.encode(arrays, provider=tp.Store(folder))
        readers = [stack.enter_context(other_process(Reader)) for _ in range(READERS)]
        assert all(reader("read", message, folder) == len(arrays) for reader in readers)
        total = sum(reader("growth") for reader in readers)
    header = [f"{READERS} readers of a `Store` on `/dev/shm`", "copies of the model"]
    return table(header, [[f"{total / 1e6:.0f} MB in all", f"{total / size_of(arrays):.2f}"]])
