"""A short message can stand for a vast value. Neither side may follow its sharing for long.

Where a message here is exponential, a side that followed it would never finish.
"""

import collections
import dataclasses
import enum
import json

import attrs
import msgspec
import numpy as np
import pydantic
import pytest
import torch

import tensorpost as tp
from tests.codecs.values import need
from tests.support.forge import (
    FROZENSET,
    PAIRS,
    SET,
    TUPLE,
    anchor,
    constructed,
    forge,
    repeat,
    typed,
)


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclasses.dataclass(frozen=True)
class Frozen:
    a: object = None


@dataclasses.dataclass(eq=False)
class Printed:
    a: object = None


@attrs.frozen(cache_hash=True)
class Attrs:
    a: object


class Model(pydantic.BaseModel, frozen=True):
    a: object


class Struct(msgspec.Struct, frozen=True):
    a: object


class Hashed(Plain):
    def __hash__(self):
        return hash(self.a)


class Named(Plain):
    def __hash__(self):
        return hash(self.name)


class Indexed(Plain):
    def __getstate__(self):
        return self.table, self.n

    def __setstate__(self, state):
        self.table, self.n = state


class Pair(tuple):
    pass


class Row(list):
    pass


class Lookup(tp.Decomposer[type("Entry", (), {})]):
    def decompose(self, value):
        return None

    def recompose(self, data):
        raise KeyError(data)


Level = enum.Enum("Level", "LOW")
CLASSES = [Plain, Frozen, Printed, Attrs, Model, Struct, Hashed, Named, Indexed, Pair, Row, Level]
REGISTRY = tp.Registry()
for cls in [*CLASSES, Lookup, torch.nn.ReLU]:
    REGISTRY.register(cls, name=cls.__name__)
OPTIONS = {"registry": REGISTRY}
WAYS = {
    "eager": lambda message: tp.decode(message, **OPTIONS),
    "lazy": lambda message: tp.fetch(tp.decode(message, lazy=True, **OPTIONS)),
}


def doubled(make, leaf=1, levels=40):
    for _ in range(levels):
        leaf = make([leaf, leaf])
    return leaf


def forged(node, *names, marker=(TUPLE,)):
    """`node` comes after anchor 60, a tuple of 2**60 leaves."""
    levels = [anchor(n + 1, [*marker, repeat(n), repeat(n)]) for n in range(60)]
    return forge([anchor(0, [*marker, 1]), *levels, node], [[name, 1] for name in names], version=2)


VAST = repeat(60)


@pytest.mark.parametrize(
    "make",
    [
        tuple,
        list,
        collections.deque,
        Printed,
        lambda items: dict(enumerate(items)),
        lambda items: frozenset([items[0], (items[1],)]),
        lambda items: Plain(a=items[0], b=items[1]),
    ],
)
def test_a_deeply_shared_value_travels_every_way(make, tmp_path):
    has_paths = type(make([1, 1])) is not frozenset
    value, target = (
        {"w": w, "shared": doubled(make, w if has_paths else 1, 30)}
        for w in (torch.ones(2), torch.zeros(2))
    )
    message = tp.encode(value, **OPTIONS)
    assert len(message) < 3000 and len(json.dumps(tp.inspect(message))) < 50_000
    tp.save(value, tmp_path / "v.safetensors", **OPTIONS)
    delta = tp.encode(value, base=target, **OPTIONS)
    for got in (
        *(way(message) for way in WAYS.values()),
        tp.load(tmp_path / "v.safetensors", **OPTIONS),
        tp.decode(delta, base=target, **OPTIONS),
        tp.decode(message, into=target, rename=str.lower, **OPTIONS),
    ):
        assert len(tp.encode(got, **OPTIONS)) == len(message) and got["w"].all()


@pytest.mark.parametrize("make", [list, collections.deque])
def test_too_many_copies_are_refused_with_a_way_out(make):
    with pytest.raises(tp.EncodeError, match="pass shared=True"):
        tp.encode(doubled(make, "x" * 200), shared=False)


def test_a_wide_and_shallow_value_is_refused_before_much_is_copied():
    decomposed = []

    class Counting(tp.Decomposer[Plain]):
        def decompose(self, value):
            decomposed.append(value)

        recompose = decompose

    registry, value = tp.Registry(), Plain()
    registry.register(Counting)
    for _ in range(10):
        value = [value] * 10
    with pytest.raises(tp.EncodeError, match="pass shared=True"):
        tp.encode(value, registry=registry, shared=False)
    assert len(decomposed) < 200_000


@pytest.mark.parametrize("link", [lambda rest: [rest], lambda rest: Indexed(table=rest, n=0)])
def test_a_chain_that_is_deep_only_from_its_end_overflows_no_stack(link):
    chain = [np.ones(2)]
    for _ in range(1100):
        chain.append(link(chain[-1]))
    message = tp.encode(chain, **OPTIONS)
    lazy = tp.decode(message, lazy=True, **OPTIONS)
    assert tp.digest(tp.fetch(lazy[-1]), **OPTIONS) == tp.digest(chain[-1], **OPTIONS)
    assert tp.digest(tp.fetch(lazy), **OPTIONS) == tp.digest(chain, **OPTIONS)


