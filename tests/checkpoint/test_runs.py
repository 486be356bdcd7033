"""`Checkpoints` in one process."""

import dataclasses
import math
import shutil
import threading

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.checkpoint.ranks import RankCommit
from tensorpost.errors import ConflictError
from tensorpost.testing import assert_same
from tests.support.forge import flip
from tests.support.processes import free_port, python
from tests.support.services import s3_server

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def state(step):
    return {"w": np.full(3000, float(step)), "step": step}


def saved(place, steps, losses=None, **options):
    run = tp.Checkpoints(place, **options)
    for position, step in enumerate(steps):
        run.save(state(step), step, losses and {"loss": losses[position]}).result()
    return run


def folders(place):
    return sorted(path.name.removeprefix("step-").lstrip("0") for path in place.iterdir())


def damage(place, step, name="rank-*", change=lambda data: flip(data, -9)):
    (file,) = (place / f"step-{step:08}").glob(name)
    file.unlink() if change is None else file.write_bytes(change(file.read_bytes()))


def test_a_new_run_has_nothing_and_makes_nothing(tmp_path):
    run = tp.Checkpoints(tmp_path / "new", best="loss")
    assert (run.load(), run.steps, run.best_step) == (None, [], None)
    assert not (tmp_path / "new").exists() and "new" in repr(run)
    with pytest.raises(FileNotFoundError, match="has no step 5"):
        run.load(step=5)


def test_the_newest_and_the_best_are_kept_across_restarts(tmp_path):
    run = saved(tmp_path, [0, 9, 10], [3, 1, math.nan], keep=2, best="loss")
    assert (run.steps, run.best_step) == ([9, 10], 9)
    run = saved(tmp_path, [20, 30, 10**9], [1, 2, math.inf], keep=2, best="loss")
    assert (run.steps, run.best_step) == ([9, 30, 10**9], 9) and len(folders(tmp_path)) == 3
    assert_same(state(10**9), run.load())
    assert_same(state(9), run.load(step=run.best_step))
    assert_same(state(30), tp.load(tmp_path / "step-00000030"))
    forgetful = saved(tmp_path, [10**9 + 1], keep=1)
    assert (forgetful.steps, forgetful.best_step) == ([9, 10**9 + 1], 9)
    assert saved(tmp_path, [10**9 + 2], [0.5], keep=1, best="loss").steps == [10**9 + 2]


def test_the_best_may_be_the_highest_and_is_never_nan(tmp_path):
    run = saved(tmp_path, [1], [math.nan], keep=1, best="loss", mode="max")
    assert run.best_step is None
    for step, loss in [(2, torch.tensor(2.0, requires_grad=True)), (3, np.float32(1))]:
        run.save(state(step), np.int64(step), {"loss": loss})
    assert (run.steps, run.best_step, tp.Checkpoints(tmp_path).best_step) == ([2, 3], 2, 2)
    with pytest.warns(UserWarning, match="lack 'loss'"):
        run.save(state(4), 4, {"los": 9}).result()


def test_the_state_may_change_at_once_and_old_steps_stay_until_the_commit(tmp_path, monkeypatch):
    run, go, finish = saved(tmp_path, [1], keep=1), threading.Event(), RankCommit.finish
    monkeypatch.setattr(RankCommit, "finish", lambda *given: go.wait(60) and finish(*given))
    value = state(2)
    future = run.save(value, 2)
    value["w"][:] = -1
    assert tp.Checkpoints(tmp_path).load()["step"] == 1 and not future.done()
    go.set()
    assert_same(state(2), run.load())
    assert folders(tmp_path) == ["2"]


@pytest.mark.parametrize("call", [lambda r: r.save(1, 9), lambda r: r.load(), lambda r: r.steps])
def test_a_failure_is_raised_once_by_the_next_call(tmp_path, call):
    run = saved(tmp_path, [1], keep=1)
    (tmp_path / "step-00000002").write_text("in the way")
    run.save(state(2), 2)
    with pytest.raises(tp.TransferError, match="step-00000002"):
        call(run)
    with pytest.raises(tp.TransferError):
        run.save(state(2), 2).result()
    assert run.steps == [1]


def test_the_last_save_ends_before_the_process_does(tmp_path):
    code = "import sys, tensorpost as tp; tp.Checkpoints(sys.argv[1]).save({'a': 1}, step=3)"
    python(code, tmp_path, torch=False)
    assert tp.Checkpoints(tmp_path).load() == {"a": 1}


def test_into_fills_the_model_and_returns_the_rest(tmp_path):
    trained, new = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    run = tp.Checkpoints(tmp_path)
    run.save({"model": trained.state_dict(), "moments": {0: torch.ones(2)}, "step": 4}, 4)
    got = run.load(into={"model": new})
    assert_same(trained.state_dict(), new.state_dict())
    assert_same(({0: torch.ones(2)}, 4), (got["moments"], got["step"]))
    with pytest.raises(tp.DecodeError, match="does not match"):
        run.load(into={"model": torch.nn.Linear(2, 2)})
    run.save(trained.state_dict(), 5, dtype=torch.bfloat16)
    run.load(into=new, cast=True)
    assert torch.equal(new.weight, trained.weight.bfloat16().float())


