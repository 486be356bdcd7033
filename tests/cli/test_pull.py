import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import tensorpost as tp
from tensorpost.cli.main import main
from tests.support.processes import ROOT, running
from tests.support.versions import SIZE, damage, first, train


@pytest.fixture
def pull(tmp_path, capsys, monkeypatch):
    """Runs the command. Gives its exit code, its result, and the share of the model that it read."""
    sizes, read = [], tp.Store.open
    monkeypatch.setattr(
        tp.Store, "open", lambda *given: sizes.append(given[3] - given[2]) or read(*given)
    )

    def pull(*more, place=tmp_path / "topic"):
        sizes.clear()
        code = main(["pull", "--json", str(place), "t", str(tmp_path / "my model"), *more])
        return code, json.loads(capsys.readouterr().out), sum(sizes) / SIZE

    return pull


def test_a_checkpoint_is_kept_at_the_newest_version_by_deltas(tmp_path, pull):
    publisher, weights = tp.Publisher(tmp_path / "topic", "t"), first()
    path = tmp_path / "my model/model.safetensors"

    def moved(changed):
        code, result, share = pull()
        assert (code, result["version"], result["changed"]) == (0, publisher.version, changed)
        assert tp.digest(safetensors.numpy.load_file(path)) == tp.digest(weights)
        return share

    publisher.publish(weights)
    assert moved(sorted(weights)) > 1
    (path.parent / "config.json").write_text("{}")
    with open(path, "rb") as old:  # an engine that is loading it is not disturbed
        before = path.read_bytes()
        weights["up"][0] += 1
        publisher.publish(weights)
        assert moved(["up"]) < 0.02 and old.read() == before
    identity = path.stat().st_ino
    assert moved([]) < 0.02 and path.stat().st_ino == identity
    publisher.publish(weights)
    assert moved([]) < 0.02
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["version"] == "3"
    damage(path)
    assert moved(sorted(weights)) > 1
    weights["new"] = np.ones(3)
    publisher.publish(weights)
    moved(sorted(weights))
    assert sorted(os.listdir(path.parent)) == ["config.json", "model.safetensors"]


def test_a_checkpoint_of_shards_is_the_base_and_gives_way(tmp_path, pull):
    publisher, weights = tp.Publisher(tmp_path / "topic", "t"), first()
    (tmp_path / "my model").mkdir()
    tp.save(weights, tmp_path / "my model", max_shard_size=SIZE // 2)
    publisher.publish(weights)
    publisher.publish(train(weights, 1))
    assert pull()[2] < 0.03 and os.listdir(tmp_path / "my model") == ["model.safetensors"]
    assert tp.digest(tp.load(tmp_path / "my model")) == tp.digest(weights)


def test_a_signed_part_from_a_server_and_the_errors(tmp_path, pull, monkeypatch):
    (tmp_path / "key").write_bytes(key := bytes(range(32)))
    monkeypatch.setenv("TENSORPOST_TOKEN", "t" * 16)
    assert pull("--timeout", "0")[0] == 3 and not (tmp_path / "my model").exists()
    with tp.serve(token="t" * 16) as server:
        tp.Publisher(server, "t", key=key).publish({"model": first(), "step": 1})
        assert pull(place=server.url)[0] == 1
        assert (
            pull("--key-file", str(tmp_path / "key"), "--select", "model", place=server.url)[0] == 0
        )
    assert tp.digest(tp.load(tmp_path / "my model")) == tp.digest(first())
    assert main(["pull", str(tmp_path), "t", str(tmp_path / "key")]) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM to catch")
def test_follow_waits_out_a_late_and_a_restarted_trainer(tmp_path):
    arguments = [
        "pull",
        "--follow",
        "--json",
        "--timeout",
        "0.2",
        tmp_path,
        "t",
        tmp_path / "model",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with running([sys.executable, "-m", "tensorpost", *arguments], cwd=ROOT, **pipes) as process:
        assert "trying again" in process.stderr.readline()
        weights = first()
        for version, more in (5, {}), (6, {"new": np.ones(2)}), (2, {}):
            value = {**train(weights, version), **more}
            tp.Publisher(tmp_path, "t").publish(value, version, rewind=version == 2)
            assert json.loads(process.stdout.readline())["version"] == version
            assert tp.digest(tp.load(tmp_path / "model")) == tp.digest(value)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
