import dataclasses
import os
import shutil
import signal
from collections import Counter
from functools import reduce

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import tensorpost as tp
from tensorpost.errors import ConflictError
from tensorpost.integrations.dcp import LoadPlanner, Reader, SavePlanner, Writer
from tensorpost.storage.opening import open_folder
from tensorpost.testing import assert_same
from tests.cli.test_commands import run, run_json
from tests.integrations import dcp_ranks
from tests.integrations.dcp_ranks import GRID, Job, failure, load, save
from tests.integrations.test_dcp_values import Wrapped
from tests.support.forge import flip
from tests.support.frameworks import needs_recent_torch
from tests.support.ranks import exit_codes, needs_gloo, run_ranks
from tests.support.services import s3_server

pytestmark = [
    needs_gloo,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The checkpoints of three ranks, one of which is killed in their last save."""
    needs_recent_torch("FSDP2 on the CPU")
    folder = tmp_path_factory.mktemp("dcp")
    assert exit_codes(3, dcp_ranks.train_and_save, folder) == [0, -signal.SIGKILL, 0]
    return folder


@pytest.fixture
def copied(saved, tmp_path):
    return shutil.copytree(saved / "ckpt", tmp_path / "ckpt")


def test_three_ranks_save_and_two_resume_exactly(saved):
    run_ranks(2, dcp_ranks.resume, saved)


def test_each_rank_has_one_safetensors_file_and_nothing_is_pickled(saved):
    _, *files, index = sorted((saved / "ckpt").iterdir())
    assert [file.name[:19] for file in files] == [f"rank-0000{r}-of-00003" for r in range(3)]
    assert safetensors.torch.load_file(index) == {}
    parts = [safetensors.torch.load_file(file)["grid"] for file in files]
    assert torch.equal(torch.cat(parts, 1), GRID)
    assert not any(run_json("inspect", file)[1]["pickle"] for file in (*files, saved / "ckpt"))


@pytest.mark.parametrize("way", ["copy", "mmap", "lazy"])
def test_one_process_loads_whole_tensors(saved, way):
    got = tp.load(saved / "ckpt", **{way: True})
    if way == "lazy":
        assert torch.equal(got["grid"][1:3, 2:], GRID[1:3, 2:])
        assert torch.equal(tp.decode(tp.encode(got["grid"])), GRID)
    got = tp.fetch(got)
    assert_same(tp.load(saved / "expected"), got["job"])
    assert (
        len({got["job"]["model"][f"{name}.weight"].data_ptr() for name in ("head", "embed")}) == 1
    )
    assert got["own1"] == {"seen": [1, "files"]}
    with pytest.raises(tp.LimitError, match="max_bytes"):
        tp.load(saved / "ckpt", limits=tp.Limits(max_bytes=9000))


def test_replicas_are_saved_once_and_stay_tied(saved):
    model, sent = Job(1, sharded=False).model, Job(0, sharded=False).model.state_dict()
    got = tp.load(saved / "replicas", into=model.state_dict() | {"rows": ...})
    assert_same(sent, model.state_dict())
    assert_same(list(GRID), got["rows"])
    assert_same(dict(sent) | {"rows": list(GRID)}, tp.load(saved / "stock planner"))
    assert_same(sent, load(Job(1, sharded=False).model.state_dict(), saved / "stock planner"))


def test_a_killed_save_leaves_the_old_checkpoint_and_the_next_cleans_up(saved, tmp_path):
    folder = shutil.copytree(saved / "killed", tmp_path / "killed")
    assert len(list(folder.iterdir())) == 5 + 3 and run("verify", folder)[0] == 0
    assert_same(tp.load(saved / "expected"), tp.load(folder, select="job"))
    (folder / "config.json").write_text("{}")
    save({"grid": GRID}, folder)
    assert sorted(f.name[:6] for f in folder.iterdir()) == [".metad", "config", "rank-0", "ranks."]
    for name in (".metadata", "ranks.index"):  # as if the first save had been killed
        (folder / name).unlink()
    with pytest.raises(tp.DecodeError, match="without their index"):
        tp.load(folder)


def test_a_flipped_bit_is_noticed_anywhere(copied):
    assert "in 3 files match" in run("verify", copied)[1]
    for file in sorted(copied.iterdir())[3:]:
        data = file.read_bytes()
        for position in (*range(0, len(data), len(data) // 25), -1):
            file.write_bytes(flip(data, position))
            with pytest.raises(tp.DecodeError):
                tp.load(copied)
            assert run("verify", copied)[0] == 1
        file.write_bytes(data)
    (file,) = copied.glob("rank-00001-*")
    data = file.read_bytes()
    file.write_bytes(flip(data, data.index(GRID[:, 3:6].numpy().tobytes())))
    code, result = run_json("verify", copied)
    assert (code, result["damaged"], result["damaged_files"]) == (1, ["grid"], [file.name])


def test_a_file_of_another_save_or_none_is_noticed(saved, copied):
    (file,) = copied.glob("rank-00001-*")
    shutil.copy(next((saved / "replicas").glob("rank-00001-*")), file)
    with pytest.raises(tp.CorruptError, match="another rank or save"):
        tp.load(copied)
    with failure(tp.CorruptError, "another rank or save"):
        load({"grid": GRID.clone()}, copied)
    safetensors.torch.save_file({"grid": GRID}, file)
    assert "no rank's file" in run("verify", copied)[1]
    file.unlink()
    with pytest.raises(FileNotFoundError, match=file.name):
        tp.load(copied)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"version": 3}, "upgrade"),
        ({"files": ["../elsewhere"]}, "not followed"),
        ({"files": 1}, "does not describe"),
        ({"tree": {"a": "unknown"}}, "does not describe"),
        ({"tree": {"a": ("grid",)}}, "does not describe"),
        ({"values": {"a": 1}}, "does not describe"),
        ({"tree": {(1, 2): "grid"}}, "does not describe"),
        ({"sizes": []}, "does not describe"),
        ({"tree": {"a": "grid", "b": "grid"}}, "does not describe"),
        ({"tree": {"a": (ring := []), "b": ring}}, "does not describe"),
        ({"tensors": []}, "does not describe"),
        ({"tensors": {"grid": ["float32", [-1], b""]}}, "does not describe"),
        ({"tensors": {"grid": ["float32", [5], b"short"]}}, "does not describe"),
        (
            {"tensors": {"grid": ["float32", [5], np.array([0, 3, 3]).tobytes()]}},
            "does not describe",
        ),
        (
            {"tensors": {"grid": ["float32", [5], np.array([3, 0, 5]).tobytes()]}},
            "does not describe",
        ),
        ({"tensors": {"grid": ["float32", [1 << 25] * 2, b""]}}, "max_bytes"),
        ({"values": dict.fromkeys(map(str, range(5000)), bytes(4000))}, "too long"),
        ({"tree": {"a": reduce(lambda inner, _: [inner], range(205), "grid")}}, "200 deep"),
    ],
)
def test_a_wrong_index_is_refused(copied, changes, error):
    tp.save(tp.load(copied / "ranks.index") | changes, copied / "ranks.index")
    with pytest.raises(tp.DecodeError, match=error):
        tp.load(copied)
    with pytest.raises(tp.DecodeError, match=error):
        Reader(copied).read_metadata()


@pytest.mark.parametrize("forged", [{"a": "unknown"}, {"a": 1}, {"a": (ring := []), "b": ring}])
def test_a_wrong_layout_is_refused(copied, forged):
    index = tp.load(copied / "ranks.index") | {"layout": tp.encode(forged)}
    tp.save(index, copied / "ranks.index")
    with pytest.raises(tp.CorruptError, match="does not describe"):
        tp.load(copied)
    with failure(tp.DecodeError, ""):
        load({"a": None}, copied)


def test_the_limit_on_trees_is_for_all_files_together(tmp_path):
    save({f"weight {n}": GRID + n for n in range(200)}, tmp_path)
    index, (file,) = tp.load(tmp_path / "ranks.index"), tmp_path.glob("rank-*")
    names = [f"rank-00000-of-00001-{n:016x}.safetensors" for n in range(500)]
    for name in names:
        (tmp_path / name).symlink_to(file)
    index |= {"files": names, "sizes": index["sizes"] * 500, "digests": index["digests"] * 500}
    tp.save(index, tmp_path / "ranks.index")
    with pytest.raises(tp.LimitError, match="max_tree_bytes"):
        tp.load(tmp_path, limits=tp.Limits(max_tree_bytes=200_000))


def test_verify_finds_a_gap(copied):
    index = tp.load(copied / "ranks.index")
    index |= {name: index[name][:2] for name in ("files", "sizes", "digests")}
    index |= {"tree": {"a": "grid"}, "layout": None, "tensors": {"grid": ["float32", [5, 7], b""]}}
    tp.save(index, copied / "ranks.index")
    code, said = run("verify", copied)
    assert code == 1 and 'no rank\'s file holds [0:5, 6:7] of obj["a"]; save on all ranks' in said


def test_convert_consolidates(saved, copied, tmp_path):
    assert "grid: torch float32[5, 7], 140 B, in 3 tiles" in run("inspect", copied)[1]
    assert run("convert", copied, tmp_path / "all.safetensors")[0] == 0
    assert_same(tp.load(copied), tp.load(tmp_path / "all.safetensors"))
    assert run("convert", copied, f"{tmp_path}/out/", "--select", "job.model")[0] == 0
    assert_same(tp.load(saved / "expected")["model"], tp.load(tmp_path / "out"))
    torch.save({"model": {"grid": GRID}, "step": 1}, tmp_path / "old.pt")
    assert run("convert", tmp_path / "old.pt", tmp_path / "new.tp", "--select", "model")[0] == 0
    assert_same({"grid": GRID}, tp.load(tmp_path / "new.tp"))


def test_transformers_reads_what_convert_wrote(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20))
    save({"model": model.state_dict(), "step": 5}, tmp_path / "ckpt")
    model.config.save_pretrained(tmp_path / "out")
    assert run("convert", tmp_path / "ckpt", tmp_path / "out", "--select", "model")[0] == 0
    assert_same(model.state_dict(), GPT2LMHeadModel.from_pretrained(tmp_path / "out").state_dict())


def varied(n):
    return {
        "turned": GRID.t() * n,
        "parameter": torch.nn.Parameter(GRID * n),
        "half": GRID.bfloat16() * n,
        "scalar": torch.tensor(n),
        "empty": torch.ones(0, 3),
        "mixed": [{"a": GRID * n, "b": n}, n],
        "pair": (GRID * n, n),
        "array": np.arange(5000) * n,
        "bytes": bytes([n]) * 5000,
        "by number": Counter({30: n}),
        "generator": torch.Generator().manual_seed(n).get_state(),
    }


@pytest.mark.parametrize("name", ["plain", "a::b [1]*?#", "memory://dcp/ckpt"])
@pytest.mark.parametrize("our_planners", [True, False])
def test_any_state_in_any_folder(tmp_path, monkeypatch, name, our_planners):
    monkeypatch.chdir(tmp_path)
    writer, got = Writer(), varied(0)
    for n in (1, 2):
        planner = SavePlanner() if our_planners else None
        dcp.save(varied(n), checkpoint_id=name, storage_writer=writer, planner=planner)
    planner = LoadPlanner() if our_planners else None
    dcp.load(got, checkpoint_id=name, storage_reader=Reader(), planner=planner)
    assert_same(varied(2), got)
    assert_same(varied(2)["mixed"], tp.load(name, select="mixed"))
    assert len(open_folder(name).files()) == 3


@pytest.mark.parametrize("planner", [SavePlanner, dcp.DefaultSavePlanner])
def test_a_cached_plan_never_overwrites_a_file(tmp_path, planner):
    needs_recent_torch("cache of plans")
    names = set()
    for n in range(4):
        state = {"grid": GRID * n, "step": n} | ({"more": GRID} if n > 1 else {})
        dcp.save(state, storage_writer=Writer(tmp_path), planner=planner(enable_plan_caching=True))
        assert_same(state, tp.load(tmp_path))
        names.update(tmp_path.glob("rank-*"))
    assert len(names) == 4


def test_targets_of_other_kinds(tmp_path):
    save({"a": GRID, "b": GRID, "sparse": GRID.to_sparse(), "c": [{}, GRID]}, tmp_path)
    assert_same([{}, GRID], tp.load(tmp_path, select="c"))
    state = {"a": GRID.double() * 0, "b": torch.zeros(7, 5).t(), "sparse": (GRID * 2).to_sparse()}
    load(state | {"new": 1}, tmp_path, allow_partial_load=True)
    assert all(torch.equal(got.to_dense().float(), GRID) for got in state.values())
    assert Reader(tmp_path).read_metadata().planner_data["a"] == ("a",)


def test_nothing_is_pickled_unless_asked(tmp_path, registry):
    @dataclasses.dataclass
    class Position:
        row: int

    registry.register(Position)
    state = {"grid": GRID, "data": {"position": Position(3)}}
    for planner in (SavePlanner(), None):
        with failure(tp.EncodeError, "'data.position'"):
            dcp.save(state, storage_writer=Writer(tmp_path), planner=planner)
    dcp.save(state, storage_writer=Writer(tmp_path), planner=SavePlanner(registry=registry))
    blank = {"data": {"position": None}}
    assert load(blank, tmp_path, registry=registry)["data"] == state["data"]
    assert torch.equal(load({"grid": GRID * 0}, tmp_path)["grid"], GRID)  # the type is not needed
    assert torch.equal(tp.load(tmp_path, select="grid"), GRID)
    with failure(tp.UnknownTypeError, "'data.position'"):
        load(blank, tmp_path)
    dcp.save(state, storage_writer=Writer(tmp_path), planner=SavePlanner(allow_pickle=True))
    with failure(tp.DecodeError, "allow_pickle"):
        load(blank, tmp_path)
    assert load(blank, tmp_path, allow_pickle=True)["data"]["position"].row == 3

    class Foreign:
        def __getattr__(self, name, inner=dcp.DefaultSavePlanner()):  # noqa: B008
            return getattr(inner, name)

    with failure(TypeError, "may pickle"):
        dcp.save(state, storage_writer=Writer(tmp_path), planner=Foreign())


def test_the_planners_also_serve_torchs_storage(tmp_path):
    flat = {"flatten_state_dict": False, "flatten_sharded_tensors": False}
    dcp.save({"data": {1: 2}, "grid": GRID}, checkpoint_id=tmp_path, planner=SavePlanner(**flat))
    got = {"data": None, "grid": GRID * 0}
    dcp.load(got, checkpoint_id=tmp_path, planner=LoadPlanner(**flat))
    assert_same({"data": {1: 2}, "grid": GRID}, got)


def test_a_signed_checkpoint_in_a_bucket(tmp_path):
    url, key, got = "s3://bucket/run/ckpt", bytes(16), varied(0)
    with s3_server(tmp_path) as options:
        writer = Writer(url, storage_options=options, key=key)
        for n in (1, 2):
            dcp.async_save(varied(n), storage_writer=writer, planner=SavePlanner()).result()
        assert len(open_folder(url, options).files()) == 3
        reader = Reader(url, storage_options=options, key=key)
        dcp.load(got, storage_reader=reader, planner=LoadPlanner())
        assert_same(varied(2), got)
        assert torch.equal(tp.load(url, storage_options=options, key=key)["turned"], GRID.t() * 2)
        with pytest.raises(tp.DecodeError, match="key="):
            tp.load(url, storage_options=options)


def test_a_missing_folder_is_explained(tmp_path):
    with pytest.raises(FileNotFoundError):
        Reader(tmp_path).read_metadata()
    with failure(ValueError, "name a folder"):
        save({"grid": GRID}, None)
    assert Writer.validate_checkpoint_id(tmp_path) and not Reader.validate_checkpoint_id("")


def test_of_two_overlapping_saves_one_wins_whole_and_the_other_is_told(tmp_path):
    class Overtaken(Writer):
        def finish(self, metadata, results):
            save({"w": GRID * 2}, tmp_path)
            super().finish(metadata, results)

    for _ in range(2):  # to an empty folder, and over a checkpoint
        with failure(ConflictError, ""):
            dcp.save({"w": GRID}, storage_writer=Overtaken(tmp_path), planner=SavePlanner())
        assert torch.equal(tp.load(tmp_path)["w"], GRID * 2) and len(os.listdir(tmp_path)) == 3


def test_a_folder_never_gives_two_readers_two_checkpoints(tmp_path):
    stock, single = tmp_path / "stock", tmp_path / "single"
    dcp.save({"grid": GRID}, checkpoint_id=stock)
    with pytest.raises(FileNotFoundError, match="load it without Reader"):
        Reader(stock).read_metadata()
    save({"grid": GRID * 2}, stock)
    assert not list(stock.glob("*.distcp")) and torch.equal(tp.load(stock)["grid"], GRID * 2)
    with pytest.raises(Exception, match="tensorpost wrote this checkpoint"):
        dcp.FileSystemReader(stock).read_metadata()
    dcp.save({"grid": GRID * 3}, checkpoint_id=stock)
    for read in (tp.load, lambda path: Reader(path).read_metadata()):
        with pytest.raises(tp.DecodeError, match="torch's own writer has saved"):
            read(stock)

    tp.save({"grid": GRID}, f"{single}/")
    with failure(ValueError, "another kind of checkpoint"):
        save({"grid": GRID}, single)
    save({"grid": GRID}, stock)
    shutil.copy(single / "model.safetensors", stock)
    with pytest.raises(tp.DecodeError, match="holds both"):
        Reader(stock).read_metadata()


def test_a_step_of_a_run_is_left_to_load(tmp_path):
    tp.Checkpoints(tmp_path).save({"grid": GRID}, 1).result()
    with pytest.raises(tp.DecodeError, match=r"tensorpost\.load"):
        Reader(tmp_path / "step-00000001").read_metadata()


def save_as_ranks(count, state, folder, planner=SavePlanner):
    """The steps of `dcp.save` for ranks that all have this state, in one process."""
    planner, writer = planner(), Writer(folder)
    planner.set_up_planner(state, None, True)
    plans, metadata = planner.create_global_plan([planner.create_local_plan()] * count)
    plans = writer.prepare_global_plan(plans)
    writer.finish(metadata, [writer.write_data(plan, planner).wait() for plan in plans])


def test_a_load_holds_few_files_open_however_many_ranks_there_were(tmp_path, monkeypatch):
    state, fetch, counts = {str(n): GRID * n for n in range(60)}, tp.fetch, []
    save_as_ranks(60, state, tmp_path)

    def counting(*arguments, **options):
        counts.append(len(os.listdir("/proc/self/fd")))
        return fetch(*arguments, **options)

    monkeypatch.setattr(tp, "fetch", counting)
    before = len(os.listdir("/proc/self/fd"))
    assert_same(state, load({name: w * 0 for name, w in state.items()}, tmp_path))
    assert max(counts) - before < 40


@pytest.mark.parametrize("planner", [SavePlanner, dcp.DefaultSavePlanner])
def test_small_replicas_cost_no_read_of_the_ranks_files(tmp_path, planner):
    steps = {f"step {n}": torch.tensor(n) for n in range(6)}
    state = {f"large {n}": torch.ones(20_000) for n in range(3)} | steps
    save_as_ranks(3, state, tmp_path, planner)
    assert_same(state, tp.load(tmp_path))
    for file in tmp_path.glob("rank-*"):
        file.unlink()
    assert_same(steps, load({name: torch.tensor(-1) for name in steps}, tmp_path))


def test_shards_that_are_no_dense_tensors_load_only_through_the_reader(tmp_path):
    class InHalves(SavePlanner):
        def create_local_plan(self):
            plan = super().create_local_plan()
            whole, other = plan.items
            return dataclasses.replace(plan, items=[half(whole, 0), half(whole, 2), other])

        def resolve_data(self, item):
            if item.index.fqn != "w":
                return super().resolve_data(item)
            return Wrapped(GRID[item.index.offset[0] :][:2].clone())

        def lookup_object(self, index):
            return self.state_dict[index.fqn]

    def half(item, start):
        chunk = dcp.ChunkStorageMetadata(torch.Size([start, 0]), torch.Size([2, 7]))
        index = dataclasses.replace(item.index, offset=chunk.offsets)
        data = dataclasses.replace(item.tensor_data, chunk=chunk)
        return dcp.WriteItem(index, type(item.type).SHARD, tensor_data=data)

    state = {"w": GRID[:4], "step": 1}
    dcp.save(state, storage_writer=Writer(tmp_path), planner=InHalves(allow_pickle=True))
    got = load({"w": Wrapped(torch.zeros(4, 7))}, tmp_path, allow_pickle=True)
    assert torch.equal(got["w"].inner, GRID[:4]) and tp.load(tmp_path, select="step") == 1
    with pytest.raises(tp.DecodeError, match="only their own class can join"):
        tp.load(tmp_path, allow_pickle=True)
