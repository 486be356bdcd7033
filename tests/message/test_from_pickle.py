"""What a programmer who is used to pickle tries first, and is told."""

import types

import pytest

import tensorpost as tp


@pytest.mark.parametrize(
    ("theirs", "ours"), [("dumps", "encode"), ("loads", "decode"), ("dump", "write")]
)
def test_pickles_calls_point_to_ours(theirs, ours):
    with pytest.raises(AttributeError, match=f"use tensorpost.{ours}"):
        getattr(tp, theirs)


@pytest.mark.parametrize("value", [{1: 2}.keys(), (n for n in [1]), map(int, "1"), zip([1])])
def test_views_and_iterators_travel_as_the_advice_says(value):
    with pytest.raises(tp.EncodeError, match=r"list\(value\)"):
        tp.encode(value)
    assert len(tp.decode(tp.encode(list(value)))) == 1


def test_a_module_of_plain_classes_asks_for_a_list():
    with pytest.raises(ValueError, match="pass a list of its classes"):
        tp.Registry().register(types.ModuleType("shapes"))
