"""The commands on files of several messages, and on other libraries' files."""

import argparse
import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.cli.main import main
from tensorpost.testing import assert_same
from tests.support.forge import flip
from tests.support.processes import ROOT, python

MESSAGES = [tp.encode({"step": 0}), tp.encode({"w": np.arange(9)}), tp.encode({"x": np.ones(9)})]
LOG = b"".join(MESSAGES)
SECOND, THIRD = len(MESSAGES[0]), len(MESSAGES[0] + MESSAGES[1])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(arguments), "".join(capsys.readouterr()))


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_file_of_several_messages_whole_and_cut_anywhere(run, tmp_path, command):
    (tmp_path / "log").write_bytes(LOG)
    code, text = run(command, "log")
    assert code == 0 and f"message 3, at byte {THIRD}:" in text and "3 messages" in text
    found = json.loads(run(command, "log", "--json")[1])
    assert found["ok"] and found["torn"] is None
    assert [(m["offset"], m["size"]) for m in found["messages"]] == list(
        zip([0, SECOND, THIRD], map(len, MESSAGES), strict=True)
    )
    for data in [*(LOG[:end] for end in range(THIRD + 1, len(LOG), 7)), LOG[:THIRD] + bytes(99)]:
        (tmp_path / "log").write_bytes(data)
        code, text = run(command, "log")
        assert (
            code == 1 and f"2 messages, ends at byte {THIRD}, and the file at {len(data)}" in text
        )
    assert json.loads(run(command, "log", "--json")[1])["torn"]["offset"] == THIRD
    assert "tensorpost.read" in run("convert", "log", "a.safetensors")[1]


def test_verify_names_damage_in_any_message(run, tmp_path):
    (tmp_path / "log").write_bytes(flip(LOG, THIRD - 1))
    code, text = run("verify", "log", "--json")
    assert code == 1
    assert [m["damaged"] for m in json.loads(text)["messages"]] == [[], ['obj["w"]'], []]


@pytest.mark.parametrize(("arguments", "code"), [("log", 1), ("missing --json", 2)])
def test_verify_keeps_its_exit_code_when_its_pipes_close(tmp_path, arguments, code):
    (tmp_path / "log").write_bytes(flip(MESSAGES[1], -1))
    closed, pipe = os.pipe()
    os.close(closed)
    command = [sys.executable, "-m", "tensorpost", "verify", *arguments.split()]
    command[4] = tmp_path / command[4]
    assert subprocess.run(command, stdout=pipe, stderr=pipe, cwd=ROOT).returncode == code
    os.close(pipe)


def test_a_warning_is_one_line(run, tmp_path):
    tp.save(1, tmp_path)
    (tmp_path / "model.safetensors.index.json").touch()
    assert "\ntensorpost: warning: . holds both" in run("verify", ".")[1]


def test_an_npz_gets_every_array_under_a_name_of_its_own(run):
    tied, names = np.zeros(1), ["a.b", "a.b#2", "n\0a", "n\0b", "w", "w.npy", "__metadata__", "1"]
    value = {name: np.full(1, n) for n, name in enumerate(names, 1)}
    tp.save({**value, "c": tied, "a": {"b": tied}, 1: np.full(1, 9)}, "a.safetensors")
    assert run("convert", "a.safetensors", "a.NPZ")[0] == 0
    with np.load("a.NPZ") as arrays:
        assert sorted(int(array[0]) for array in arrays.values()) == [0, *range(10)]
        assert arrays["a.b"] == 1 and arrays["w"] == 5


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_every_member_of_an_npz_is_read(run):
    with zipfile.ZipFile("a.zip", "w") as archive:
        for number, name in enumerate(["w.npy", "w.npy.npy", "w.npy"]):
            with archive.open(name, "w") as member:
                np.save(member, np.array(number))
    np.savez("empty.npz")
    assert run("convert", "a.zip", "a.tp")[0] == run("convert", "empty.npz", "b.tp")[0] == 0
    assert tp.load("a.tp") == {"w": 0, "w.npy": 1, "w#2": 2} and tp.load("b.tp") == {}


