"""From a GPU to bytes and back, beside `.cpu()` plus safetensors and a bare pinned copy.

The weights are random, in the shapes of GPT-2's layers, so that nothing is downloaded.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator

import safetensors.torch
import torch

import tensorpost as tp
from benchmarks.harness import US, race, size_of, standings

Weights = dict[str, torch.Tensor]


def model(device: str, layers: int = 18, width: int = 768) -> Weights:
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width), (width,)]
    return {
        f"{layer}.{index}": torch.randn(shape, device=device)
        for layer in range(layers)
        for index, shape in enumerate(shapes)
    }


def tables(weights: Weights, rounds: int = 7) -> Iterator[str]:
    is_cuda = next(iter(weights.values())).is_cuda
    target = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    pinned = {name: torch.empty(t.shape, pin_memory=is_cuda) for name, t in weights.items()}

    def copy(source: Weights, into: Weights) -> None:
        for name, tensor in source.items():
            into[name].copy_(tensor, non_blocking=True)

    def saved() -> bytes:
        return safetensors.torch.save({name: tensor.cpu() for name, tensor in weights.items()})

    def timed(title: str, runners: dict[str, Callable[[], object]]) -> str:
        wait = torch.cuda.synchronize if is_cuda else lambda: None
        finished = {name: lambda run=run: (run(), wait()) for name, run in runners.items()}
        return standings(f"{size_of(weights) / 1e6:,.0f} MB {title}", race(finished, rounds))

    yield timed(
        "from the device to bytes",
        {
            US: lambda: tp.encode(weights),
            ".cpu() and safetensors": saved,
            "a bare copy to pinned memory": lambda: copy(weights, pinned),
        },
    )
    ours, theirs = tp.encode(weights), saved()
    tp.decode(ours, into=target)
    assert all(torch.equal(target[name], weights[name]) for name in weights)
    yield timed(
        "from bytes into the device",
        {
            US: lambda: tp.decode(ours, into=target),
            "safetensors and .copy_()": lambda: copy(safetensors.torch.load(theirs), target),
            "a bare copy from pinned memory": lambda: copy(pinned, target),
        },
    )


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("no GPU, so nothing was measured")
    for text in tables(model("cuda")):
        print("", text, sep="\n", flush=True)
