"""Long lists of like values are stored as columns, and come back as they would item by item."""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import pickle
import random

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.engine.options import EncodeConfig
from tensorpost.engine.writing.flatten import flatten
from tensorpost.testing import assert_same
from tests.support.forge import (
    anchor,
    forge,
    groups,
    many,
    numbers,
    picked,
    repeat,
    rows,
    typed,
    whole,
)


@dataclasses.dataclass
class Point:
    x: object
    y: object


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Reader(Plain):
    """Its `__setstate__` reads the object that it holds, which must be complete by then."""

    def __setstate__(self, state):
        vars(self).update(state, seen=state["other"] and state["other"].n)


class Built(tuple):
    pass


class Box(Plain):
    pass


class BoxDecomposer(tp.Decomposer[Box]):
    def decompose(self, value):
        return [value.held]

    def recompose(self, data):
        if data[0] is ...:
            raise ValueError("no")
        return Box(held=data[0])


Row, Color = collections.namedtuple("Row", "a b"), enum.Enum("Color", "RED GREEN")
REGISTRY = tp.Registry()
CLASSES = [Point, Plain, Reader, Built, BoxDecomposer, Row, Color]
REGISTRY.register(CLASSES)
OPTIONS = {"registry": REGISTRY}


def maker(rng, depth, met):
    """A function that makes values of one form, some of which are objects that it made before."""
    atoms = [
        lambda: rng.randrange(-(2 ** rng.choice([3, 8, 16, 32, 63, 70])), 200),
        lambda: rng.randrange(2 ** rng.choice([8, 16, 32, 64])),
        rng.random,
        lambda: rng.choice(["a", "é", "long " * 60, None, True, 1, 1.0, (1,), (True,)]),
        lambda: f"text {rng.randrange(5)}",
        lambda: rng.randbytes(rng.choice([1, 300, 5000])),
        lambda: rng.choice(list(Color)),
        lambda: dt.datetime(2020, 1, 1 + rng.randrange(9), tzinfo=dt.timezone.utc),
        lambda: decimal.Decimal(rng.randrange(9)),
        lambda: np.full(2, rng.random()),
        lambda: set(rng.sample(range(20), rng.randrange(4))),
        lambda: frozenset((n, "a") for n in range(rng.randrange(3))),
    ]
    if not depth:
        return rng.choice(atoms)
    a, b = maker(rng, depth - 1, met), maker(rng, rng.randrange(depth), met)
    make = rng.choice(
        [
            lambda: [a(), b()],
            lambda: (a(), b()),
            lambda: {"a": a(), "b": b()},
            lambda: {rng.choice(["a", "b", 3]): a()},
            lambda: [a() for _ in range(rng.randrange(3))],
            lambda: tuple(a() for _ in range(rng.randrange(3))),
            lambda: Point(a(), b()),
            lambda: Plain(a=a(), b=b()),
            lambda: Row(a(), b()),
            lambda: Built((a(),)),
            lambda: Box(held=a()),
            lambda: collections.deque([a()]),
        ]
    )
    reuse = rng.choice([0, 0, 0, 0.05, 0.9])

    def made():
        if met and rng.random() < reuse:
            return rng.choice(met)
        met.append(make())
        return met[-1]

    return made


def long_value(seed):
    rng, met = random.Random(seed), []
    make = maker(rng, rng.randrange(4), met)
    items = [make() for _ in range(rng.choice([8, 12, 40]))]
    wrap = rng.choice([list, list, tuple, lambda items: dict(enumerate(items))])
    value = [wrap(items), *rng.sample(met, min(3, len(met)))]
    holders = [item for item in met if type(item) is Plain]
    for holder in rng.sample(holders, min(len(holders), rng.choice([0, 0, 2]))):
        holder.back = rng.choice([value, value[0], *holders])
    return value


@pytest.mark.parametrize("first", range(0, 240, 60))
def test_random_long_lists_come_back_as_from_pickle(first):
    for seed in range(first, first + 60):
        value = long_value(seed)
        message = tp.encode(value, **OPTIONS)
        assert_same(value, tp.decode(message, **OPTIONS), shared=True)
        assert_same(value, tp.fetch(tp.decode(message, lazy=True, **OPTIONS)), shared=True)
        assert tp.encode(pickle.loads(pickle.dumps(value)), **OPTIONS) == message


def test_an_outline_is_the_same_with_runs_and_without():
    config = EncodeConfig.of(OPTIONS)

    def plain(node):
        if hasattr(node, "children"):
            return node.name, plain(node.arguments), plain(node.children)
        if type(node) is dict:
            return {key: plain(item) for key, item in node.items()}
        return type(node)(map(plain, node)) if type(node) in (list, tuple) else node

    value = [Point(dt.date(2020, 1, n), [Built((n,)), Row({n}, Color.RED)]) for n in range(1, 20)]
    with_runs, without = flatten(value, config), flatten(value, config, for_digest=True)
    assert len(with_runs.tree) < len(without.tree)
    assert plain(with_runs.outline()) == plain(without.outline())


@pytest.mark.parametrize(
    ("value", "most"),
    [
        (list(range(50_000)), 2.01),
        ([n / 3 for n in range(5000)], 8.1),
        ([f"label number {n % 300}" for n in range(9000)], 2.7),
        ([Color.RED, Color.GREEN] * 2500, 1.1),
        ([("a", 1)] * 5000, 1.1),
        ([Point(n % 100, "same") for n in range(5000)], 3.1),
        (dict.fromkeys(range(5000)), 3.1),
    ],
)
def test_a_run_names_its_type_and_its_repeated_values_once(value, most):
    assert len(tp.encode(value, **OPTIONS)) < most * len(value)


