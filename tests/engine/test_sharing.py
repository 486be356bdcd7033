"""Views, shared parts, attributes and depth, through the options that do not read all as it is."""

import io

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch.testing._internal.two_tensor import TwoTensor

import tensorpost as tp
from tensorpost.testing import assert_same

KINDS = [np.asarray, torch.from_numpy]


def family(kind=np.asarray, start=0, order="C"):
    parent = kind(np.array(np.arange(start, start + 600.0).reshape(20, 30), order=order))
    return {"rows": parent[3:9], "parent": parent, "columns": parent[:, 5:11:2], "t": parent.T}


def share(first, second):
    return np.shares_memory(np.asarray(first), np.asarray(second))


def equal(sent, got):
    return all(np.array_equal(sent[key], got[key]) for key in got)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "sending", [{}, {"compress": True}, {"inline_limit": 0, "provider": tp.MemoryProvider()}]
)
def test_a_view_travels_as_a_view_and_is_parted_by_select(kind, sending):
    for order in "CF":
        sent, source = family(kind, order=order), sending.get("provider")
        message = tp.encode(sent, **sending)
        assert len(message) < 5500
        lazies = tp.decode(message, source=source, lazy=True)
        for key in sent:
            assert np.array_equal(tp.decode(message, source=source, select=key), sent[key])
            assert np.array_equal(lazies[key][1:3, 1:], sent[key][1:3, 1:])
        for got in (tp.decode(message, source=source, rename={}), tp.fetch(lazies)):
            assert equal(sent, got) and all(share(got["parent"], view) for view in got.values())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("read", [tp.decode, lambda m, **o: tp.read(io.BytesIO(m), **o)])
def test_views_fill_the_same_views_or_separate_arrays(kind, read):
    sent = family(kind)
    alike = family(kind, 1)
    apart = {key: np.zeros(view.shape, "f4") for key, view in sent.items()}
    read(tp.encode(sent), into=alike)
    read(tp.encode(sent), into=apart, cast=True)
    assert equal(sent, alike) and equal(sent, apart)
    got = read(tp.encode(sent), into={"parent": family(kind, 1)["parent"], ...: ...})
    assert equal(sent, got) and len(got) == 4
    with pytest.raises(tp.DecodeError, match="overlaps"):
        read(tp.encode(sent), into={**alike, "rows": alike["parent"][4:10]})


def test_views_go_through_a_delta():
    old, new, worker = family(), family(), family()
    new["parent"][4, 7] = -1
    message = tp.encode(new, base=old)
    got = tp.decode(message, base=old)
    assert equal(new, got) and share(got["parent"], got["rows"]) and len(message) < 600
    assert np.array_equal(tp.decode(message, base=old, select="rows"), new["rows"])
    assert np.array_equal(tp.decode(message, base=old, lazy=True)["rows"].fetch(), new["rows"])
    tp.decode(message, base=worker, into=worker)
    assert equal(new, worker)


@pytest.mark.parametrize(
    "read",
    [
        lambda m: tp.decode(m, select="a"),
        lambda m: tp.fetch(tp.decode(m, lazy=True)["a"]),
        lambda m: tp.decode(m, into={"a": {"w": torch.zeros(3), ...: ...}})["a"],
        lambda m: tp.decode_shards([m, m])["a"],
    ],
)
def test_sharing_cycles_and_attributes_are_kept(read):
    config, weight, other = {"lr": [1]}, torch.ones(3), torch.nn.Parameter(torch.ones(2))
    other.scale, other.me = torch.full((2,), 5.0), other
    part = {"w": weight, "same": weight, "alias": weight.detach(), "x": config, "y": config}
    part["p"], part["self"] = other, part
    got = read(tp.encode({"a": part}))
    assert got["x"] is got["y"] and got["self"] is got and got["w"] is got["same"]
    assert got["alias"] is not got["w"] and got["alias"].data_ptr() == got["w"].data_ptr()
    assert got["p"].me is got["p"] and got["p"].scale.tolist() == [5, 5]


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {"k": v}, lambda v: (v,)])
def test_a_deep_value_goes_through_every_option(wrap):
    def nested(array):
        for _ in range(3000):
            array = wrap(array)
        return array

    def bottom(value):
        while not isinstance(value, np.ndarray):
            value = value["k"] if isinstance(value, dict) else value[0]
        return value.tolist()

    message, target = tp.encode(nested(np.ones(2))), nested(np.zeros(2))
    tp.decode(message, into=target)
    delta = tp.encode(nested(np.ones(2)), base=target)
    found = [target, tp.fetch(tp.decode(message, lazy=True)), tp.decode(delta, base=target)]
    found += [tp.decode(message, rename={}), tp.decode_shards([message, message])]
    assert [bottom(value) for value in found] == [[1, 1]] * 5
    assert tp.inspect(message)["nbytes"] == 16


