"""The staging ring on the CPU, and on a GPU where there is one."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch

import tensorpost as tp
from tensorpost.arrays.staging import SLOT_SIZE, Ring, Timeline
from tensorpost.testing import assert_same


class LateTimeline(Timeline):
    """Like a GPU's stream, it does queued work as late as it may: only when waited for."""

    def __init__(self):
        self.queued, self.ran, self.awaited = [], 0, []

    def mark(self):
        return len(self.queued)

    def side_stream(self, after, tensor):
        self.awaited.append(after)
        return contextlib.nullcontext()

    def wait(self, mark):
        while self.ran < (mark or 0):
            self.queued[self.ran]()
            self.ran += 1


def test_a_slot_is_not_reused_until_its_copy_has_run():
    timeline = LateTimeline()
    data = torch.randint(0, 256, (SLOT_SIZE * 9 + 5,), dtype=torch.uint8)
    device = torch.zeros_like(data)

    def scatter(offset, staged):
        timeline.queued.append(lambda: device[offset : offset + len(staged)].copy_(staged))

    marks = Ring(timeline).write(data.numpy().data, device, "ready", scatter)
    assert timeline.ran == len(marks) - 4, "the last copies overlap what the caller does next"
    timeline.wait(marks[-1])
    assert torch.equal(device, data)
    assert set(timeline.awaited) == {"ready"}


def test_a_read_waits_for_its_copy():
    timeline = LateTimeline()
    device = torch.randint(0, 256, (SLOT_SIZE * 2 + 3,), dtype=torch.uint8)

    def gather(offset, staged):
        timeline.queued.append(lambda: staged.copy_(device[offset : offset + len(staged)]))

    assert Ring(timeline).read(len(device), device, None, gather) == device.numpy().data


def test_a_device_other_than_the_cpu_is_written_through_the_ring(weights):
    got = tp.decode(tp.encode(weights), device="meta")
    assert got["turned"].is_meta
    assert got["turned"].stride() == weights["turned"].stride()
    assert_same(weights["counts"], got["counts"])


def test_a_device_that_is_not_there_is_named():
    with pytest.raises(tp.TensorpostError, match="device='cuda:99' cannot be used"):
        tp.decode(tp.encode(torch.ones(1)), device="cuda:99")


def test_work_on_other_threads_enters_the_callers_cuda_stream(monkeypatch):
    stream, entered = SimpleNamespace(device="cuda:3"), []

    def enter(what):
        entered.append((what, threading.current_thread() is threading.main_thread()))
        return contextlib.nullcontext()

    stand_ins = {"is_initialized": lambda: True, "current_stream": lambda: stream}
    for name, stand_in in {**stand_ins, "device": enter, "stream": enter}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    message = tp.encode(torch.ones(3))
    asyncio.run(tp.decode_async(message))
    list(tp.iter_fetch(tp.decode(message, lazy=True)))
    assert entered == [("cuda:3", False), (stream, False)] * 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
class TestCuda:
    def test_tensors_arrive_on_the_cpu_unless_told_otherwise(self):
        value = torch.randn(3000, 1000)
        message = tp.encode([value.cuda(), value.cuda().t()[::2]])
        assert_same([value, value.t()[::2]], tp.decode(message))
        on_gpu = tp.decode(message, device="cuda")
        assert on_gpu[0].is_cuda
        assert_same([value, value.t()[::2]], on_gpu)

    def test_the_callers_stream_is_waited_for_and_can_use_the_result(self, server):
        with torch.cuda.stream(torch.cuda.Stream()):
            source, target = torch.zeros(2, 4 << 20, device="cuda")
            torch.cuda._sleep(200_000_000)
            source += 7
            message = tp.encode(source, provider=server)
            torch.cuda._sleep(200_000_000)
            target.fill_(-1)
            tp.decode(message, source=server.url, into=target)
            assert bool((target == 7).all())