@pytest.mark.parametrize("name", ["rank-*", "ranks.index"])
@pytest.mark.parametrize(
    "change",
    [lambda d: flip(d, -9), lambda d: flip(d, 40), lambda d: d[:-1], lambda d: b"", None],
    ids=["end", "start", "cut", "empty", "missing"],
)
def test_a_damaged_step_is_passed_over_and_then_replaced(tmp_path, name, change):
    saved(tmp_path, [1, 2], [2, 1], keep=2, best="loss")
    damage(tmp_path, 2, name, change)
    run, target = tp.Checkpoints(tmp_path, keep=2, best="loss"), state(0)
    with pytest.raises(tp.CorruptError, match="step 2 is damaged"):
        run.load(step=2)
    with pytest.warns(UserWarning, match="step-00000002 .* damaged, so step-00000001"):
        assert run.load(into={"w": target["w"]})["step"] == 1
    assert (target["w"] == 1).all() and (run.steps, run.best_step) == ([1], 1)
    run.save(state(2), 2)
    assert run.load()["step"] == 2 and folders(tmp_path) == ["1", "2"]


def test_a_damaged_step_does_not_count_as_kept(tmp_path):
    saved(tmp_path, [1, 2])
    damage(tmp_path, 2, change=lambda data: data[:100])
    assert saved(tmp_path, [3], keep=2).steps == [1, 3]
    assert saved(tmp_path, [4], keep=2).steps == [3, 4] and folders(tmp_path) == ["3", "4"]


def test_a_loose_target_gets_nothing_of_a_damaged_step(tmp_path):
    run = saved(tmp_path, [1])
    run.save({"added": np.ones(600_000), **state(2)}, 2).result()
    damage(tmp_path, 2)
    target = {"added": np.zeros(600_000), "w": np.zeros(3000)}
    with pytest.warns(UserWarning):
        run.load(into=target, strict=False)
    assert not target["added"].any() and (target["w"] == 1).all()


def test_a_run_that_cannot_be_read_is_never_taken_for_a_new_one(tmp_path, registry):
    saved(tmp_path / "lost", [1, 2])
    damage(tmp_path / "lost", 1)
    damage(tmp_path / "lost", 2, "ranks.index", None)
    with pytest.raises(tp.CorruptError, match="every checkpoint"):
        tp.Checkpoints(tmp_path / "lost").load()

    signed = saved(tmp_path / "signed", [1, 2], key=bytes(16))
    for key in (None, b"x" * 16):
        with pytest.raises(tp.DecodeError, match="key"):
            tp.Checkpoints(tmp_path / "signed", key=key).load()
    assert signed.load()["step"] == 2

    position = registry.register(dataclasses.make_dataclass("Position", ["row"]))
    saved(tmp_path / "typed", [1], registry=registry).save(position(3), 2).result()
    with pytest.raises(tp.UnknownTypeError):
        tp.Checkpoints(tmp_path / "typed").load()

    (tmp_path / "file").write_text("")
    with pytest.raises(tp.TransferError):
        tp.Checkpoints(tmp_path / "file").load()


@pytest.mark.parametrize("keep", [None, 3])
def test_the_remains_of_a_killed_save_are_ignored_and_then_removed(tmp_path, keep):
    saved(tmp_path / "other", [2])
    ignore = shutil.ignore_patterns("ranks.index", ".metadata")
    shutil.copytree(tmp_path / "other", tmp_path / "run", ignore=ignore)
    assert tp.Checkpoints(tmp_path / "run").load() is None
    assert saved(tmp_path / "run", [1], keep=keep).load()["step"] == 1
    saved(tmp_path / "run", [3], keep=keep)
    assert folders(tmp_path / "run") == ["1", "3"]


def test_going_back_sets_the_later_steps_aside_for_good(tmp_path):
    saved(tmp_path, [10, 20, 30], [3, 2, 1], best="loss")
    run = tp.Checkpoints(tmp_path, keep=2, best="loss")
    assert run.load(step=10)["step"] == 10 and run.steps == [10, 20, 30]
    with pytest.warns(UserWarning, match="set aside step-00000020, step-00000030"):
        run.save({"step": "new 20"}, 20, {"loss": 5}).result()
    assert tp.Checkpoints(tmp_path).load() == {"step": "new 20"}
    assert (run.steps, run.best_step, run.load(step=30)["step"]) == ([10, 20], 10, 30)
    run = saved(tmp_path, [30, 40, 50], keep=2)
    assert run.steps == [10, 40, 50] and folders(tmp_path) == ["10", "20", "30", "40", "50"]
    assert_same(state(20), tp.load(tmp_path / "step-00000020"))
    for step in run.steps:
        shutil.rmtree(tmp_path / f"step-{step:08}")
    with pytest.raises(FileNotFoundError, match="set aside"):
        run.load()


