"""What format 3 stored opens in every later release. These files are never rewritten."""

import pytest

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.codecs.values import assert_alike, need
from tests.support.format_3_samples import GOLDEN, LIBRARIES, REGISTRY, VALUES, checkpoint


def stored(name):
    return (GOLDEN / f"{name}.tp").read_bytes()


@pytest.mark.parametrize("name", VALUES)
def test_each_message_is_read(name):
    assert_same(VALUES[name](), tp.decode(stored(name), registry=REGISTRY), shared=True)
    assert tp.inspect(stored(name))["format"] == 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", LIBRARIES)
def test_other_libraries(family):
    if family == "pandas":
        need("pyarrow")  # which held the text of the stored frames
    values = LIBRARIES[family]()
    for value, got in zip(values, tp.decode(stored(f"libraries/{family}")), strict=True):
        assert_alike(family, value, got)


def test_a_checkpoint_keeps_its_views_attributes_and_runs():
    got = tp.load(GOLDEN / "checkpoint.safetensors", registry=REGISTRY)
    assert_same(checkpoint(), got, shared=True)
    table, column = got["views"]["numpy"][:2]
    table[-1, 2] = 99
    assert column[0] == 99
    weight = got["attributes"]["weight"]
    assert weight.no_decay is True and weight.owner[0] is weight is got["attributes"]["again"]
    assert got["runs"]["members again"][0] is got["runs"]["rows"][0][3]
