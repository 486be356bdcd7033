"""Jobs of several gloo ranks on loopback. They fork from one process that has imported torch."""

import multiprocessing
import os
import sys
import tempfile
from datetime import timedelta
from multiprocessing.connection import wait

import pytest

needs_gloo = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def _rank(function, rank, count, store, arguments):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=count, rank=rank
    )
    function(rank, *arguments)
    dist.barrier()
    dist.destroy_process_group()


def rank_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch.distributed.fsdp", "torch.distributed.checkpoint", "torch._dynamo", "pytest"]
    )
    return context


def exit_codes(count, function, *arguments):
    """Call `function(rank, *arguments)` on each rank, and wait for all of them to end."""
    context = rank_context()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_rank, args=(function, rank, count, f"{folder}/s", arguments))
            for rank in range(count)
        ]
        try:
            for rank in ranks:
                rank.start()
            while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
                assert wait(running, 280), "the ranks hang"
            return [rank.exitcode for rank in ranks]
        finally:
            for rank in ranks:
                if rank.is_alive():
                    rank.kill()


def run_ranks(count, function, *arguments):
    assert exit_codes(count, function, *arguments) == [0] * count