def test_a_step_is_replaced_only_by_the_run_that_stands_on_it(tmp_path):
    assert saved(tmp_path, [5, 5]).steps == [5] and folders(tmp_path) == ["5"]
    resumed = tp.Checkpoints(tmp_path)
    resumed.save(resumed.load(), 5).result()
    assert folders(tmp_path) == ["5"]
    with pytest.warns(UserWarning, match="set aside"):
        assert saved(tmp_path, [5]).steps == [5] and folders(tmp_path) == ["5", "5-2"]


def test_of_two_jobs_that_save_one_step_the_loser_is_told(tmp_path, monkeypatch):
    finish = RankCommit.finish

    def after_a_rival(commit, index):
        monkeypatch.undo()
        python("import sys, tensorpost as t; t.Checkpoints(sys.argv[1]).save(7, 1)", tmp_path)
        finish(commit, index)

    monkeypatch.setattr(RankCommit, "finish", after_a_rival)
    with pytest.raises(ConflictError):
        saved(tmp_path, [1])
    assert tp.Checkpoints(tmp_path).load() == 7 and len(list(tmp_path.glob("*/rank-*"))) == 1


def test_files_that_are_not_ours_are_never_removed(tmp_path):
    run = saved(tmp_path, [1], keep=1)
    theirs = ["log.txt", "step-00000001/config.json", "step-2/ranks.index", "step-00000000/a"]
    theirs += ["step-00000002/.metadata", "step-00000002/__0_0.distcp"]
    for name in theirs:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    for step in (2, 3):
        run.save(state(step), step)
    assert run.steps == [3] and all((tmp_path / name).read_text() == "mine" for name in theirs)
    assert [file.name for file in (tmp_path / "step-00000001").iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda p: tp.Checkpoints(p, keep=0), "keep must"),
        (lambda p: tp.Checkpoints(p, best=True), "best must"),
        (lambda p: tp.Checkpoints(p, mode="high"), "mode must"),
        (lambda p: tp.Checkpoints(p, distributed="no"), "distributed must"),
        (lambda p: tp.Checkpoints(p, kep=3), "no option kep"),
        (lambda p: tp.Checkpoints(p).save(1, -1), "step must"),
        (lambda p: tp.Checkpoints(p).save(1, True), "step must"),
        (lambda p: tp.Checkpoints(p).save(1, 1, key=bytes(16)), "one key"),
        (lambda p: tp.Checkpoints(p).load("best"), "step must"),
        (lambda p: tp.Checkpoints(p).save(1, 1, 0.4), "metrics must"),
        (lambda p: tp.Checkpoints(p).save(1, 1, {"loss": "0.4"}), "single numbers"),
        (lambda p: tp.Checkpoints(p).save(1, 1, {"loss": torch.ones(2)}), "single numbers"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(tmp_path, make, problem):
    with pytest.raises(ValueError, match=problem):
        make(tmp_path)
    assert not folders(tmp_path)


def test_a_lone_process_gets_its_shards_back(tmp_path):
    run = tp.Checkpoints(tmp_path)
    run.save(tp.Shard(np.ones(2), (4,), (2,)), 1)
    assert run.load().offset == (2,)
    run.save(tp.Shard(np.ones(2), (2,), (0,)), 2)
    assert_same(np.ones(2), run.load())


def test_a_state_that_cannot_be_saved_is_refused_at_once(tmp_path):
    with pytest.raises(tp.EncodeError):
        tp.Checkpoints(tmp_path).save({"lock": threading.Lock()}, 1)


@pytest.mark.slow
def test_a_bucket(tmp_path):
    with s3_server(tmp_path) as s3:
        assert tp.Checkpoints("s3://bucket/run", storage_options=s3).load() is None
        saved("s3://bucket/run/", [1, 2, 3], [1, 2, 3], keep=1, best="loss", storage_options=s3)
        run = tp.Checkpoints("s3://bucket/run", storage_options=s3)
        assert (run.steps, run.best_step, run.load()["step"]) == ([1, 3], 1, 3)
        assert_same(state(1), tp.load("s3://bucket/run/step-00000001", storage_options=s3))
        once = {"config_kwargs": {"retries": {"max_attempts": 0}}}
        for place, options in [
            ("s3://no-such-bucket/run", s3),
            ("s3://bucket/run", s3 | {"secret": "wrong"}),
            ("s3://bucket/run", s3 | once | {"endpoint_url": f"http://127.0.0.1:{free_port()}"}),
        ]:
            with pytest.raises(tp.TransferError):
                tp.Checkpoints(place, storage_options=options).load()