def test_a_member_that_reads_an_earlier_one_finds_it_complete():
    items = [Plain(n=0, reader=Reader(other=None))]
    for n in range(1, 20):
        items.append(Plain(n=n, reader=Reader(other=items[-1])))
    got = tp.decode(tp.encode(items, **OPTIONS), **OPTIONS)
    assert [item.reader.seen for item in got] == [None, *range(19)]


def test_errors_inside_a_run_have_their_paths(tmp_path):
    points = [Point(n, {"f": len if n == 11 else None}) for n in range(20)]
    with pytest.raises(tp.EncodeError, match=r'obj\[11\]\.y\["f"\]'):
        tp.encode(points, **OPTIONS)
    boxes = [Box(held=... if n == 11 else "keep") for n in range(20)]
    with pytest.raises(tp.DecodeError, match=r"obj\[11\] as"):
        tp.decode(tp.encode(boxes, **OPTIONS), **OPTIONS)


def test_arrays_inside_a_run_keep_their_names_and_targets():
    value = [{"step": np.array(0.1), "w": np.full(2, n + 0.5)} for n in range(10)]
    got = tp.decode(tp.encode(value, dtype=np.float16))
    assert (got[9]["step"].dtype, got[9]["w"].dtype) == (np.float64, np.float16)
    target = [{"step": np.zeros(()), "w": np.zeros(2)} for _ in value]
    tp.decode(tp.encode(value), into=target)
    assert_same(value, target)
    assert_same(value[7], tp.decode(tp.encode(value), select=7))


@pytest.mark.parametrize("value", [[[1, 2]] * 3, [[n, 2] for n in range(9)], [[1] * 40] * 40])
def test_depth_counts_the_value_and_not_its_columns(value):
    message = tp.encode(value)
    assert tp.decode(message, limits=tp.Limits(max_depth=2)) == value
    with pytest.raises(tp.LimitError, match="max_depth"):
        tp.decode(message, limits=tp.Limits(max_depth=1))


def test_runs_written_from_the_specification_are_read():
    tree = [
        numbers("h", -1, 300),
        picked(b"\1\0\1", ["a", None]),
        whole(dict, [1, 2], numbers("d", 0.5, 1.5)),
        rows(dict, ["k"], [1, 2], anchors=[1, 7]),
        groups(set, [2, 0], [5, 6]),
        many(0, rows(list, [1.0], [2.0])),
        repeat(7),
    ]
    got = tp.decode(forge(tree, [["builtins.complex", 1]], version=3))
    assert got[:3] == [[-1, 300], [None, "a", None], {1: 0.5, 2: 1.5}]
    assert got[3:6] == [[{"k": 1}, {"k": 2}], [{5, 6}, set()], [1 + 2j]] and got[6] is got[3][1]


def stacked(levels):
    return [1] if not levels else rows(tuple, stacked(levels - 1))


MALFORMED = {
    "unknown number type": numbers("f", 1.0),
    "index past the choices": picked(b"\2", [1, 2]),
    "indices that are no bytes": picked([0], [1]),
    "columns of two lengths": rows(tuple, [1, 2], [1]),
    "no column": rows(tuple),
    "column that is no list": rows(tuple, "ab"),
    "column that is a typed node": rows(tuple, typed(0, [], None)),
    "shared column": [anchor(0, [1]), rows(tuple, repeat(0))],
    "repeated key": rows(dict, ["a", "a"], [1], [2]),
    "key that is no text": rows(dict, [1], [1]),
    "rows of sets": rows(set, [1]),
    "anchor past the members": rows(list, [1], anchors=[1, 0]),
    "negative position": rows(list, [1], anchors=[-1, 0]),
    "half an anchor": rows(list, [1], anchors=[0]),
    "lengths past the members": groups(list, [2], [1]),
    "members past the lengths": groups(list, [1], [1, 2]),
    "negative length": groups(list, [-1, 2], [1]),
    "whole list": whole(list, [1]),
    "keys without values": whole(dict, [1, 2], [1]),
    "too many objects for each byte": stacked(7),
    "picked items": many(0, picked(b"\0\0", [[1]]), [None, None]),
    "repeated items": [anchor(0, [1]), many(0, [repeat(0)], [None])],
    "anchored items": many(0, rows(list, [1], anchors=[0, 0]), [None]),
}


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_run_is_refused(name, lazy):
    with pytest.raises(tp.CorruptError):
        tp.decode(forge(MALFORMED[name], [["collections.deque", 1]], version=3), lazy=lazy)


@pytest.mark.parametrize("node", [numbers("B", 1), picked(b"\0", [1]), rows(tuple, [1])])
def test_an_older_format_has_no_runs(node):
    assert tp.decode(forge(node, version=3))
    with pytest.raises(tp.CorruptError):
        tp.decode(forge(node, version=2))


def test_one_long_text_is_not_parsed_for_each_of_many_values():
    column = picked(bytes(10_000), ["1" * 20_000])
    with pytest.raises(tp.LimitError):
        tp.decode(forge(many(0, column), [["decimal.Decimal", 1]], version=3))
