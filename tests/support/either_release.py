"""A program that any release can run. It reads one folder and writes another, in every way."""

import io
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support import samples
from tests.test_golden import KEY, REGISTRY, model


def value(step):
    # A large array after one of an odd size is moved or padded, so that it is aligned.
    large = [np.ones(3, "u1"), torch.arange(100_000.0) * step, np.arange(40_000)]
    return {"kinds": samples.all_values(), "model": model(step), "large": large}


def ways(folder):
    """By file name, the options for writing and those for reading."""
    store, base, signed = tp.Store(folder / "store"), {"base": value(1)}, {"key": KEY}
    return {
        "attached.tp": ({}, {}),
        "chunks.tp": ({"chunk_size": 1001}, {"lazy": True}),
        "signed.tp": (signed, signed),
        "compressed.tp": ({"compress": True}, {}),
        "delta.tp": (base, base),
        "referenced.tp": ({"provider": store}, {"source": store}),
        "single.safetensors": ({}, {}),
        "signed.safetensors": (signed, signed),
        "shards": ({"max_shard_size": 200_000}, {"lazy": True}),
    }


def pickled():
    layer = torch.nn.Linear(2, 2)
    torch.nn.init.eye_(layer.weight)
    return [layer, layer.weight, KeyError("w"), io.BytesIO(b"ab"), len]


def write(folder):
    sent = value(2)
    for name, (options, _) in ways(folder).items():
        if name.endswith(".tp"):
            (folder / name).write_bytes(tp.encode(sent, registry=REGISTRY, **options))
        else:
            tp.save(sent, folder / name, registry=REGISTRY, **options)
    with open(folder / "stream", "wb") as stream:
        tp.write(sent, stream, registry=REGISTRY)
        tp.write(samples.generators(), stream)
        tp.write(pickled(), stream, allow_pickle=True)


def read(folder):
    sent = value(2)
    for name, (_, options) in ways(folder).items():
        if name.endswith(".tp"):
            got = tp.decode((folder / name).read_bytes(), registry=REGISTRY, **options)
        else:
            got = tp.load(folder / name, registry=REGISTRY, **options)
        got = tp.fetch(got)
        assert_same(sent, got)
        assert got["model"][0].weights["tied"] is got["model"][0].weights["changed"]
        print(name)
    with open(folder / "stream", "rb") as stream:
        assert_same(sent, tp.read(stream, registry=REGISTRY))
        assert tp.encode(tp.read(stream)) == tp.encode(samples.generators())
        layer, weight, error, file, function = tp.read(stream, allow_pickle=True)
    assert layer.weight is weight and weight.equal(torch.eye(2))
    assert (error.args, file.read(), function) == (("w",), b"ab", len)
    print("stream")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(Path(tp.__file__).parents[1])
    read(Path(sys.argv[1]))
    write(Path(sys.argv[2]))
