"""What must hold on a GPU. Each check takes a device, and needs nothing but torch and the package.

`python run.py gpu` runs them without pytest. `test_checks.py` runs them on the CPU too, so that the
checks themselves stay in working order.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import tensorpost as tp
from tensorpost.testing import assert_same

ROOT = Path(__file__).parents[2]


class SkippedError(Exception):
    """This machine cannot run the check."""


def sample(device):
    dense = torch.randn(3000, 1500, generator=torch.Generator().manual_seed(0)).to(device)
    return {"dense": dense, "strided": (-dense).t()[::2], "half": dense[:99].bfloat16()}


def on_cpu(value):
    return {name: tensor.cpu().contiguous() for name, tensor in value.items()}


def blank(value):
    return {name: torch.zeros_like(tensor) for name, tensor in value.items()}


def tensors_arrive_on_the_cpu_unless_told_otherwise(device):
    value = sample(device)
    message = tp.encode(value)
    for given, wanted in [(None, "cpu"), (device, torch.device(device).type)]:
        got = tp.decode(message, device=given)
        assert {tensor.device.type for tensor in got.values()} == {wanted}
        assert_same(on_cpu(value), on_cpu(got))


def a_target_is_filled_over_http_and_patched_in_place(device):
    old = sample(device)
    target, new = blank(old), {name: tensor.clone() for name, tensor in old.items()}
    for tensor in new.values():
        tensor[::7, ::5] += 1
    with tp.serve() as server:
        tp.decode(tp.encode(old, provider=server), source=server.url, into=target)
        assert_same(on_cpu(old), on_cpu(target))
        delta = tp.encode(new, base=old, provider=server)
        tp.decode(delta, source=server.url, base=target, into=target)
    assert_same(on_cpu(new), on_cpu(target))


def device_memory_moves_without_the_host(device):
    """NCCL's part of the core, on one GPU."""
    addresses = []

    class Direct(tp.MemoryProvider):
        tensor_device = device

        def offer_tensors(self, ref, tensors, receivers):
            self.body = torch.cat(tensors)

        def read_tensor(self, ref, start, tensor):
            addresses.append(tensor.data_ptr())
            tensor.copy_(self.body[start : start + len(tensor)])

    value, direct = sample(device), Direct()
    message, target = tp.encode(value, provider=direct), blank(value)
    tp.decode(message, source=direct, into=target)
    assert addresses == [target["dense"].data_ptr(), target["half"].data_ptr()]
    assert_same(on_cpu(value), on_cpu(target))
    assert_same(on_cpu(value), tp.decode(message, source=direct))


def the_callers_stream_is_waited_for(device):
    """Also when the call runs on another thread."""
    is_cuda = torch.device(device).type == "cuda"
    delay = (lambda: torch.cuda._sleep(200_000_000)) if is_cuda else (lambda: None)
    stream = torch.cuda.stream(torch.cuda.Stream(device)) if is_cuda else contextlib.nullcontext()
    with tp.serve() as server, stream:
        source, target = torch.zeros(2, 4 << 20, device=device)
        delay()
        source += 7
        message = asyncio.run(tp.encode_async(source, provider=server))
        delay()
        target.fill_(-1)
        asyncio.run(tp.decode_async(message, source=server.url, into=target))
        assert bool((target == 7).all())


def a_forked_data_loader_works_after_a_transfer(device):
    if not hasattr(os, "fork"):
        raise SkippedError("this system cannot fork")
    tp.decode(tp.encode(sample(device)), device=device)
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    assert [int(batch) for batch in loader] == [0, 1, 2, 3]


def no_context_is_opened_on_another_gpu(device):
    if torch.device(device).type != "cuda" or torch.cuda.device_count() < 2:
        raise SkippedError("it needs two GPUs")
    code = (
        "import torch; from tests.gpu import checks; "
        "torch.cuda.set_device(1); "
        "checks.a_target_is_filled_over_http_and_patched_in_place('cuda:1'); "
        "assert not torch._C._cuda_hasPrimaryContext(0)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=280)


def two_ranks_exchange_and_save_tensors(device):
    """Over NCCL, or gloo on the CPU."""
    kind = torch.device(device).type
    if sys.platform != "linux" or (kind == "cuda" and torch.cuda.device_count() < 2):
        raise SkippedError("NCCL needs Linux, and a GPU for each of two ranks")
    settings = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        program = [sys.executable, "-m", "tests.gpu.ranks", kind, f"{folder}/store"]
        ranks = [subprocess.Popen([*program, rank], cwd=ROOT, env=settings) for rank in "01"]
        try:
            deadline = time.monotonic() + 280
            while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
                assert time.monotonic() < deadline, "the ranks hang"
                time.sleep(0.1)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
    assert codes == [0, 0]


CHECKS = [
    tensors_arrive_on_the_cpu_unless_told_otherwise,
    a_target_is_filled_over_http_and_patched_in_place,
    device_memory_moves_without_the_host,
    the_callers_stream_is_waited_for,
    a_forked_data_loader_works_after_a_transfer,
    no_context_is_opened_on_another_gpu,
    two_ranks_exchange_and_save_tensors,
]
