import collections
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tensorpost.testing import assert_roundtrip, assert_same


class Node:
    pass


Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass
class Point:
    x: int


@pytest.mark.parametrize("make", [lambda: np.ones(2), lambda: torch.ones(2)])
def test_ties_are_checked_on_request(make):
    array = make()
    tied, apart = [array, array[:]], [make(), make()]
    assert_same(tied, apart)
    assert_roundtrip(tied, ties=True)
    with pytest.raises(AssertionError, match=r"obj\[1\]: it is no longer tied to obj\[0\]"):
        assert_same(tied, apart, ties=True)
    with pytest.raises(AssertionError, match=r"obj\[1\]: it is now tied to obj\[0\]"):
        assert_same(apart, tied, shared=True)


@pytest.mark.parametrize(
    "make", [list, dict, set, Node, SimpleNamespace, lambda: Point(1), lambda: Pair(1, 2)]
)
def test_sharing_is_checked_on_request(make):
    once, twice = [make()] * 2, [make(), make()]
    assert_same(once, twice, ties=True)
    assert_same(once, [make()] * 2, shared=True)
    with pytest.raises(AssertionError, match=r"obj\[1\]: it is no longer the same object"):
        assert_same(once, twice, shared=True)
    with pytest.raises(AssertionError, match=r"obj\[1\]: it is now the same object"):
        assert_same(twice, once, shared=True)


def test_members_that_look_alike_are_told_apart():
    def build(member):
        nodes = [Node() for _ in range(4)]
        return [{nodes[member], nodes[3]}, nodes]

    assert_same(build(0), build(0), shared=True)
    with pytest.raises(AssertionError, match=r"obj\[0\]"):
        assert_same(build(0), build(1), shared=True)


def test_cycles_and_deep_sharing_are_compared_in_linear_time():
    def build(leaf):
        value = [leaf]
        value.append(value)
        for _ in range(60):
            value = value, value
        return value

    assert_same(build(1), build(1), shared=True)
    with pytest.raises(AssertionError, match="1 became 2"):
        assert_same(build(1), build(2))


def test_the_attributes_of_a_subclass_count():
    cls = type("Row", (list,), {})
    sent, got = cls(), cls()
    sent.note = 1
    with pytest.raises(AssertionError, match="attributes"):
        assert_same(sent, got)
