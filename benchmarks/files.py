"""Checkpoints. Every save ends with an fsync, and every load with a read of every byte."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import tensorpost as tp
from benchmarks.harness import US, extra_memory, gpt2, race, standings, table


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
        yield standings("save GPT-2, with fsync", race(runners, 9))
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
        yield table(["peak memory", "extra"], [("`save`", f"{extra_memory(runners[US]):.0f} MB")])
