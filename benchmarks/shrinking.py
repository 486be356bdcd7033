"""Deltas, compression and quantization on SmolLM2-135M, after real steps of AdamW."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

import tensorpost as tp
from benchmarks.harness import US, hub_folder, race, size_of, table
from examples.weight_sync import MODEL, training

_WARM_STEPS = 5  # Adam's first steps are larger than those that follow


def _own(model: Any) -> dict[str, torch.Tensor]:
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def trained(lr: float, count: int = 2, frozen_backbone: bool = False) -> list[Any]:
    """The bfloat16 weights after each of `count` steps in a row."""
    steps = training(hub_folder(MODEL), lr, frozen_backbone)
    return [_own(served) for _, served in islice(steps, _WARM_STEPS, _WARM_STEPS + count)]


def changed_share(old: Any, new: Any) -> float:
    bits = torch.int16 if next(iter(new.values())).element_size() == 2 else torch.int32
    changed = sum(int((old[name].view(bits) != new[name].view(bits)).sum()) for name in new)
    return changed / sum(weight.numel() for weight in new.values())


def _federated_round() -> tuple[Any, Any]:
    """The global fp32 model, and the mean of two sites' models after three local steps each."""
    start, ends = {}, []
    for lr in (1e-5, 2e-5):
        for step, (master, _) in enumerate(islice(training(hub_folder(MODEL), lr), 4)):
            start = start or _own(master)
            ends += [_own(master)] if step == 3 else []
    return start, {name: (ends[0][name] + ends[1][name]) / 2 for name in start}


def _speed(nbytes: int, runs: list[float]) -> str:
    return f"{nbytes / statistics.median(runs) / 1e9:.1f}"


def _delta_row(title: str, old: Any, new: Any) -> list[str]:
    nbytes, message = size_of(new), tp.encode(new, base=old)
    width, changed = next(iter(new.values())).element_size(), changed_share(old, new)
    target = tp.decode(tp.encode(old))
    runners = {
        "encode": lambda: tp.encode(new, base=old),
        "patch": lambda: tp.decode(message, base=target, into=target),
    }
    times = race(runners, 7, between=lambda: [target[name].copy_(old[name]) for name in old])
    assert tp.encode(target) == tp.encode(new)
    return [
        title,
        f"{changed:.2%}",
        f"{nbytes / len(message):,.1f}",
        f"{width / (changed * (4 + width)):,.1f}",
        _speed(nbytes, times["encode"]),
        _speed(nbytes, times["patch"]),
    ]


def deltas() -> Iterator[str]:
    rows = [
        _delta_row("bfloat16, learning rate 1e-5", *trained(1e-5)),
        _delta_row("bfloat16, 1e-6", *trained(1e-6)),
        _delta_row("bfloat16, 1e-5, all but 2 layers frozen", *trained(1e-5, frozen_backbone=True)),
        _delta_row("fp32, a round of federated averaging", *_federated_round()),
    ]
    yield table(
        ["one step", "changed", "ratio", "index and value", "encode GB/s", "patch GB/s"], rows
    )


def compression() -> Iterator[str]:
    from zipnn import ZipNN

    weights = tp.load(hub_folder(MODEL))
    nbytes, zipnn = size_of(weights), ZipNN(input_format="byte", bytearray_dtype="bfloat16")
    raw = torch.cat([tensor.flatten() for tensor in weights.values()]).view(torch.uint8).numpy()
    flat = bytearray(raw)
    ours, theirs = tp.encode(weights, compress=True), bytes(zipnn.compress(flat))
    assert zipnn.decompress(theirs) == raw.data
    runners = {
        f"{US} in": lambda: tp.encode(weights, compress=True),
        f"{US} out": lambda: tp.decode(ours),
        "ZipNN in": lambda: zipnn.compress(flat),
        "ZipNN out": lambda: zipnn.decompress(theirs),
    }
    times = race(
        runners, 7, between=lambda: flat.__setitem__(slice(None), raw.data)
    )  # ZipNN changes its input
    rows = [
        (
            name,
            f"{nbytes / len(data):.3f}",
            _speed(nbytes, times[f"{name} in"]),
            _speed(nbytes, times[f"{name} out"]),
        )
        for name, data in [(US, ours), ("ZipNN", theirs)]
    ]
    yield table(["the whole model, bfloat16", "ratio", "compress GB/s", "expand GB/s"], rows)


def _quantized_row(title: str, sent: dict[str, torch.Tensor], bits: int) -> list[str]:
    nbytes, message = size_of(sent), tp.encode(sent, quantize=bits)
    got = tp.decode(message)
    lost = total = largest = 0.0
    for name, tensor in sent.items():
        groups = tensor.float().view(-1, 64)
        errors = (got[name].float().view(-1, 64) - groups).abs_()
        lost, total = lost + float(errors.square().sum()), total + float(groups.square().sum())
        largest = max(largest, float((errors.amax(1) / groups.abs().amax(1)).nan_to_num().max()))
    runners = {
        "encode": lambda: tp.encode(sent, quantize=bits),
        "decode": lambda: tp.decode(message, into=got),
    }
    times = race(runners, 3)
    return [
        f"{title}, {bits} bits",
        f"{nbytes / len(message):.2f}",
        f"{(lost / total) ** 0.5:.2%}",
        f"{largest:.2%}",
        _speed(nbytes, times["encode"]),
        _speed(nbytes, times["decode"]),
    ]


def quantization() -> Iterator[str]:
    start, update = _federated_round()
    for name in update:
        update[name] -= start.pop(name)
    values = {"bfloat16 weights": tp.load(hub_folder(MODEL)), "float32 update": update}
    rows = [_quantized_row(title, sent, bits) for title, sent in values.items() for bits in (8, 4)]
    columns = ["ratio", "relative error", "largest error", "encode GB/s", "decode GB/s, in place"]
    yield table(["the whole model", *columns], rows)
