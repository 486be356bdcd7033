"""Loading float32 weights into a bfloat16 model, with `cast=True`."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.torch
import torch

import tensorpost as tp
from benchmarks.harness import US, extra_memory, gpt2, race, standings, table


def casting() -> Iterator[str]:
    weights = gpt2()
    target = {key: tensor.bfloat16() for key, tensor in weights.items()}

    def copy_from(loaded: dict[str, torch.Tensor]) -> None:
        for key, tensor in loaded.items():
            target[key].copy_(tensor)

    with tempfile.TemporaryDirectory() as folder, tp.serve() as server:
        ours, theirs = Path(folder, "model.safetensors"), Path(folder, "model.pt")
        tp.save(weights, ours)
        torch.save(weights, theirs)
        message = tp.encode(weights, provider=server)
        runners: dict[str, Callable[[], object]] = {
            f"{US} `load`, verified": lambda: tp.load(ours, into=target, cast=True),
            "safetensors, then `copy_`": lambda: copy_from(safetensors.torch.load_file(ours)),
            "`torch.load`, then `copy_`": lambda: copy_from(torch.load(theirs, weights_only=True)),
        }
        yield standings("GPT-2 from float32 into bfloat16", race(runners, 5))
        runners[f"{US} `decode` from a server"] = lambda: tp.decode(
            message, source=server.url, into=target, cast=True
        )
        rows = [(name, f"{extra_memory(run):.0f} MB") for name, run in runners.items()]
        yield table(["peak memory of that cast", "extra"], rows)
