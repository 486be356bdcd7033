"""Functions and classes as values, and what installed packages offer."""

import functools
import math
import sys

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.registry.entry_points import EntryPoints
from tensorpost.testing import assert_roundtrip
from tests.registry.test_classes import Plain, registry_of


def double(x):
    return 2 * x


@functools.cache
def cached(x):
    return x


def scaler(factor):
    def scale(x):
        return factor * x

    return scale


FUNCTIONS = [double, cached, len, math.sqrt, np.abs, np.mean, torch.relu, torch.nn.functional.gelu]


def test_functions_and_classes_travel_as_themselves():
    values = [*FUNCTIONS, Plain, torch.nn.GELU, str.lower]
    sender, receiver = registry_of(values, values), registry_of(values).copy()
    got = tp.decode(tp.encode(values, registry=sender), registry=receiver)
    assert list(map(id, got)) == list(map(id, values))
    with pytest.raises(tp.UnknownTypeError, match=r"double.*torch\.relu"):
        tp.decode(tp.encode(values, registry=sender))


def test_a_function_takes_a_name_and_aliases():
    sender = registry_of(halve := lambda x: x / 2, name="app.halve")
    message = tp.encode(halve, registry=sender)
    assert tp.decode(message, registry=registry_of(double, aliases="app.halve")) is double


def test_a_function_that_is_defined_again_takes_over(registry):
    old, new = registry.register(scaler(1)), registry.register(scaler(2))
    assert tp.decode(tp.encode(new, registry=registry), registry=registry) is new
    with pytest.raises(tp.EncodeError, match="not registered"):
        tp.encode(old, registry=registry)


@pytest.mark.parametrize(
    ("target", "settings", "said"),
    [
        (lambda: 0, {}, "no name of its own"),
        ([].append, {}, "no name of its own"),
        ([scaler(1), scaler(2)], {}, "already registered"),
        (double, {"name": "other"}, "replace=True"),
        (len, {"name": "app.double"}, "replace=True"),
        (len, {"version": 2}, "takes only"),
        (len, {"name": "tensorpost.len"}, "belongs to the format"),
        (len, {"name": "decimal.Decimal"}, "both a type and a function"),
        (Plain, {"name": "app.double"}, "both a type and a function"),
    ],
)
def test_a_bad_registration_of_a_function_is_refused(target, settings, said):
    with pytest.raises(tp.TensorpostError, match=said):
        registry_of(double, name="app.double").register(target, **settings)


PACKAGE = """
import tensorpost as tp

class Coin:
    def __init__(self, cents):
        self.cents = cents

class CoinDecomposer(tp.Decomposer[Coin]):
    def decompose(self, value):
        return value.cents

    def recompose(self, data):
        return Coin(data)

def mint():
    pass

OFFERED = [CoinDecomposer, mint]
try:
    tp.encode(object())  # a miss while the group is being loaded
except tp.EncodeError:
    pass
"""


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """Install a package `mint_shop` with these entry points."""

    def install(*lines):
        (tmp_path / "mint_shop.py").write_text(PACKAGE)
        folder = tmp_path / "mint_shop-1.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text("Name: mint-shop\nVersion: 1\n")
        (folder / "entry_points.txt").write_text("\n".join(["[tensorpost.decomposers]", *lines]))
        monkeypatch.syspath_prepend(tmp_path)
        fresh = EntryPoints(tp.Registry, tp.Registry.register)
        monkeypatch.setattr("tensorpost.registry.registry.installed", fresh)

    yield install
    sys.modules.pop("mint_shop", None)


def test_entry_points_are_loaded_on_a_miss_and_not_before(offer):
    offer("coins = mint_shop:OFFERED")
    assert_roundtrip({"a": np.ones(2), "b": range(3)})
    assert "mint_shop" not in sys.modules
    message = tp.encode(Plain(), registry=registry_of(Plain))
    with pytest.raises(tp.UnknownTypeError):
        tp.decode(message)
    shop = sys.modules["mint_shop"]
    assert_roundtrip([shop.Coin(3), shop.Coin, shop.mint], registry=tp.Registry())
    own = registry_of(shop.Coin, name="own.Coin")  # needs no replace=True, and wins
    with pytest.raises(tp.UnknownTypeError, match=r"own\.Coin"):
        tp.decode(tp.encode(shop.Coin(3), registry=own))


def test_a_broken_entry_point_is_skipped_with_a_warning(offer):
    offer("broken = mint_shop:MISSING", "coins = mint_shop")
    with pytest.warns(RuntimeWarning, match="broken"), pytest.raises(tp.EncodeError):
        tp.encode(Plain())
    assert_roundtrip(sys.modules["mint_shop"].Coin(3))