@pytest.mark.parametrize(
    ("make", "other", "values"),
    [
        (lambda x: pd.DataFrame({"a": [x, 2.0]}), lambda f: f.reset_index(drop=True), np.asarray),
        (
            lambda x: pd.Series([x, 2.0], index=[x, 5]),
            lambda s: s.to_frame(),
            lambda s: s.reset_index().to_numpy(),
        ),
        (
            lambda x: scipy.sparse.csr_array(np.eye(2) * x),
            scipy.sparse.csr_array,
            lambda m: m.toarray(),
        ),
    ],
)
def test_a_frame_or_matrix_takes_its_value_and_others_keep_theirs(make, other, values):
    target = make(1.0)
    bystander = other(target)
    before = values(bystander).copy()
    assert tp.decode(tp.encode({"d": make(8.0)}), into={"d": target})["d"] is target
    assert np.array_equal(values(target), values(make(8.0)))
    assert np.array_equal(values(bystander), before)


def test_an_index_cannot_be_a_target():
    with pytest.raises(tp.DecodeError, match=r"may share its arrays.*put \.\.\."):
        tp.decode(tp.encode([pd.Index([1.0, 2.0])]), into=[pd.Index([3.0, 4.0])])


@pytest.mark.parametrize("in_module", [False, True])
def test_a_tensor_that_wraps_others_is_filled(registry, in_module):
    def make():
        net = torch.nn.Linear(2, 2)
        net.weight = torch.nn.Parameter(TwoTensor(torch.rand(2, 2), torch.rand(2, 2)))
        return net

    registry.register(TwoTensor)
    sent, target = make(), make()
    message = tp.encode(sent.state_dict(), registry=registry)
    tp.decode(message, into=target if in_module else target.state_dict(), registry=registry)
    assert_same([sent.weight.a, sent.weight.b], [target.weight.a, target.weight.b])
    with pytest.raises(tp.DecodeError, match=r"shape|size"):
        wrong = {"weight": torch.ones(3), "bias": torch.ones(2)}
        tp.decode(tp.encode(wrong), into=target if in_module else target.state_dict())


@pytest.mark.parametrize(
    ("sent", "own", "is_offered"),
    [
        ("f4", "f2", True),
        ("i2", "i8", True),
        ("f4", "i8", False),
        ("i8", "i1", False),
        ("i8", "f4", False),
        ("f4", "?", False),
    ],
)
def test_a_cast_is_offered_only_where_it_keeps_the_values(sent, own, is_offered):
    with pytest.raises(tp.DecodeError) as caught:
        tp.decode(tp.encode(np.ones(2, sent)), into=np.ones(2, own))
    assert ("cast=True" in str(caught.value)) == is_offered


def test_strict_false_is_not_offered_to_a_call_that_has_it():
    with pytest.raises(tp.DecodeError) as caught:
        tp.decode(tp.encode({"a": np.ones(1)}), into={"b": np.ones(1)}, strict=False)
    assert "strict=False" not in str(caught.value) and "rename=" in str(caught.value)
