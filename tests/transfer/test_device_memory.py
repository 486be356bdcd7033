"""A transport of device memory, with the CPU as its device."""

import threading
from dataclasses import dataclass

import msgpack
import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support import forge, samples


class Direct(tp.MemoryProvider):
    tensor_device = "cpu"

    def __init__(self):
        super().__init__()
        self.offered, self.landings = {}, []

    def offer_tensors(self, ref, tensors, receivers):
        self.offered[ref] = tensors

    def read_tensor(self, ref, start, tensor):
        assert threading.current_thread() is threading.main_thread()
        self.landings.append((start, tensor.data_ptr(), len(tensor)))
        tensor.copy_(torch.cat(self.offered[ref])[start : start + len(tensor)])

    def addresses(self):
        return [tensor.data_ptr() for tensors in self.offered.values() for tensor in tensors]

    def carry(self, value, sending=None, **receiving):
        message = tp.encode(value, provider=self, **sending or {})
        return tp.decode(message, source=self, **receiving)


@dataclass
class Layer:
    weight: torch.Tensor


def test_every_value_arrives():
    assert_same(samples.all_values(), Direct().carry(samples.all_values()))


def test_dense_tensors_move_from_their_memory_to_the_targets_wherever_they_are_held():
    registry, direct = tp.Registry(), Direct()
    registry.register(Layer)
    weight, columns, scalar = (
        torch.nn.Parameter(torch.rand(9, 9)),
        torch.rand(4, 6).t(),
        torch.rand(()),
    )
    sent = [Layer(weight), {(1, 2): columns}, scalar, weight, torch.rand(8)[::2], np.ones(9)]
    target = tp.decode(tp.encode(sent, registry=registry), registry=registry)
    dense = target[0].weight, target[1][1, 2], target[2]
    for tensor in dense:
        tensor.data.zero_()
    version = dense[0]._version
    direct.carry(sent, {"registry": registry}, registry=registry, into=target)
    assert_same(sent, target)
    assert direct.addresses() == [tensor.data_ptr() for tensor in (weight, columns, scalar)]
    assert [address for _, address, _ in direct.landings] == [t.data_ptr() for t in dense]
    assert dense[0]._version > version


def test_inference_mode_leaves_no_mark_and_is_no_obstacle():
    with torch.inference_mode():
        target, got = torch.zeros(9), Direct().carry(torch.ones(9))
    assert not got.is_inference()
    assert Direct().carry(got, into=target).all()


def test_other_destinations_go_through_the_host_in_order():
    sent = {name: torch.rand(1500, 1500) for name in "abcd"}
    sent["tied"] = sent["d"]
    target = {
        "d": torch.zeros(1500, 1500),
        "tied": torch.zeros(1500, 1500),
        "c": torch.zeros(1500, 1500).t(),
        "b": torch.zeros(1500, 1500, dtype=torch.int32),
        "a": np.zeros((1500, 1500), "f4"),
    }
    direct, reports = Direct(), []
    direct.carry(sent, into=target, cast=True, progress=lambda *report: reports.append(report))
    for name, array in target.items():
        assert torch.equal(torch.as_tensor(array), sent[name].to(torch.as_tensor(array).dtype))
    assert direct.landings == sorted(direct.landings) and reports[-1] == (36_000_000, 36_000_000)


def test_only_what_is_wanted_is_read():
    direct, sent = Direct(), {"a": torch.rand(8, 8), "b": torch.rand(8, 8)}
    lazy = direct.carry(sent, lazy=True)
    assert torch.equal(lazy["b"][2:4], sent["b"][2:4])
    assert [(start, size) for start, _, size in direct.landings] == [(256 + 64, 64)]
    assert torch.equal(lazy["b"][:, 2:4], sent["b"][:, 2:4])
    assert_same(sent, Direct().carry(lazy))


def test_what_is_signed_cast_or_encoded_goes_through_the_host(server):
    sent, key = torch.ones(9999), {"key": bytes(16)}
    lazy = tp.decode(tp.encode(sent, provider=server, inline_limit=0), source=server.url, lazy=True)
    for sending in (key, {"compress": True}, {"quantize": 4}, {"dtype": torch.half}):
        direct = Direct()
        assert direct.carry(sent, sending, **key if sending is key else {}).all()
        assert not direct.offered
    assert_same(sent, direct.carry(lazy))
    assert direct.offered


def test_a_snapshot_is_taken_on_the_device():
    direct, sent = Direct(), torch.ones(9)
    message = tp.encode(sent, provider=direct, snapshot=True)
    sent.zero_()
    assert tp.decode(message, source=direct).all()


def test_no_other_source_may_give_bytes_that_have_no_digests(server):
    message = tp.encode(torch.ones(9), provider=Direct())
    with pytest.raises(tp.DecodeError, match="device memory"):
        tp.decode(message, source=server.url)
    table, tree, _ = forge.split(message)
    attached, encoded = msgpack.unpackb(table), msgpack.unpackb(table)
    attached[1][0][0], encoded[3][3] = None, ["c_order"]
    for forged, body in [(attached, bytes(36)), (encoded, b"")]:
        with pytest.raises(tp.DecodeError, match=r"unknown|wrong fields"):
            tp.decode(forge.seal(msgpack.packb(forged), tree, body), source=Direct())


def test_cancelling_and_half_a_transport_give_clear_errors():
    cancel = threading.Event()
    with pytest.raises(tp.TransferCancelledError):
        Direct().carry([torch.ones(9)], cancel=cancel, progress=lambda n, _: n and cancel.set())
    half = tp.MemoryProvider()
    half.tensor_device = "cpu"
    with pytest.raises(tp.TransferError, match="must define offer_tensors"):
        tp.encode(torch.ones(9), provider=half)
    with pytest.raises(tp.TransferError, match="must define read_tensor"):
        tp.decode(tp.encode(torch.ones(9), provider=Direct()), source=half)
