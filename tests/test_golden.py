"""What format version 1 wrote opens in every release. The files in golden/ are never rewritten."""

import enum
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support import samples

GOLDEN = Path(__file__).parent / "golden" / "1"
KEY = b"a key for the golden files only"


@dataclass
class Update:
    weights: dict
    examples: int


Point, Phase = namedtuple("Point", "x y"), enum.Enum("Phase", "TRAIN TEST")
REGISTRY = tp.Registry()
for cls in (Update, Point, Phase):
    REGISTRY.register(cls, name=f"golden.{cls.__name__}")


def model(step):
    ramp = torch.arange(3000) % 251 / 256
    changed = ramp.bfloat16()
    changed[5::700] -= step
    turned = np.arange(600, dtype=np.int32).reshape(20, 30).T * step
    weights = {"changed": changed, "tied": changed, "frozen": ramp, "turned": turned}
    return [Update(weights, step), Point(1, 2), Phase.TEST]


def file_for(kind):
    return GOLDEN / "kinds" / (kind.replace(" ", "-") + ".tp")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", samples.portable_values())
def test_each_kind_is_read(kind):
    value, stored = samples.portable_values()[kind], file_for(kind).read_bytes()
    assert_same(value, tp.decode(stored))


def test_generators():
    assert tp.encode(tp.load(GOLDEN / "generators.tp")) == tp.encode(samples.generators())


@pytest.mark.parametrize(
    ("name", "options", "encodings"),
    [
        ("chunks.tp", {}, {None}),
        ("signed.tp", {"key": KEY}, {None}),
        ("compressed.tp", {}, {"planes"}),
        ("delta.tp", {"base": model(1)}, {"delta", "same"}),
        ("referenced.tp", {"source": GOLDEN / "store"}, {None}),
    ],
)
def test_messages(name, options, encodings):
    message = (GOLDEN / name).read_bytes()
    assert_same(model(2), tp.decode(message, registry=REGISTRY, **options))
    assert {array["encoding"] for array in tp.inspect(message)["arrays"]} == encodings


@pytest.mark.parametrize("name", ["single.safetensors", "shards"])
def test_checkpoints(name):
    assert_same(model(2), tp.load(GOLDEN / name, registry=REGISTRY))


def test_a_pickle():
    got = tp.load(GOLDEN / "pickle.tp", allow_pickle=True)
    assert_same(ValueError(torch.arange(3)).args, got.args)
