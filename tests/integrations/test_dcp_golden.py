"""Folders of ranks that earlier releases wrote must open in every later one."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import tensorpost as tp
from tensorpost.integrations.dcp import LoadPlanner, Reader
from tensorpost.testing import assert_same
from tests.integrations.dcp_golden import GOLDEN, KEY, as_version_1_has_it, state
from tests.integrations.dcp_ranks import failure, load, save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

VERSIONS = sorted(folder.name for folder in GOLDEN.iterdir())
each_folder = pytest.mark.parametrize(("name", "key"), [("plain", None), ("signed", KEY)])


@each_folder
@pytest.mark.parametrize("version", VERSIONS)
def test_load_gives_what_was_saved(version, name, key):
    got = tp.load(GOLDEN / version / name, key=key)
    assert got["model"]["embed"] is got["model"]["head"]
    assert_same(as_version_1_has_it() if version == "1" else state(), got)


@each_folder
@pytest.mark.parametrize("version", VERSIONS)
def test_the_reader_fills_a_state(version, name, key):
    target = state(lambda whole, axis: torch.zeros_like(whole))
    target["model"]["embed"].zero_()
    target["optim"]["param_groups"], target["step"] = [{"lr": 9.0}], 0
    reader = Reader(GOLDEN / version / name, key=key)
    dcp.load(target, storage_reader=reader, planner=LoadPlanner())
    assert_same(state(), target)


def test_version_1_cannot_give_a_new_optimizer_its_keys():
    new = {"optim": {"state": {}, "param_groups": [{"lr": 9.0}]}}
    with failure(tp.DecodeError, "get_state_dict"):
        load(new, GOLDEN / "1/plain")
    assert load(new, GOLDEN / "1/plain", allow_partial_load=True)["optim"]["state"] == {}


def test_version_1_notices_a_file_of_another_rank(tmp_path):
    folder = shutil.copytree(GOLDEN / "1/plain", tmp_path / "old")
    first, second, _ = sorted(folder.glob("rank-*"))
    shutil.copy(first, second)
    with pytest.raises(tp.CorruptError, match="another rank or save"):
        tp.load(folder)
    with failure(tp.CorruptError, "another rank or save"):
        load(state(), folder)


def test_a_save_replaces_a_folder_of_version_1(tmp_path):
    folder = shutil.copytree(GOLDEN / "1/plain", tmp_path / "old")
    save({"step": 8}, folder)
    assert tp.load(folder) == {"step": 8} and len(list(folder.glob("rank-*"))) == 1


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_run_resumes(version):
    run = tp.Checkpoints(GOLDEN / version / "run")
    assert (run.steps, run.best_step) == ([1, 2], 1)
    assert_same(state() | {"step": 2}, run.load())
