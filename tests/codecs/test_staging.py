"""The staging ring on the CPU, and on a GPU where there is one."""

import asyncio
import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import tensorpost as tp
from tensorpost.arrays.staging import SLOT_SIZE, CudaTimeline, Ring, Timeline, ring_for
from tensorpost.testing import assert_same
from tests.support.processes import python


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
    message = tp.encode(torch.ones(1 << 20))  # a small one would be decoded in the loop itself
    asyncio.run(tp.decode_async(message))
    list(tp.iter_fetch(tp.decode(message, lazy=True)))
    assert entered == [("cuda:3", False), (stream, False)] * 2


def test_no_copy_stays_queued_after_a_write_that_failed():
    timeline = LateTimeline()

    def scatter(offset, staged):
        timeline.queued.append(lambda: None)
        if offset:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Ring(timeline).write(bytes(2 * SLOT_SIZE), None, None, scatter)
    assert timeline.ran == len(timeline.queued) == 2


def test_a_ring_that_lost_its_slots_makes_new_ones():
    ring = Ring(Timeline())
    while not ring._slots.empty():
        ring._slots.get()
    assert ring.read(3, None, None, lambda offset, staged: staged.fill_(7)) == bytes([7] * 3)


def test_mps_is_driven_by_one_thread_at_a_time():
    inside, crowds = [], []

    def copy(offset, staged):
        inside.append(offset)
        time.sleep(0.01)
        crowds.append(len(inside))
        inside.pop()

    def work(turn):
        ring = ring_for(torch.device("mps", 0))
        return ring.write(b"x", None, None, copy) if turn % 2 else ring.read(1, None, None, copy)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))
    assert crowds == [1] * 8


class FakeCuda(threading.local):
    """Each thread starts on GPU 0, and any call opens a context on its current device.

    It is also every stream, event and tensor. `stream` follows torch's `StreamContext`.
    """

    current = 0

    def __init__(self, contexts):
        self.contexts = contexts

    def call(self, *_):
        self.contexts.add(self.current)
        return self

    current_stream = record_event = wait_event = record_stream = synchronize = call

    @contextlib.contextmanager
    def device(self, device):
        earlier, self.current = self.current, device.index
        yield
        self.current = earlier

    @contextlib.contextmanager
    def stream(self, stream):
        with self.device(torch.device("cuda", 1)):
            yield
        self.call()


def test_a_new_thread_opens_no_context_on_gpu_0(monkeypatch):
    cuda, empty = FakeCuda(set()), torch.empty

    def pinned(size, pin_memory, **options):
        assert pin_memory and cuda.call()
        return empty(size, **options)

    def work():
        ring = Ring(CudaTimeline(torch.device("cuda", 1)))
        ready = ring.timeline.mark()
        ring.read(9, cuda, ready, cuda.call)
        ring.timeline.wait(*ring.write(bytes(9), cuda, ready, cuda.call))

    monkeypatch.setattr(FakeCuda, "Stream", FakeCuda.call, raising=False)
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch, "empty", pinned)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert cuda.contexts == {1}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_never_frees_its_parents_buffers():
    said = python("""
        import gc, os, torch, tensorpost as tp
        from tensorpost.arrays.staging import ring_for

        class Pinned:
            def __del__(self, parent=os.getpid(), getpid=os.getpid, abort=os.abort):
                if getpid() != parent:
                    abort()

        strided = torch.ones(8)[::2]
        ring_for(strided.device).timeline.memory = Pinned()
        if os.fork() == 0:
            gc.collect()
            assert tp.decode(tp.encode(strided)).sum() == 4
            raise SystemExit(0)
        print(os.wait()[1])
    """)
    assert said == "0"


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
