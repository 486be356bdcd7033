"""`tensorpost verify` on a folder, and on a file of several values."""

import json

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.cli.main import main


def verify(capsys, path, *more):
    code = main(["verify", str(path), *more])
    out, err = capsys.readouterr()
    return code, json.loads(out) if more else out + err


def damage(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.fixture
def folder(tmp_path):
    value = {"a": np.ones(20), "b": np.ones(20)}
    tp.save(value, tmp_path, max_shard_size=99)
    for name in ("optimizer.safetensors", "rng.ckpt", "step-1/", "step-1/deeper/ema.safetensors"):
        tp.save(value, f"{tmp_path}/{name}")
    (tmp_path / "log.tp").write_bytes(tp.encode(value) * 2)
    (tmp_path / "config.json").write_text('{"a": 1}')
    (tmp_path / "._rng.safetensors").write_text("from macOS")
    return tmp_path


FILES = {
    "model-00002-of-00002.safetensors": "model.safetensors.index.json",
    "optimizer.safetensors": None,
    "rng.ckpt": None,
    "log.tp": None,
    "step-1/model.safetensors": None,
    "step-1/deeper/ema.safetensors": None,
}


def test_every_file_of_ours_is_checked(folder, capsys):
    code, result = verify(capsys, folder, "--json")
    assert code == 0 and set(result["files"]) == {index or name for name, index in FILES.items()}
    for name, index in FILES.items():
        whole = (folder / name).read_bytes()
        for spoil in (damage, lambda path: path.write_bytes(path.read_bytes()[:-9])):
            spoil(folder / name)
            code, result = verify(capsys, folder, "--json")
            assert code == 1 and (index or name) in result["damaged_files"]
            assert f"{index or name}: " in verify(capsys, folder)[1]
            (folder / name).write_bytes(whole)


def test_shards_that_no_index_names(folder, capsys):
    shard = folder / "model-00001-of-00002.safetensors"
    left = folder / "model-00001-of-00009.safetensors"
    left.write_bytes(shard.read_bytes())
    code, text = verify(capsys, folder)
    assert code == 0 and f"{left.name}: no index names this shard" in text
    damage(left)
    assert verify(capsys, folder, "--json")[1]["files"][left.name]["damaged"] == ["a"]
    left.unlink()
    (folder / "model.safetensors.index.json").unlink()
    code, text = verify(capsys, folder)
    assert code == 1 and f"{shard.name}: it is a shard, and its index is missing" in text


def test_a_folder_with_one_checkpoint_gets_its_plain_report(tmp_path, capsys):
    assert verify(capsys, tmp_path)[0] == 2
    tp.save(np.ones(9), tmp_path)
    assert verify(capsys, tmp_path) == verify(capsys, tmp_path / "model.safetensors")


def test_a_file_with_several_saved_values(tmp_path, capsys):
    with open(path := tmp_path / "log", "wb") as file:
        tp.save({"a": np.ones(9)}, file)
        tp.write(1, file)
        tp.save({"b": np.ones(9)}, file)
    assert verify(capsys, path)[0] == 0
    damage(path)
    code, result = verify(capsys, path, "--json")
    assert code == 1 and [each["damaged"] for each in result["messages"]] == [[], [], ["b"]]


def test_a_torch_file_is_checked_by_its_crcs(tmp_path, capsys):
    torch.save({"w": torch.full((9999,), 7, dtype=torch.uint8)}, path := tmp_path / "a.pt")
    assert verify(capsys, path) == (0, "ok: 10.0 kB match their checksums\n")
    path.write_bytes(path.read_bytes().replace(b"\7" * 99, b"\6" * 99, 1))
    assert verify(capsys, path)[0] == 1
