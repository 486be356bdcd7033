import enum
import gc

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.network import Shelf


def model(seed, tied=True):
    torch.manual_seed(seed)
    net = torch.nn.Sequential(
        torch.nn.Embedding(50, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 50)
    )
    if tied:
        net[2].weight = net[0].weight
    return net


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "view", [lambda m: m, lambda m: m.state_dict(), lambda m: m.state_dict(keep_vars=True)]
)
def test_a_module_or_its_state_dict_is_filled_in_place(view, tied):
    sent, target = model(0).state_dict(), model(1, tied)
    addresses = [p.data_ptr() for p in target.parameters()]
    got = tp.decode(
        tp.encode({"model": sent, "step": 4, "blob": bytes(5000)}),
        into={"model": view(target), "f": len},
    )
    assert_same(sent, target.state_dict())
    assert [p.data_ptr() for p in target.parameters()] == addresses
    assert got["model"]["2.weight"].data_ptr() == target[2].weight.data_ptr()
    assert (got["step"], got["blob"]) == (4, bytes(5000))


def test_every_mismatch_is_listed_and_nothing_is_written():
    shelf = Shelf()
    sent = {name: torch.ones(4) for name in ("fine", "shape", "dtype", "missing")}
    target = {
        "fine": torch.zeros(4),
        "shape": torch.zeros(5),
        "dtype": torch.zeros(4).half(),
        "more": np.zeros(1),
    }
    with pytest.raises(tp.DecodeError, match="nothing was written") as caught:
        tp.decode(tp.encode(sent, provider=shelf, inline_limit=0), source=shelf, into=target)
    assert [line.split('"')[1] for line in str(caught.value).splitlines()[1:]] == [
        "shape",
        "dtype",
        "missing",
        "more",
    ]
    assert not target["fine"].any() and not shelf.requests


def shared(first, second):
    parent = torch.zeros(8)
    return [parent[first], parent[second]]


@pytest.mark.parametrize(
    ("target", "said"),
    [
        (shared(slice(4), slice(4)), "tied"),
        (shared(slice(4), slice(2, 6)), "overlaps obj"),
        ([torch.zeros(4), torch.zeros(1).expand(4)], "overlaps itself"),
        ([torch.zeros(4), np.frombuffer(bytes(16), "f4")], "read-only"),
        ([torch.zeros(4), torch.zeros(4, dtype=torch.cfloat).conj().imag], "neg view"),
        ([torch.zeros(4), torch.zeros(4, device="meta")], "meta"),
        ([torch.zeros(4), torch.zeros(4), np.array([None])], "array of objects"),
        (type("Stateful", (torch.nn.Module,), {"get_extra_state": lambda _: 1})(), "extra state"),
        ([torch.zeros(4), tp.decode(tp.encode(torch.zeros(4)), lazy=True)], "Lazy"),
    ],
)
def test_a_target_that_cannot_be_filled_faithfully_is_refused(target, said):
    with pytest.raises(tp.TensorpostError, match=said):
        tp.decode(tp.encode([torch.ones(4), torch.ones(4)]), into=target)


def test_views_that_interleave_are_fine():
    target = shared(slice(0, None, 2), slice(1, None, 2))
    tp.decode(tp.encode([torch.ones(4), np.full(4, 2, "f4")]), into=target)
    assert target[0]._base.tolist() == [1, 2] * 4


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_the_columns_of_a_matrix_are_not_compared_in_pairs(zeros, monkeypatch):
    real, comparisons = np.may_share_memory, []
    monkeypatch.setattr(np, "may_share_memory", lambda *a: comparisons.append(1) or real(*a))
    matrix, sent = zeros((4, 200)), zeros((200, 4)) + 1
    message, columns = tp.encode(list(sent)), list(matrix.T)
    with pytest.raises(tp.TensorpostError, match="overlaps obj"):
        tp.decode(message, into=[*columns[:-1], matrix[2, 7:11]])
    assert not matrix.any()
    tp.decode(message, into=columns)
    assert matrix.all() and len(comparisons) < 2 * len(columns)


