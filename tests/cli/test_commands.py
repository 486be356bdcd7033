import contextlib
import io
import json
import os
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorpost as tp
from tensorpost.cli.main import main
from tensorpost.testing import assert_same
from tests.support import samples
from tests.support.forge import flip
from tests.support.network import FaultyProxy, always
from tests.support.processes import eventually, python, running

COMMAND = [sys.executable, "-m", "tensorpost"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        return main([str(argument) for argument in arguments]), out.getvalue() + err.getvalue()


def run_json(*arguments):
    code, text = run(*arguments, "--json")
    return code, json.loads(text.splitlines()[0])


def test_inspect_needs_no_torch_and_escapes_names(tmp_path):
    value = {
        "w\x1b[2J\n": torch.ones(2, 3).bfloat16(),
        "all": samples.all_values(),
        "long": [10**5000] * 99,
    }
    tp.save(value, "a.safetensors", metadata={"by": "me"})
    code = "from tensorpost.cli.main import main; main(sys.argv[1:])"
    text = python(code, "inspect", tmp_path / "a.safetensors", torch=False)
    assert r"w\x1b[2J\n: torch bfloat16[2, 3], 12 B" in text and "\x1b" not in text
    assert run("inspect", "a.safetensors")[1].strip() == text
    summary = run_json("inspect", "a.safetensors")[1]
    assert summary["metadata"] == {"format": "pt", "by": "me"} and summary["arrays"][0][
        "shape"
    ] == [2, 3]


def test_inspect_reads_no_data(tmp_path):
    size = 1 << 38
    text = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with open("huge.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    assert "274.9 GB" in run("inspect", "huge.safetensors")[1]
    os.remove("huge.safetensors")


def test_a_message_shows_its_references_pickles_and_signature(tmp_path, weights):
    message = tp.encode(
        [weights, len], provider=tp.MemoryProvider(), allow_pickle=True, key=bytes(16)
    )
    (tmp_path / "m.tp").write_bytes(message)
    ref, text = tp.inspect(message)["references"][0]["id"], run("inspect", "m.tp")[1]
    assert all(word in text for word in (ref, "pickle", "signed"))
    assert run_json("verify", "m.tp")[1]["unchecked_references"] == [ref]
    assert run("convert", "m.tp", "m.safetensors")[0] == 1


def test_verify_names_exactly_the_damaged_tensors(tmp_path):
    value = {name: np.full(99, ord(name), "u1") for name in "wxyz"}
    tp.save(value, "a.safetensors")
    (tmp_path / "a.tp").write_bytes(tp.encode(value, chunk_size=99))
    for name, expected in [("a.safetensors", ["x", "z"]), ("a.tp", ['obj["x"]', 'obj["z"]'])]:
        assert run("verify", name) == (0, "ok: 396 B match their digests\n")
        (tmp_path / name).write_bytes(flip(flip((tmp_path / name).read_bytes(), -1), -200))
        code, result = run_json("verify", name)
        assert (code, result["ok"], result["damaged"]) == (1, False, expected)
    safetensors.numpy.save_file(value, "theirs.safetensors")
    assert "unchecked" in run("verify", "theirs.safetensors")[1]


def test_convert_keeps_metadata():
    safetensors.numpy.save_file({"w": np.ones(1)}, "a.safetensors", {"license": "mit"})
    run("convert", "a.safetensors", "b.safetensors")
    assert run_json("inspect", "b.safetensors")[1]["metadata"]["license"] == "mit"


def test_convert_keeps_everything_without_torch_or_the_types(tmp_path):
    value = samples.all_values()
    (tmp_path / "a.tp").write_bytes(tp.encode(value, compress=True))
    code = "from tensorpost.cli.main import main; sys.exit(main(sys.argv[1:]))"
    python(code, "convert", tmp_path / "a.tp", tmp_path / "b", "--max-shard-size=1kB", torch=False)
    assert run("convert", "b", "c.tp")[0] == 0
    assert (tmp_path / "c.tp").read_bytes() == tp.encode(value)


@pytest.mark.parametrize("zipped", [True, False])
def test_convert_through_every_format(zipped):
    weight = torch.rand(3, 4).t()
    state = OrderedDict({"file": weight, "tied": weight, "b.ias": torch.arange(3)})
    torch.save(state, "a.pt", _use_new_zipfile_serialization=zipped)
    for source, target in [
        ("a.pt", "b.safetensors"),
        ("b.safetensors", "c.npz"),
        ("c.npz", "d.tp"),
        ("d.tp", "e.pt"),
    ]:
        assert run("convert", source, target)[0] == 0
    assert_same(state, tp.load("b.safetensors"))
    assert_same(
        {name: state[name] for name in sorted(state)}, dict(sorted(torch.load("e.pt").items()))
    )


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("inspect missing", 2, "does not exist"),
        ("convert trap.pt a.tp", 1, "getcwd"),
        ("convert objects.npz a.tp", 1, "pickles"),
        ("convert mixed.safetensors a.npz", 1, "would be lost"),
        ("convert half.safetensors a.npz", 1, "bfloat16"),
        ("convert half.safetensors a.txt", 2, "must end in"),
        ("convert half.safetensors a.pt --max-shard-size=1", 2, "safetensors only"),
        ("convert half.safetensors trap.pt/a.tp", 3, "cannot write"),
        ("serve missing", 2, "no file"),
        ("serve trap.pt --host=0.0.0.0", 2, "TENSORPOST_TOKEN"),
        ("get localhost", 2, "must look like"),
    ],
)
def test_a_mistake_gets_one_line_and_an_exit_code(arguments, code, said):
    torch.save(os.getcwd, "trap.pt")
    np.savez("objects.npz", a=np.array([None]))
    tp.save({"w": np.ones(1), "step": 1}, "mixed.safetensors")
    tp.save({"w": torch.ones(1).bfloat16()}, "half.safetensors")
    before = sorted(os.listdir())
    got, text = run(*arguments.split())
    assert got == code and said in text and text.count("\n") == 1
    assert said in run_json(*arguments.split())[1]["message"]
    assert sorted(os.listdir()) == before


