"""What the ranks run, for test_dcp.py."""

import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import init_from_local_shards
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import tensorpost as tp
from tensorpost.integrations.dcp import LoadPlanner, Reader, SavePlanner, Writer
from tensorpost.testing import assert_same
from tests.support.forge import flip

GRID = torch.arange(35.0).view(5, 7)


class Job:
    """Its tensors do not divide by three, and two are tied. One rank has no part of the gate."""

    def __init__(self, seed, sharded=True):
        torch.manual_seed(seed)
        layers = {
            "embed": torch.nn.Embedding(50, 16),
            "gate": torch.nn.Linear(16, 2),
            "up": torch.nn.Linear(2, 16),
            "head": torch.nn.Linear(16, 50, bias=False),
        }
        layers["head"].weight = layers["embed"].weight
        self.model = torch.nn.Sequential()
        for name, layer in layers.items():
            self.model.add_module(name, layer)
        if sharded:
            fully_shard(self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01 + seed)

    def step(self):
        self.model(torch.arange(50)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_dict(self, **options):
        pair = get_state_dict(self.model, self.optimizer, options=StateDictOptions(**options))
        return {"model": dict(pair[0]), "optim": pair[1]}

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )


def save(state, path, **options):
    return dcp.save(state, storage_writer=Writer(path), planner=SavePlanner(), **options)


def load(state, path, **options):
    dcp.load(state, storage_reader=Reader(path), planner=LoadPlanner(**options))
    return state


def failure(kind, match):
    def check(error):
        return any(isinstance(e, kind) and match in str(e) for e, _ in error.failures.values())

    return pytest.raises(dcp.CheckpointException, check=check)


def placed(whole, axis):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(whole, mesh, [Shard(axis)], src_data_rank=None)


def in_several_shards(whole):
    """A ShardedTensor, as FSDP1 gives it, in which the ranks take the columns in turns."""
    rank, count = dist.get_rank(), dist.get_world_size()
    own = [
        LocalShard.from_tensor_and_offsets(whole[:, n : n + 1].clone(), [0, n], rank)
        for n in range(rank, whole.shape[1], count)
    ]
    return init_from_local_shards(own, *whole.shape)


def train_and_save(rank, folder):
    job = Job(0)
    state = {"job": job, "grid": placed(GRID, 1), f"own{rank}": {"seen": [rank, "files"]}}
    for _ in range(2):  # the second save replaces the first, with the plans of the first
        job.step()
        planner = SavePlanner(enable_plan_caching=True)
        dcp.save(state, storage_writer=Writer(folder / "ckpt"), planner=planner)
    whole = job.state_dict(full_state_dict=True)
    if rank == 0:
        tp.save(whole, folder / "expected")
        shutil.copytree(folder / "ckpt", folder / "killed")
    tp.Checkpoints(folder / "run").save(job.state_dict(), step=2).result()
    save({"grid": in_several_shards(GRID)}, folder / "legacy")
    group = dist.new_group()
    saved = dcp.async_save(
        state, storage_writer=Writer(folder / "async"), planner=SavePlanner(), process_group=group
    )
    job.step()
    saved.result()

    replica = Job(0, sharded=False).model.state_dict()
    save(replica | {"rows": list(GRID)}, folder / "replicas")
    dcp.save(replica | {"rows": list(GRID)}, storage_writer=Writer(folder / "stock planner"))
    with failure(tp.TransferError, "one shared folder"):
        save(state, folder / f"local{rank}")
    with failure(tp.EncodeError, "one rank's part"):
        save({"pair": (placed(GRID, 0), 1)}, folder / "refused")
    with pytest.raises(ValueError, match="use_collectives"):
        save(state, folder / "ckpt", use_collectives=False)

    if rank == 1:  # with its file written, but not yet renamed
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        save(state, folder / "killed")
    os._exit(0)


def resume(rank, folder):
    expected = tp.load(folder / "expected")
    alone = Job(2, sharded=False)
    alone.load_state_dict(tp.load(folder / "ckpt", select="job"))
    alone.step()
    for name in ("ckpt", "async", "killed"):
        job = Job(1)
        state = {"job": job, "grid": placed(GRID * 0, 0), "own2": {"seen": None}}
        load(state, folder / name)
        assert_same(expected, job.state_dict(full_state_dict=True))
        assert torch.equal(state["grid"].full_tensor(), GRID)
        assert state["own2"] == {"seen": [2, "files"]}
        job.step()
        assert_same(
            dict(alone.state_dict()["model"]), job.state_dict(full_state_dict=True)["model"]
        )

    with failure(tp.DecodeError, "get_state_dict"):
        load({"grid": None}, folder / "ckpt")
    assert load({"grid": None}, folder / "ckpt", allow_partial_load=True) == {"grid": None}

    job, run = Job(1), tp.Checkpoints(folder / "run")
    job.load_state_dict(run.load(into=job.state_dict()))
    assert_same(expected, job.state_dict(full_state_dict=True))

    halves = {"grid": in_several_shards(GRID * 0)}
    load(halves, folder / "legacy")
    assert_same(
        *([s.tensor for s in t.local_shards()] for t in (in_several_shards(GRID), halves["grid"]))
    )
    assert torch.equal(tp.load(folder / "legacy")["grid"], GRID)

    job = Job(1)
    tp.load(folder / "ckpt", select=("job", "model"), into=job.model)  # with no collective
    assert_same(expected["model"], job.state_dict(full_state_dict=True)["model"])
    with failure(tp.TransferError, "different saves"):
        load({"job": job}, folder / ("ckpt", "async")[rank])
    if rank == 0:
        shutil.copytree(folder / "ckpt", folder / "damaged")
        (file,) = (folder / "damaged").glob("rank-00002-*")
        file.write_bytes(flip(file.read_bytes(), -5))
    dist.barrier()
    with failure(tp.CorruptError, "does not match its digest"):
        load({"job": job}, folder / "damaged")
