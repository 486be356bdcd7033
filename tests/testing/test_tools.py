import dataclasses
from collections import OrderedDict, defaultdict, deque
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import find

import tensorpost as tp
from tensorpost.testing import arrays, assert_roundtrip, assert_same, tensors


@dataclasses.dataclass
class Point:
    x: object


class Bag:
    def __init__(self, **items):
        vars(self).update(items)


class Loose(Bag):
    def __eq__(self, other):
        return np.array_equal(self.w, other.w)


NANS = np.array([0x7FF8000000000000, 0x7FF8000000000001], "u8").view("f8")
DIFFERENT = [
    (1, True),
    (0.0, -0.0),
    tuple(NANS.tolist()),
    ("a", "b"),
    ([1], [1, 2]),
    ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
    ({"a": 1}, OrderedDict(a=1)),
    ({1}, {True}),
    ({1}, {1, 2}),
    (deque(maxlen=1), deque(maxlen=2)),
    (defaultdict(int), defaultdict(list)),
    (Decimal("1.0"), Decimal("1.00")),
    (Point(np.ones(2)), Point(np.zeros(2))),
    (Bag(w=np.ones(2)), Bag(w=np.zeros(2))),
    (Loose(w=np.ones(2, "f4")), Loose(w=np.ones(2))),
    (SimpleNamespace(n=1), SimpleNamespace(n=True)),
    (NANS[:1], NANS[1:]),
    (np.ones(1, "<f4"), np.ones(1, ">f4")),
    (np.ones(1), np.ones((1, 1))),
    (np.array([1], object), np.array([1.0], object)),
    (np.ones(1, "i4,f4"), np.zeros(1, "i4,f4")),
    (np.longdouble(1), np.longdouble(1) + np.finfo(np.longdouble).eps),
    (np.ma.array([1], mask=True), np.ma.array([1], mask=False)),
    (torch.tensor(0.0), torch.tensor(-0.0)),
    (torch.tensor([1j]), torch.tensor([1j]).conj()),
    (torch.ones(1), torch.ones(1, requires_grad=True)),
    (torch.eye(2).to_sparse(), torch.eye(2).to_sparse() * 2),
]


@pytest.mark.parametrize(("sent", "got"), DIFFERENT)
def test_a_difference_is_found_with_its_path(sent, got):
    assert_same({"k": sent}, {"k": sent})
    with pytest.raises(AssertionError, match=r'^obj\["k"\]'):
        assert_same({"k": sent}, {"k": got})


def test_a_decomposer_that_loses_something_fails(registry):
    @registry.register
    class Lossy(tp.Decomposer[Bag]):
        def decompose(self, value):
            return value.kept

        def recompose(self, data):
            return Bag(kept=data)

    assert_roundtrip(Bag(kept=np.ones(2)), registry=registry)
    with pytest.raises(AssertionError, match="sent attached"):
        assert_roundtrip(Bag(kept=1, lost=2), registry=registry)


def test_the_strategies_reach_the_hard_layouts():
    assert find(arrays(["f4"]), lambda a: a.size > 1 and min(a.strides) < 0).dtype == "f4"
    assert find(arrays(), lambda a: a.flags.f_contiguous and not a.flags.c_contiguous).ndim > 1
    assert find(tensors(), lambda t: t.numel() > 1 and 0 in t.stride()).ndim
