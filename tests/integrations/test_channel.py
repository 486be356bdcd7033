"""The channel of torch.distributed, over a queue in one process."""

from collections import deque

import numpy as np
import pytest
import torch
import torch.distributed as dist

import tensorpost as tp
from tensorpost.integrations import _channel, _device_transport
from tensorpost.integrations.distributed import _receive, _send
from tensorpost.testing import assert_same


@pytest.mark.parametrize(
    ("backend", "for_bytes", "for_tensors"),
    [
        ("gloo", "cpu", None),
        ("mpi", "cpu", None),
        ("nccl", "cuda", "cuda"),
        ("xccl", "xpu", None),
        ("cuda:gloo", "cuda", None),
        ("cuda:nccl,cpu:gloo", "cpu", "cuda"),
    ],
)
def test_bytes_move_where_torchs_object_calls_move_them(
    monkeypatch, backend, for_bytes, for_tensors
):
    config = dist.distributed_c10d.BackendConfig(backend)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: str(config))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    channel = _channel.Channel(None, None, None)
    assert channel.device == torch.device(for_bytes)
    assert channel.tensor_device == (for_tensors and torch.device(for_tensors))


@pytest.fixture
def channel(monkeypatch):
    """It keeps tensors, as NCCL's does. Whatever is sent must be taken, and at its size."""
    queue = deque()

    def get(tensor):
        assert tensor.shape == queue[0].shape
        tensor.copy_(queue.popleft())

    monkeypatch.setattr(_channel, "placement", lambda group: (torch.device("cpu"), True))
    monkeypatch.setattr(_channel, "_has_nccl", lambda group: False)
    monkeypatch.setattr(_channel, "_BUCKETS_PER_ROUND", 3)
    monkeypatch.setattr(_device_transport, "_LARGEST_BUCKET", 200_001)
    yield _channel.Channel(None, lambda tensor: queue.append(tensor.clone()), get)
    assert not queue


def parts():
    sizes = (3, 70_000, 5, 9, 200_000, 1)
    return {n: [torch.rand(size), np.random.rand(size)] for n, size in enumerate(sizes)}


def test_any_part_can_be_selected(channel):
    sent = parts()
    for select in (None, *sent):
        _send(sent, channel, {"chunk_size": 1000})
        assert_same(sent.get(select, sent), _receive(channel, {"select": select}))


def test_a_sender_that_fails_among_its_tensors_says_so(channel, monkeypatch):
    def cat(tensors, real=torch.cat):
        if len(tensors[-1]) == 4:
            raise MemoryError("no room")
        return real(tensors)

    monkeypatch.setattr(torch, "cat", cat)
    with pytest.raises(MemoryError):
        _send(parts(), channel, {})
    with pytest.raises(tp.EncodeError, match="no room"):
        _receive(channel, {})


def test_a_provider_of_the_callers_own_is_used(channel, server):
    sent = parts()
    for _ in range(2):
        _send(sent, channel, {"provider": server})
    with pytest.raises(tp.DecodeError, match="pass source="):
        _receive(channel, {})
    assert_same(sent, _receive(channel, {"source": server.url}))
