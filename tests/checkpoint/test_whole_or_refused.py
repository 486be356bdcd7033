"""A checkpoint is whole, or the save is refused and the old checkpoint stays."""

import io
import json
import os
import sys
import threading
from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import tensorpost as tp
from tensorpost.buffers.digests import digest
from tensorpost.checkpoint import changes
from tensorpost.testing import assert_same
from tests.support.ranks import needs_gloo, run_ranks

SIZE = 300_000  # of float64s: a little more than one chunk


@pytest.mark.parametrize("where", ["disk", "memory"])
@pytest.mark.parametrize(
    "options", [{}, {"max_shard_size": "3MB"}, {"dtype": np.float32}, {"key": bytes(16)}]
)
@pytest.mark.parametrize("victim", ["small", "large", "turned"])
def test_an_array_that_changes_stops_the_save(tmp_path, where, options, victim):
    path = f"{tmp_path}/" if where == "disk" else f"memory://{tmp_path.name}/"
    state = {
        "small": np.zeros(3),
        "large": torch.zeros(SIZE, dtype=torch.float64),
        "turned": np.zeros((2, SIZE)).T,
        "last": np.zeros(2 * SIZE),
    }

    def train(done, total):
        state[victim][0] += 1
        state[victim][-1] += 1

    tp.save("old", path)
    # A bucket's first pass has no progress, so an array that is written first never changes.
    if where == "memory":
        state = {"first": np.zeros(2 * SIZE), **state}
    with pytest.raises(tp.EncodeError, match=f"'{victim}' changed while.*save_in_background"):
        tp.save(state, path, progress=train, **options)
    assert tp.load(path) == "old"
    assert where == "memory" or os.listdir(tmp_path) == ["model.safetensors"]


def test_a_tensor_on_a_device_is_summed_there_and_crosses_the_bus_once(tmp_path, monkeypatch):
    state, hashed = {"w": torch.zeros(1000, 2000)[:, ::2], "n": np.ones(3)}, []
    real = changes._digest_of
    monkeypatch.setattr(changes, "_is_on_device", lambda leaf: torch.is_tensor(leaf.value))
    monkeypatch.setattr(
        changes, "_digest_of", lambda part: (hashed.append(part.size), real(part))[1]
    )
    tp.save(state, tmp_path)
    assert hashed == [24]
    with pytest.raises(tp.EncodeError, match="'w' changed"):
        tp.save(state, tmp_path, dtype=torch.half, progress=lambda *_: state["w"][5, 5].add_(1))
    assert not tp.load(tmp_path)["w"].any()


@pytest.mark.parametrize(("save", "times"), [(tp.save, 2), (tp.save_in_background, 1)])
@pytest.mark.parametrize("max_shard_size", [None, "3MB"])
def test_how_often_each_byte_is_read(tmp_path, save, times, max_shard_size):
    data, reads = np.random.default_rng(0).bytes(2_500_001), []

    def read(offset, n):
        reads.append(n)
        return data[offset : offset + n]

    buffers = [tp.Buffer(len(data), read) for _ in range(2)]
    if future := save(buffers, tmp_path, max_shard_size=max_shard_size):
        future.result()
    assert sum(reads) == times * 2 * len(data)
    assert [bytes(buffer) for buffer in tp.load(tmp_path)] == [data, data]


def test_a_stream_that_took_a_changing_array_does_not_load():
    state, file = [np.zeros(SIZE), np.zeros(SIZE)], io.BytesIO()
    with pytest.raises(tp.EncodeError, match="changed while"):
        tp.save(state, file, progress=lambda *_: state[1].fill(1))
    with pytest.raises(tp.CorruptError):
        tp.load(io.BytesIO(file.getvalue()))


@dataclass
class Run:
    weights: dict


def half_meta():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta"))


META = torch.empty(2, device="meta")


@pytest.mark.parametrize("save", [tp.save, tp.save_in_background])
@pytest.mark.parametrize(
    ("value", "where"),
    [
        (half_meta().state_dict(), r'obj\["1.weight"\]'),
        ({"model": dict(half_meta().named_parameters())}, r'obj\["model"\]\["1.weight"\]'),
        ([nn.Linear(2, 2, device="meta").state_dict()], r'obj\[0\]\["weight"\]'),
        (Run({0: torch.ones(1), 1: META}), r"\[1\]"),
        ({"module": half_meta()}, r'obj\["module"\]\["1.weight"\]'),
    ],
)
def test_a_model_with_meta_tensors_is_refused(tmp_path, save, value, where):
    registry = tp.default_registry.copy()
    for cls in (Run, nn.Sequential, nn.Linear):
        registry.register(cls)
    with pytest.raises(tp.EncodeError, match=f"{where}: it is a meta tensor.*gather"):
        save(value, tmp_path, registry=registry)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "value", [META, [META, torch.ones(1)], {"like": META, "step": 1}, OrderedDict(a=META, b=META)]
)
def test_a_lone_meta_tensor_saves(tmp_path, value):
    tp.save(value, tmp_path)
    assert_same(value, tp.load(tmp_path))


@pytest.mark.slow
def test_the_advice_for_an_offloaded_model_works(tmp_path):
    accelerate = pytest.importorskip("accelerate", reason="it offloads the model")
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    accelerate.cpu_offload(model, torch.device("cpu"))
    with pytest.raises(tp.EncodeError) as refusal:
        tp.save(model.state_dict(), tmp_path)
    advice = "accelerate.utils.modeling.get_state_dict_offloaded_model(model)"
    assert advice in str(refusal.value)
    tp.save(eval(advice), tmp_path)
    assert_same(expected, dict(tp.load(tmp_path)))


def part(rank, step=0, name="w"):
    return {name: tp.Shard(np.full(4, step), (8,), (4 * rank,)), "b": np.full(9, rank)}