def test_an_npy_file_under_any_name_and_at_a_url(run, tmp_path):
    np.save(file := io.BytesIO(), np.eye(2))
    fsspec.filesystem("memory").pipe("/npy/a.safetensors", file.getvalue())
    (tmp_path / "link.tp").symlink_to("a.tp")
    assert run("convert", "memory://npy/a.safetensors", "link.tp")[0] == 0
    assert_same(np.eye(2), tp.load("a.tp"))
    (tmp_path / "two").write_bytes(file.getvalue() * 2)
    code, text = run("convert", "two", "b.tp")
    assert code == 1 and "more follows" in text


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_checkpoint_with_numpy_values_and_a_namespace(run, zipped):
    shared = [np.arange(6, dtype=">i2").reshape(2, 3).T]
    value = {
        "model": torch.nn.Linear(2, 2).state_dict(),
        "args": argparse.Namespace(rate=np.float32(0.5), mean=np.ones(3), kind=np.dtype("f2")),
        "more": SimpleNamespace(
            out=Path("runs/a"), mean=np.ones(1), began=np.datetime64("2020-03")
        ),
        "times": (np.arange(3).astype(">m8[5s]"), np.datetime64("NaT")),
        "records": np.ones(2, [("a", "<i4", (2,)), ("b", [("c", "M8[D]"), ("d", ">f2")])]),
        "random": np.random.RandomState(0).get_state(),
        "rest": (shared, shared, np.zeros((0, 2)), np.array(["é"]), np.str_(""), np.bool_(True)),
    }
    torch.save(value, "checkpoint.pth.tar", _use_new_zipfile_serialization=zipped)
    assert run("convert", "checkpoint.pth.tar", "A.SAFETENSORS")[0] == 0
    assert_same(value, tp.load("A.SAFETENSORS"))


def test_a_pickles_own_classes_need_a_preset_or_a_selection(run, registry):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    torch.save({"model": model, "weights": model.state_dict()}, "a.pt")
    code, text = run("convert", "a.pt", "a.safetensors")
    assert code == 1 and "Linear" in text and "--preset" in text
    assert run("convert", "a.pt", "a.safetensors", "--select", "weights")[0] == 0
    assert_same(model.state_dict(), tp.load("a.safetensors"))
    assert run("convert", "a.pt", "b.safetensors", "--preset", "torch")[0] == 0
    registry.register(tp.preset("torch"))
    found = tp.load("b.safetensors", registry=registry)["model"]
    assert torch.equal(found(torch.ones(2)), model(torch.ones(2)))


def test_a_torch_file_is_inspected_and_converted_without_torch_in_little_memory(tmp_path):
    state = {name: torch.rand(4 << 20).bfloat16() for name in "abcdefgh"}
    torch.save({"weights": state, "type": argparse.FileType}, tmp_path / "a.pt")
    said = python(
        """
        import sys, tracemalloc
        from tensorpost.cli.main import main
        assert main(["inspect", sys.argv[1]]) == 0
        tracemalloc.start()
        assert main(["convert", *sys.argv[1:], "--select", "weights"]) == 0
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
        """,
        *(tmp_path / name for name in ("a.pt", "a.safetensors")),
        torch=False,
    )
    assert "h: torch bfloat16[4194304]" in said and "asks for argparse.FileType" in said
    assert_same(state, tp.load(tmp_path / "a.safetensors"))


def test_convert_loses_no_packed_dtype(run, tmp_path):
    text = json.dumps({"w": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    (tmp_path / "a").write_bytes(len(text).to_bytes(8, "little") + text + bytes(3))
    assert run("verify", "a")[0] == 0 and "would be lost" in run("convert", "a", "b.tp")[1]
