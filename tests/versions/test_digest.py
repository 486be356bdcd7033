import collections
import dataclasses
import datetime
import itertools

import numpy as np
import pytest
import torch

import tensorpost as tp
from tests.support.processes import python


def test_layout_ties_library_and_key_order_do_not_count():
    a = torch.arange(3_000_000.0).reshape(1000, 3000)
    alike = [
        {"a": a, "b": a, 3: {"x", "y"}},
        {3: {"y", "x"}, "b": a.t().contiguous().t(), "a": torch.nn.Parameter(a.clone())},
        {"a": np.asfortranarray(a.numpy()), "b": a.repeat(1, 2)[:, :3000], 3: {"x", "y"}},
        collections.OrderedDict({3: {"x", "y"}, "a": tp.Shard(a, a.shape, (0, 0)), "b": a}),
        tp.decode(tp.encode({"a": a, "b": a, 3: {"x", "y"}}), lazy=True),
    ]
    assert len({tp.digest(value) for value in alike}) == 1


@pytest.mark.parametrize("dtype", [object, "T"] if hasattr(np, "strings") else [object])
def test_nor_does_the_layout_of_an_array_of_objects_or_strings(dtype):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype)
    assert tp.digest(array) == tp.digest(np.asfortranarray(array))
    assert tp.digest(array) != tp.digest(array.reshape(-1).reshape(2, 3, 4, order="F"))
    records = np.asfortranarray(np.zeros((2, 3), [("a", object), ("b", "i4")]))
    assert tp.digest(records) == tp.digest(tp.decode(tp.encode(records)))


def test_a_module_is_its_state_dict_at_any_depth():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2), torch.nn.BatchNorm2d(4))
    before = tp.digest(model)
    assert before == tp.digest(model.state_dict()) == tp.digest(dict(model.state_dict()))
    assert tp.digest({"m": [model]}) == tp.digest({"m": [model.state_dict()]})
    assert tp.digest(model.to(memory_format=torch.channels_last)) == before
    assert tp.digest(model, dtype=torch.bfloat16) == tp.digest(model.to(torch.bfloat16)) != before


def test_values_that_differ_in_any_way_differ():
    zeros, long = np.zeros(4, np.int32), np.zeros(5 << 20, np.uint8)
    flipped = long.copy()
    flipped[-1] = 1
    values = [None, False, 0, 0.0, -0.0, 1, True, -1, 2**80, "", b"", "0", b"0", bytearray(b"0")]
    values += [[], (), {}, set(), frozenset(), [[]], [None], ["ab", "c"], ["a", "bc"], ["c", "ab"]]
    values += [{"a": 1, "b": 2}, {"a": 2, "b": 1}, {1: "a"}, {"a": 1}, collections.Counter("a")]
    values += [zeros, zeros.reshape(2, 2), zeros.view(np.float32), zeros.tobytes(), long, flipped]
    values += [long.tobytes(), np.zeros((0, 1)), np.zeros((1, 0)), np.int32(0), np.array(0, "i4")]
    values += [tp.Shard(zeros, (8,), (0,)), tp.Shard(zeros, (8,), (4,)), "\ud800", 1j, int, float]
    values += [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), torch.eye(2).to_sparse()]
    assert len({tp.digest(value) for value in values}) == len(values)


def test_cycles_and_sharing():
    def ring(order, back_to):
        nodes = [{}, {}]
        for node, following in zip(nodes, [nodes[1], nodes[back_to]], strict=True):
            node.update((key, following) for key in order)
        return nodes[0]

    assert tp.digest(ring("ab", 0)) == tp.digest(ring("ba", 0)) != tp.digest(ring("ab", 1))
    shared = [1]
    assert tp.digest([shared, shared]) == tp.digest([[1], [1]])
    doubled = itertools.accumulate(range(60), lambda inner, _: [inner, inner], initial=[])
    assert len({tp.digest(value) for value in doubled}) == 61


def test_a_chain_of_shared_values_may_be_longer_than_the_recursion_limit():
    def links(last):
        return list(itertools.accumulate(range(3000), lambda tail, _: [tail], initial=[last]))

    chains = [dict(enumerate(links(last))) for last in (0, 0, 1)]
    first, same, other = map(tp.digest, chains)
    assert first == same != other


def test_it_is_the_same_in_every_process_and_release():
    value = (
        '{"w": np.arange(6, dtype="<i2").reshape(2, 3), "s": {"a", "b", 1.5}, "t": (None, b"x")}'
    )
    found = python(f"import numpy as np, tensorpost as tp; print(tp.digest({value}))", torch=False)
    assert found == "7a0d267398a398bd1a44037bb09aeec4b80809c3b96e15caf4899bd0531cb926"


def test_what_cannot_be_encoded_is_named(registry):
    @dataclasses.dataclass
    class Config:
        rate: float

    with pytest.raises(tp.EncodeError, match=r'obj\["c"\]'):
        tp.digest({"c": Config(1.0)})
    with pytest.raises(tp.EncodeError, match=r"obj\[0\]"):
        tp.digest([tp.Buffer(10, lambda offset, n: b"")])
    registry.register(Config)
    assert tp.digest(Config(1.0), registry=registry) != tp.digest(Config(2.0), registry=registry)