def test_other_fields_of_a_record_view_are_left_alone():
    table = np.full(3, 7, [("a", "i4"), ("b", "i4"), ("c", "i4")])
    tp.decode(tp.encode(np.ones_like(table)[["a", "c"]]), into=table[["a", "c"]])
    assert table.tolist() == [(1, 7, 1)] * 3


@pytest.mark.parametrize("copies", [False, True])
def test_a_custom_type_is_filled_unless_its_parts_are_copies(registry, copies):
    class Holder:
        def __init__(self, array):
            self.array = array

    @registry.register
    class HolderDecomposer(tp.Decomposer[Holder]):
        def decompose(self, value):
            return value.array.copy() if copies else value.array

        def recompose(self, data):
            return Holder(data)

    phase = registry.register(enum.Enum("Phase", "TRAIN"))
    message, target = (
        tp.encode({phase.TRAIN: Holder(np.ones(3))}, registry=registry),
        Holder(np.zeros(3)),
    )
    if copies:
        with pytest.raises(tp.DecodeError, match="gives a copy"):
            tp.decode(message, into={phase.TRAIN: target}, registry=registry)
    else:
        tp.decode(message, into={phase.TRAIN: target}, registry=registry)
    assert target.array.all() != copies


def test_a_failure_says_partly_written_and_a_second_call_completes():
    class Fails(Shelf):
        def open(self, ref, start, stop):
            if len(self.requests) == 1:
                self.requests.append((0, 0))
                raise tp.TransferError("the link is down")
            return super().open(ref, start, stop if self.requests else stop // 2)

    shelf, sent, target = Fails(), np.arange(9999.0), np.zeros(9999)
    message = tp.encode(sent, provider=shelf, chunk_size=512)
    with pytest.raises(tp.TransferError, match=r"link is down.*partly written"):
        tp.decode(message, source=shelf, into=target)
    assert target.any() and not shelf.finished
    tp.decode(message, source=shelf, into=target)
    assert_same(sent, target)


def test_a_pending_backward_notices_the_write():
    weight = torch.nn.Parameter(torch.ones(3))
    loss = (weight * weight).sum()
    tp.decode(tp.encode(torch.zeros(3)), into=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_inference_tensors_can_be_filled():
    with torch.inference_mode():
        target = [torch.zeros(3), torch.zeros(6)[::2]]
    tp.decode(tp.encode([torch.ones(3), torch.ones(3)]), into=target)
    assert all(tensor.all() for tensor in target)


def test_an_ellipsis_lets_a_part_come_as_new_arrays():
    weight = torch.nn.Parameter(torch.rand(3))
    sent = {"model": {"w": weight}, "optimizer": {0: [torch.rand(3), weight]}, "step": 1}
    target = {"w": np.zeros(3, np.float32)}
    with pytest.raises(tp.DecodeError, match=r"put \.\.\. in it"):
        tp.decode(tp.encode(sent), into={"model": target})
    got = tp.decode(tp.encode(sent), into={"model": target, "optimizer": ...})
    assert_same(weight.detach().numpy(), target["w"])
    assert_same(sent["optimizer"][0][0], got["optimizer"][0][0])
    assert got["optimizer"][0][1] is got["model"]["w"] is target["w"]


def test_a_key_whose_type_was_renamed_is_still_the_same_path():
    old, new, sender, receiver = (
        enum.Enum("A", "X"),
        enum.Enum("B", "X"),
        tp.Registry(),
        tp.Registry(),
    )
    sender.register(old, name="old")
    receiver.register(new, name="new", aliases=["old"])
    message = tp.encode({old.X: np.ones(99)}, base={old.X: np.zeros(99)}, registry=sender)
    target = {new.X: np.zeros(99)}
    tp.decode(message, base=target, into=target, registry=receiver)
    assert target[new.X].all()


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(is_enabled):
    many = [np.zeros(1) for _ in range(1000)]
    message = tp.encode(many, base=many)
    try:
        (gc.enable if is_enabled else gc.disable)()
        with pytest.raises(tp.DecodeError, match="nothing was written"):
            tp.decode(message, base=many, into=many[1:])
        tp.decode(message, base=many, into=many)
        assert gc.isenabled() is is_enabled
    finally:
        gc.enable()