def test_an_error_beside_or_inside_a_vast_or_deep_value_is_worded_at_once():
    deep = []
    for _ in range(5000):
        deep = [deep]
    key = Printed(doubled(tuple))
    for value in ([object(), deep], [doubled(tuple), object()], {key: object()}):
        with pytest.raises(tp.EncodeError, match="object is not registered"):
            tp.encode(value, **OPTIONS)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("node", "name"),
    [
        ([SET, VAST], ""),
        ([FROZENSET, [TUPLE, VAST]], ""),
        ([PAIRS, VAST, 1], ""),
        (typed(0, [PAIRS, VAST, 1], None), "collections.OrderedDict"),
        *(([SET, typed(0, {"a": VAST}, None)], n) for n in ("Frozen", "Attrs", "Struct", "Hashed")),
        ([SET, typed(0, {"a": VAST}, [[], None, None, None])], "Model"),
        ([SET, constructed(0, [VAST], {}, None)], "Pair"),
        (typed(0, VAST), "Level"),
        (typed(0, VAST), "numpy.dtype"),
        (typed(0, VAST, VAST), "torch.Size"),
        # A tuple that was made while the object in it was still empty.
        (
            [
                anchor(61, typed(0, {"a": VAST}, {"b": anchor(62, [TUPLE, repeat(61)])})),
                [SET, repeat(62)],
            ],
            "Frozen",
        ),
    ],
)
def test_a_vast_value_is_not_hashed_or_converted(node, name, way):
    with pytest.raises(tp.DecodeError, match=r"too long|not valid"):
        WAYS[way](forged(node, *name.split()))


@pytest.mark.parametrize(
    ("node", "names"),
    [
        (typed(0, VAST), "Lookup"),
        (typed(0, [PAIRS, typed(1, {"a": VAST}, None), 1], None), "Frozen Printed"),
        (typed(0, {}, [PAIRS, typed(1, {"a": VAST}, None), 1]), "Frozen Printed"),
        (typed(0, {}, {"members": [[VAST], [], []]}), "ReLU"),
    ],
)
def test_a_vast_value_is_not_printed_in_an_error(node, names):
    with pytest.raises(tp.DecodeError, match=r"obj\[61\]") as caught:
        tp.decode(forged(node, *names.split()), **OPTIONS)
    assert len(str(caught.value)) < 1000


def test_two_vast_sets_that_are_equal_are_not_compared():
    def levels(first):
        numbers = range(first, first + 60)
        more = [anchor(n + 1, [FROZENSET, repeat(n), [TUPLE, repeat(n)]]) for n in numbers]
        return [anchor(first, [FROZENSET]), *more]

    with pytest.raises(tp.LimitError):
        tp.decode(forge([levels(0), levels(100), [SET, repeat(60), repeat(160)]], version=2))


def test_a_key_too_deep_for_the_stack_is_not_hashed():
    levels = [anchor(n + 1, [TUPLE, repeat(n)]) for n in range(10_001)]
    for key in (repeat(10_001), [TUPLE, *map(repeat, range(10_001))]):
        with pytest.raises(tp.LimitError, match="nests too deeply"):
            tp.decode(forge([anchor(0, [TUPLE]), levels, [SET, key]], version=2))


NAMES = {f"a{n}": 0 for n in range(3000)}
HISTORY = {"notes": None, "cause": None, "context": None, "suppress_context": False}


@pytest.mark.parametrize(
    ("part", "node", "name"),
    [
        (NAMES, typed(0, {}, repeat(0)), "Printed"),
        (NAMES, typed(0, {}, repeat(0)), "collections.OrderedDict"),
        (NAMES, typed(0, [], {"state": repeat(0)}), "Row"),
        ([TUPLE, NAMES, None], typed(0, repeat(0)), "Plain"),
        ([TUPLE, *NAMES], constructed(0, [repeat(0)], {}, None), "Pair"),
        ([*NAMES], typed(0, {}, [repeat(0), None, None, None]), "Model"),
        (
            [*NAMES],
            typed(0, {}, {"args": repeat(0), "fields": {}, **HISTORY}),
            "tensorpost.builtins.KeyError",
        ),
        ([1] * 3000, typed(0, repeat(0)), "torch.Size"),
    ],
)
def test_one_large_part_is_not_copied_for_each_of_many_values(part, node, name):
    if name == "Model":
        node[1] = {"a": 1}
    with pytest.raises(tp.LimitError, match="too long"):
        tp.decode(forge([anchor(0, part), *[node] * 1000], [[name, 1]], version=2), **OPTIONS)


def test_a_container_cannot_share_its_items():
    message = forge([anchor(0, {}), typed(0, repeat(0), None)], [["Plain", 1]], version=2)
    with pytest.raises(tp.CorruptError):
        tp.decode(message, **OPTIONS)


def test_many_values_may_hold_one_large_one():
    table, pd = dict(NAMES), need("pandas")
    owner, cells = Plain(table=table), np.empty(2000, object)
    cells[:] = [table] * 2000
    layers = [[Named(name=0)]]
    for n in range(1, 60):
        layers.append([Named(name=(n, k), inputs=set(layers[-1])) for k in range(2)])
    value = [
        layers,
        pd.Series(cells),
        [{owner, Printed(table), (n, owner)} for n in range(300)],
        [Indexed(table=table, n=n) for n in range(2000)],
    ]
    message = tp.encode(value, **OPTIONS)
    got = tp.decode(message, **OPTIONS)
    assert len(message) < 200_000 and got[1][0] is got[1][1999] is got[3][7].table
    assert got[0][-1][0].inputs == set(got[0][-2])


def test_a_sparse_tensor_is_checked_once_on_each_side(monkeypatch):
    from tensorpost.codecs import torch_sparse

    checks, check = [], torch_sparse._check_coordinates
    monkeypatch.setattr(torch_sparse, "_check_coordinates", lambda *a: checks.append(check(*a)))
    message = tp.encode([torch.eye(3).to_sparse()] * 50)
    assert len(checks) <= 2
    for way in WAYS.values():
        checks.clear()
        assert len(way(message)) == 50 and len(checks) == 1
