"""What each rank runs for `checks.two_ranks_exchange_and_save_tensors`."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorpost as tp
from tensorpost.integrations import _channel
from tensorpost.integrations.dcp import LoadPlanner, Reader, SavePlanner, Writer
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


def checkpoint(rank, device, folder):
    """Ranks save rows and load columns, with `Checkpoints` and with DCP."""
    mesh, whole = init_device_mesh(device, (2,)), sample(device)["dense"][:301]
    rows = {"w": distribute_tensor(whole, mesh, [Shard(0)]), "same": whole}
    run = tp.Checkpoints(f"{folder}/run")
    run.save(rows, step=1)
    dcp.save(rows, storage_writer=Writer(f"{folder}/dcp"), planner=SavePlanner())
    for load in (
        lambda state: run.load(into=state),
        lambda state: dcp.load(
            state, storage_reader=Reader(f"{folder}/dcp"), planner=LoadPlanner()
        ),
    ):
        columns = {"w": distribute_tensor(whole * 0, mesh, [Shard(1)]), "same": whole * 0}
        load(columns)
        assert torch.equal(columns["w"].to_local(), whole.chunk(2, 1)[rank])
        assert torch.equal(columns["same"], whole)


if __name__ == "__main__":
    kind, store, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    if kind == "cuda":
        torch.cuda.set_device(rank)
    else:  # the path that keeps tensors on the device, with the CPU as that device
        _channel.placement = lambda group: (torch.device("cpu"), True)
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=2)
    exchange(rank, kind)
    checkpoint(rank, kind, os.path.dirname(store))
    dist.barrier()
    dist.destroy_process_group()
