"""What each rank runs for `checks.two_ranks_exchange_tensors`."""

import sys

import torch
import torch.distributed as dist

from tensorpost.integrations import _channel
from tensorpost.integrations.distributed import broadcast, gather, recv, send
from tensorpost.testing import assert_same
from tests.gpu.checks import blank, on_cpu, sample


def exchange(rank, device):
    value = sample(device)
    target = blank(value)
    version = target["dense"]._version
    broadcast(value, into=target)
    if rank:
        assert_same(on_cpu(value), on_cpu(target))
        assert target["dense"]._version > version, "autograd was not told of the write"
    with torch.inference_mode():
        got = broadcast(value, device=device)
    assert not got["dense"].is_inference()
    assert_same(on_cpu(value), on_cpu(got))
    if rank:
        assert_same(on_cpu(value), on_cpu(recv(0)))
    else:
        send(value, 1)
    gathered = gather(torch.full((3,), rank, device=device))
    assert rank or [int(tensor[0]) for tensor in gathered] == [0, 1]


if __name__ == "__main__":
    kind, store, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    if kind == "cuda":
        torch.cuda.set_device(rank)
    else:  # the path that keeps tensors on the device, with the CPU as that device
        _channel.placement = lambda group: (torch.device("cpu"), True)
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=2)
    exchange(rank, kind)
    dist.barrier()
    dist.destroy_process_group()