@contextlib.contextmanager
def serving(path, *arguments):
    with running([*COMMAND, "serve", os.path.abspath(path), "--json", *arguments]) as server:
        yield json.loads(server.stdout.readline())["url"]
        server.terminate()
        assert server.wait(20) == 0 or sys.platform == "win32"


def test_serve_and_get_move_a_folder(tmp_path, weights, monkeypatch):
    tp.save(weights, "from", max_shard_size="600kB")
    tp.save("an older single file", "to/")
    (tmp_path / "from" / "sub").mkdir()
    (tmp_path / "from" / "sub" / "empty").touch()
    (tmp_path / "from" / ".secret").touch()
    with serving("from", "--token=s3cret") as url:
        assert run("get", url, "to")[0] == 3
        monkeypatch.setenv("TENSORPOST_TOKEN", "s3cret")
        assert run("get", url, "to")[0] == 0
        assert run_json("get", url, "to")[1]["downloaded"] == 0
        assert "name a folder" in run("get", url, "from/.secret")[1]
        index = tmp_path / "from" / "model.safetensors.index.json"
        index.write_bytes(flip(index.read_bytes(), 0))
        assert "index.json has changed" in run("get", url, "elsewhere")[1]
    assert_same(weights, tp.load("to"))
    assert set(os.listdir("to")) == set(os.listdir("from")) - {".secret"}


def test_get_resumes_after_a_kill(tmp_path):
    data = np.random.default_rng(0).bytes(6 << 20)  # any more might come on two connections
    (tmp_path / "a.bin").write_bytes(data)
    with serving("a.bin") as url, FaultyProxy(url, always("stall", "down", 5 << 20)) as proxy:
        with running([*COMMAND, "get", proxy.url, tmp_path / "b.bin"]):
            eventually(lambda: sum(f.stat().st_size for f in tmp_path.glob(".*partial")) >= 4 << 20)
        assert not os.path.exists("b.bin")
        assert run_json("get", url, "b.bin")[1]["downloaded"] == 2 << 20
    assert (tmp_path / "b.bin").read_bytes() == data and sorted(os.listdir()) == ["a.bin", "b.bin"]


def test_get_follows_no_name_outside_its_folder(server):
    assert "not a `tensorpost serve`" in run("get", server.url)[1]
    manifest = tp.encode({"folder": True, "files": {"../escaped": tp.encode(tp.Buffer(0))}})
    server.offer("0" * 32, tp.Buffer(len(manifest), lambda at, n: manifest[at : at + n]), None)
    code, text = run("get", server.url, "to")
    assert code == 3 and "outside" in text and not os.listdir()


def test_a_closed_pipe_is_no_error():
    tp.save({str(n): np.ones(1) for n in range(5000)}, "a.safetensors")
    with running(
        [*COMMAND, "inspect", os.path.abspath("a.safetensors")], stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
