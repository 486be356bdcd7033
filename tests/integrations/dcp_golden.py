"""The states in `tests/golden/ranks`, and how they were written. The files are never rewritten.

Version 1 was written by release 0.2.0. For a new version, run this module with its number.
"""

import sys
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorpost as tp
from tensorpost.integrations.dcp import SavePlanner, Writer
from tests.support.ranks import run_ranks

GOLDEN = Path(__file__).parents[1] / "golden/ranks"
KEY = bytes(range(16))


def state(cut=lambda whole, axis: whole):
    tied = torch.arange(6.0).bfloat16()
    model = OrderedDict(
        rows=cut(torch.arange(35.0).view(7, 5), 0),
        columns=cut(torch.arange(8).view(4, 2), 1),  # the last of three ranks has none of it
        embed=tied,
        head=tied,
    )
    model._metadata = {"": {"version": 1}}
    return {
        "model": model,
        "optim": {
            "state": {0: {"step": torch.tensor(3.0), "exp_avg": cut(torch.ones(7, 5), 0)}},
            "param_groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": [0]}],
        },
        "milestones": Counter({30: 1}),
        "seen": [{}, {"array": np.arange(3)}, {}],
        "sparse": torch.eye(3).to_sparse(),
        "nothing": {},
        "step": 7,
    }


def as_version_1_has_it():
    """It kept no types of keys or dicts, and of the empty dicts only those inside a list."""
    value = state()
    value["model"], value["milestones"] = dict(value["model"]), {"30": 1}
    value["optim"]["state"] = {"0": value["optim"]["state"][0]}
    del value["nothing"], value["seen"][2]
    return value


def _write(rank, folder, version):
    mesh = init_device_mesh("cpu", (3,))
    value = state(lambda t, axis: distribute_tensor(t, mesh, [Shard(axis)], src_data_rank=None))
    for name, key in (("plain", None), ("signed", KEY)):
        dcp.save(value, storage_writer=Writer(folder / name, key=key), planner=SavePlanner())
    if version > 1:
        run = tp.Checkpoints(folder / "run", best="loss", mode="max")
        for step in (1, 2):
            run.save(value | {"step": step}, step, {"loss": 1 / step}).result()


if __name__ == "__main__":
    from tests.integrations.dcp_golden import _write as importable

    target = GOLDEN / sys.argv[1]
    target.mkdir(parents=True)
    run_ranks(3, importable, target, int(sys.argv[1]))
