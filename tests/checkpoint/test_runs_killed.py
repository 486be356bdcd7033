"""A run that is killed at random moments, and damaged, ends bit for bit as an unbroken one."""

import contextlib
import os
import random
import signal
import threading
import warnings

import fsspec
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import tensorpost as tp
from examples.resumable_training import train
from tensorpost.testing import assert_same
from tests.support.forge import flip
from tests.support.processes import command, python, running
from tests.support.ranks import exit_codes, needs_gloo, rank_context, run_ranks
from tests.support.services import s3_server

pytestmark = [needs_gloo, pytest.mark.filterwarnings("ignore:.*is damaged, so")]

STEPS, SAVE_EVERY = 120, 2


class Killer:
    """Kills this process a random while after its third save, so that it always gets further."""

    def __init__(self, seed, longest):
        self.saves, self.delay = 0, random.Random(seed).uniform(0, longest)

    def __call__(self, line):
        self.saves += line.startswith("step")
        if self.saves == 3:
            threading.Timer(self.delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        if self.saves == 6:  # on a fast machine, it must not finish first
            threading.Event().wait()


def damage_the_newest(place, options, seed):
    system, root = fsspec.core.url_to_fs(place, **options or {})
    system.invalidate_cache()
    newest = max(system.glob(f"{root}/step-*/ranks.index")).rpartition("/")[0]
    chance = random.Random(seed)
    for file in system.glob(f"{newest}/{chance.choice(['rank-00000-*', 'ranks.index'])}"):
        data = system.cat_file(file)
        position = chance.randrange(len(data))
        system.pipe_file(file, chance.choice([flip(data, position), data[:position]]))


def until_killed(place, options, seed):
    warnings.simplefilter("ignore")
    train(place, STEPS, SAVE_EVERY, options, Killer(seed, 0.3 if options else 0.03))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["disk", "s3"])
def test_the_example(tmp_path, where):
    unbroken = train(str(tmp_path / "unbroken"), STEPS, STEPS, report=len)
    with s3_server(tmp_path) if where == "s3" else contextlib.nullcontext() as options:
        place = "s3://bucket/run" if options else str(tmp_path / "run")
        for seed in range(3 if options else 6):
            job = rank_context().Process(target=until_killed, args=(place, options, seed))
            job.start()
            job.join(200)
            job.kill()
            assert job.exitcode == -signal.SIGKILL
            if seed % 2 == 0:
                damage_the_newest(place, options, seed)
        lines = []
        assert train(place, STEPS, 20, options, lines.append) == unbroken
        assert lines[0].startswith("resumed") and 3 <= lines[-1].count(",") <= 4