@pytest.mark.parametrize("before", [None, 40])
@pytest.mark.parametrize("after", [None, 40])
def test_a_part_replaces_only_itself(tmp_path, before, after):
    tp.save(
        {"w": np.arange(8), "b": np.ones(9)}, tmp_path / "whole/", max_shard_size=before or "1GB"
    )
    tp.save(part(0), tmp_path, max_shard_size=before)
    for path, value in [
        (tmp_path / "whole", part(0)),
        (tmp_path, part(1)),
        (tmp_path, part(0, 0, "v")),
    ]:
        with pytest.raises(tp.TransferError, match=r"only a part of '[vw]'.*path of its own"):
            tp.save(value, path, max_shard_size=after)
    assert_same(np.arange(8), tp.load(tmp_path / "whole")["w"])
    tp.save(part(0, step=1), tmp_path, max_shard_size=after)
    assert_same(np.full(4, 1), tp.load(tmp_path)["w"].local)
    tp.save({"w": np.arange(8)}, tmp_path)  # as after gathering


@pytest.mark.parametrize("old", [None, b"", b"damaged" * 9, "unrelated"])
def test_of_ranks_that_save_at_once_only_one_succeeds(tmp_path, old):
    path, together, saved = tmp_path / "a.safetensors", threading.Barrier(2), []
    if old is not None:
        path.write_bytes(old) if isinstance(old, bytes) else tp.save(old, path)

    def save(rank):
        try:
            tp.save(part(rank), path, progress=lambda *_: together.wait(30))
            saved.append(rank)
        except tp.TransferError as error:
            assert "only a part" in str(error)

    threads = [threading.Thread(target=save, args=(rank,)) for rank in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(saved) <= 1 and all(tp.load(path)["b"][0] == rank for rank in saved)


def test_in_a_process_group_a_rank_replaces_its_own_file_whatever_the_sharding(
    tmp_path, monkeypatch
):
    def join_as(rank):
        group = SimpleNamespace(
            is_available=lambda: True,
            is_initialized=lambda: True,
            get_rank=lambda: rank,
            get_world_size=lambda: 2,
        )
        monkeypatch.setitem(sys.modules, "torch.distributed", group)

    tp.save("unrelated", tmp_path / "old.safetensors")
    join_as(0)
    tp.save(part(0), tmp_path)
    tp.save({"w": tp.Shard(np.ones(2), (8,), (0,))}, tmp_path)
    join_as(1)
    for path in (tmp_path, tmp_path / "old.safetensors"):
        with pytest.raises(tp.TransferError, match="only a part"):
            tp.save(part(1), path)
    assert tp.load(tmp_path)["w"].local.shape == (2,)


@pytest.mark.parametrize("other", ["ranks.index", ".metadata"])
@pytest.mark.parametrize("max_shard_size", [None, 9])
def test_a_folder_of_ranks_gets_no_second_checkpoint(tmp_path, other, max_shard_size):
    value = [np.ones(9), np.ones(9)]
    for progress in (lambda *_: (tmp_path / other).touch(), None):
        with pytest.raises(ValueError, match=f"{other} belongs to another kind of checkpoint"):
            tp.save(value, tmp_path, max_shard_size=max_shard_size, progress=progress)
        assert os.listdir(tmp_path) == [other]
    tp.save(value, tmp_path / "extra.safetensors", max_shard_size=max_shard_size)


def test_the_seal_is_that_of_the_canonical_json(tmp_path):
    """So a reader that parses the header, as every earlier release does, finds it whole."""
    names = ["Z", "_", "é", "\U0001f600", 'a"__metadata__": {', '"tensorpost.seal": "', "__z"]
    value = {name: np.ones(2) for name in names}
    tp.save(
        value, path := tmp_path / "a.safetensors", metadata={"zz": '"__metadata__": {', "é": ""}
    )
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    reformatted = json.dumps(dict(reversed(header.items())), indent=1).encode()
    seal = header["__metadata__"].pop("tensorpost.seal")
    assert digest(json.dumps(header, sort_keys=True).encode()).hex() == seal
    assert_same(value, tp.load(path))
    path.write_bytes(len(reformatted).to_bytes(8, "little") + reformatted + data[end:])
    assert_same(value, tp.load(path))


@pytest.mark.parametrize(
    "call",
    [
        lambda path: tp.save(1, path, allow_pickle="false"),
        lambda path: tp.save_in_background(1, path, shared=0),
        lambda path: tp.load(path, mmap="no"),
    ],
)
def test_a_switch_takes_only_a_bool(tmp_path, call):
    with pytest.raises(ValueError, match="True or False"):
        call(tmp_path)


def save_stages(rank, folder, size):
    def in_turn(*values):
        for turn, value in enumerate(values):
            if turn == rank:
                tp.save(value, folder, max_shard_size=size)
            torch.distributed.barrier()

    first, second = ({f"{n}.w": np.full(9, n), f"{n}.b": np.ones(9)} for n in range(2))
    in_turn(first)
    if rank:
        with pytest.raises(tp.TransferError, match=r"rank 0 saved .*'0\.b', which rank 1 lacks"):
            tp.save(second, folder, max_shard_size=size)
    else:
        with pytest.raises(tp.TransferError, match="only a part"):
            tp.save(part(0), folder, max_shard_size=size)
    assert_same(first, tp.load(folder))
    torch.distributed.barrier()
    in_turn(second, second | {"step": 1})  # a rank replaces its own, and a replica another's
    assert tp.load(folder)["step"] == 1


@needs_gloo
@pytest.mark.parametrize("size", [None, 80])
def test_the_stages_of_a_pipeline_do_not_replace_each_other(tmp_path, size):
    run_ranks(2, save_stages, tmp_path, size)
