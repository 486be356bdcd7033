"""What the second release wrote opens in every later one. These files are never rewritten."""

from pathlib import Path

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.codecs.values import assert_alike, need
from tests.support.newer_samples import LIBRARIES, MESSAGES, REGISTRY, Net, cycles, matrix

GOLDEN = Path(__file__).parent / "golden" / "2"


def stored(name):
    return (GOLDEN / f"{name}.tp").read_bytes()


@pytest.mark.parametrize("name", MESSAGES)
def test_each_message_is_read(name):
    build, options, version = MESSAGES[name]
    assert_same(build(), tp.decode(stored(name), registry=REGISTRY), shared="shared" in options)
    assert tp.inspect(stored(name))["format"] == version


def test_shards_join():
    assert_same({"w": matrix()}, tp.decode_shards([stored("shard-0"), stored("shard-1")]))
    target = {"w": tp.Shard(np.zeros((4, 2), "f4"), (4, 6), (0, 2))}
    tp.decode(stored("tiles"), into=target)
    assert_same(matrix()[:, 2:4], target["w"].local)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", LIBRARIES)
def test_other_libraries(family):
    if family == "pandas":
        need("pyarrow")  # which held the text of the stored frames
    values = LIBRARIES[family]()
    for value, got in zip(values, tp.decode(stored(f"libraries/{family}")), strict=True):
        assert_alike(family, value, got)


def test_a_checkpoint_of_a_graph():
    got = tp.load(GOLDEN / "graph.safetensors", registry=REGISTRY)
    assert_same(cycles(), got["cycles"], shared=True)
    assert_same(dict(Net().state_dict()), dict(got["net"].state_dict()))
    assert got["parameters"][0] is got["net"].weight


def test_a_joint_pickle():
    first, second, held = tp.decode(stored("pickle"), allow_pickle=True)
    assert first.args[0] is second.args[0] is held and held == [1]