class ShardedTraining:
    """Every rank computes the whole gradient, so the result does not depend on their number."""

    def __init__(self):
        torch.manual_seed(0)
        self.mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        self.weight = self.placed(torch.randn(7, 64)).requires_grad_()
        self.optimizer = torch.optim.Adam([self.weight], lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [5, 20])
        self.step()  # which gives the optimizer sharded moments to load into

    def placed(self, whole, placement=Shard(0)):  # noqa: B008
        return distribute_tensor(whole, self.mesh, [placement], src_data_rank=None)

    def step(self):
        self.weight.grad = self.placed(self.weight.detach().full_tensor() - torch.randn(7, 64))
        self.optimizer.step()
        self.scheduler.step()

    def state(self):
        return {
            "weight": self.weight.detach(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "random": torch.get_rng_state(),
        }


def sharded_job(rank, place, seed, save_every):
    warnings.simplefilter("ignore")
    training, run = ShardedTraining(), tp.Checkpoints(place, keep=3)
    report = Killer(seed, 0.05) if seed is not None and seed % 2 == rank else len
    own = training.state()
    if saved := run.load(into={"weight": own["weight"], "optimizer": own["optimizer"]}):
        training.optimizer.load_state_dict(saved["optimizer"])
        training.scheduler.load_state_dict(saved["scheduler"])
        torch.set_rng_state(saved["random"])
    try:
        while (step := training.scheduler.last_epoch) < 30:
            training.step()
            if (step + 1) % save_every == 0:
                future = run.save(training.state(), step + 1)
                report("step")
    except (RuntimeError, tp.TransferError):  # the other rank is gone
        os._exit(1)
    dist.destroy_process_group()
    future.result()  # a save outlives the job's own group
    os._exit(0)


@pytest.mark.slow
def test_two_ranks_are_killed_and_resume_as_three(tmp_path):
    run_ranks(1, sharded_job, tmp_path / "unbroken", None, 30)
    for seed in range(3):
        assert -signal.SIGKILL in exit_codes(2, sharded_job, tmp_path / "run", seed, 1)
        damage_the_newest(str(tmp_path / "run"), None, seed)
    assert tp.Checkpoints(tmp_path / "run").load()["scheduler"]["last_epoch"] > 2
    run_ranks(3, sharded_job, tmp_path / "run", None, 10)
    assert_same(*(tp.load(tmp_path / name / "step-00000030") for name in ("unbroken", "run")))


BIG = torch.arange(60_000.0).view(6, -1)


def own_state(rank, step):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    rows, copied = (distribute_tensor(BIG * step, mesh, [p]) for p in (Shard(0), Replicate()))
    return {
        "model": {"same": BIG * step, "rows": rows, "copied": copied, "differs": BIG[0] + rank},
        "pair": (rows.clone(), step),
        "position": rank,
        f"only {rank}": [rank],
    }


def save_on_two(rank, place):
    run = tp.Checkpoints(place / "run", keep=2, best="loss")
    for step in (1, 2, 3):
        run.save(own_state(rank, step), step, {"loss": 9 - step if rank == 0 else step})
    assert (run.steps, run.best_step) == ([2, 3], 3)
    got = run.load()
    assert got["position"] == rank and torch.equal(got["model"]["differs"], BIG[0] + rank)
    assert list(got["model"]) == ["same", "rows", "copied", "differs"]

    with pytest.raises(ValueError, match=r"the steps \[4, 5\]"):
        run.save({}, 4 + rank)
    for failing in (0, 1):
        with pytest.raises(tp.EncodeError, match="lock"):
            run.save({"lock": threading.Lock() if rank == failing else None}, 4).result()
    with pytest.raises(FileNotFoundError, match="one shared folder"):
        tp.Checkpoints(place / f"local {rank}").save({}, 1).result()
    with pytest.raises(tp.DecodeError, match="does not match"):
        run.load(into={"model": {"same": torch.ones(1)}} if rank else None)
    if rank:
        tp.Checkpoints(place / "alone", distributed=False).save("mine", 1).result()
    assert run.steps == [2, 3]


def load_on_three(rank, place):
    target, run = own_state(0, 0), tp.Checkpoints(place / "run")
    with pytest.warns(UserWarning, match="step-00000003 .* damaged"):  # which only rank 2 reads
        got = run.load(select=("model", "rows"), into=target["model"]["rows"])
    assert torch.equal(got.full_tensor(), BIG * 2)
    got = run.load(step=2, into={"model": target["model"], "pair": target["pair"]})
    assert torch.equal(target["pair"][0].full_tensor(), BIG * 2)
    assert torch.equal(target["model"]["copied"].to_local(), BIG * 2)
    assert got["position"] == (0, 1, 0)[rank] and got["only 1"] == [1]
    if rank == 2:
        os._exit(0)
    with pytest.raises(tp.TransferError, match="was lost"):
        run.save({}, 9).result()
    os._exit(0)


def test_ranks_share_the_work_keep_their_own_values_and_fail_together(tmp_path):
    run_ranks(2, save_on_two, tmp_path)
    first, second = sorted((tmp_path / "run/step-00000003").glob("rank-*"))
    assert second.stat().st_size < 1.3 * BIG.nbytes < 3 * BIG.nbytes < first.stat().st_size
    whole = tp.load(first.parent)
    assert all(torch.equal(whole["model"][name], BIG * 3) for name in ("same", "rows", "copied"))
    assert whole["position"] == 0 and tp.Checkpoints(tmp_path / "alone").load() == "mine"
    data = second.read_bytes()
    second.write_bytes(flip(data, data.index((BIG[5] * 3).numpy().tobytes())))
    run_ranks(3, load_on_three, tmp_path)


ENDS_WITHOUT_WAITING = """
import sys, torch, torch.distributed as dist, tensorpost as tp
rank, place = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{place}/store", rank=rank, world_size=2)
part = tp.Shard(torch.full((1 << 20,), rank), (2 << 20,), (rank << 20,))
tp.Checkpoints(place).save({"w": part}, step=1)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_the_ranks_finish_their_last_save_at_exit(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with running(command(ENDS_WITHOUT_WAITING, 1, tmp_path)) as second:
        python(ENDS_WITHOUT_WAITING, 0, tmp_path)
        assert second.wait(200) == 0
    assert int(tp.Checkpoints(tmp_path).load()["w"].sum()) == 1 << 20
