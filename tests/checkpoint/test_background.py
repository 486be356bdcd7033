import concurrent.futures
import os
import subprocess
import threading
import tracemalloc

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.checkpoint import background
from tensorpost.testing import assert_same
from tests.support.processes import ROOT, command, python


@pytest.fixture
def gate():
    """Saves with `progress=gate` stop in the middle until `gate.open()`."""
    event = threading.Event()

    def progress(done, total):
        assert event.wait(30)

    progress.open = event.set
    yield progress
    event.set()


@pytest.mark.parametrize("max_shard_size", [None, "600kB"])
def test_the_value_may_change_at_once(tmp_path, weights, gate, max_shard_size, monkeypatch):
    tp.save(weights, tmp_path / "expected/", max_shard_size=max_shard_size or "1GB")
    monkeypatch.chdir(tmp_path)
    first = tp.save_in_background(np.ones(1), "got/", progress=gate)
    saved = tp.save_in_background(weights, "got/", max_shard_size=max_shard_size)
    assert isinstance(saved, concurrent.futures.Future) and not saved.done() and not saved.cancel()
    for name in ("embed", "turned", "counts"):
        weights[name] *= 0
    weights["step"] = 4
    monkeypatch.chdir("expected")
    gate.open()
    assert saved.result() is None and first.done()
    got, expected = (
        {file.name: file.read_bytes() for file in (tmp_path / folder).iterdir()}
        for folder in ("got", "expected")
    )
    assert got == expected


def test_saves_to_one_checkpoint_keep_their_order_under_any_of_its_names(tmp_path, gate):
    (tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to("run")
    futures = [tp.save_in_background(np.zeros(1), tmp_path / "run", progress=gate)]
    for number, name in enumerate(["run/", "link", "run/model.safetensors"], 1):
        futures.append(tp.save_in_background(number, f"{tmp_path}/{name}"))
    tp.save_in_background("not held up", tmp_path / "other.safetensors").result()
    assert not any(future.done() for future in futures)
    threading.Timer(0.1, gate.open).start()
    tp.save("last", tmp_path / "run")
    concurrent.futures.wait(futures)
    assert tp.load(tmp_path / "run") == "last"


def test_memory_is_reused(tmp_path):
    array = np.ones(3_000_000)
    tp.save_in_background(array, tmp_path).result()
    tracemalloc.start()
    tp.save_in_background(array[9:], tmp_path).result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 4
    assert_same(array[9:], tp.load(tmp_path))


def test_a_third_large_save_waits_for_memory(tmp_path, gate, monkeypatch):
    monkeypatch.setattr(background, "_SMALL_TOTAL", 100)
    first, _ = (tp.save_in_background(np.ones(99), tmp_path, progress=gate) for _ in range(2))
    threading.Timer(0.1, gate.open).start()
    third = tp.save_in_background(np.zeros(99), tmp_path)
    assert os.path.exists(tmp_path / "model.safetensors") and first.result() is third.result()
    assert_same(np.zeros(99), tp.load(tmp_path))


def test_a_failure_is_raised_and_logged_and_stops_no_later_save(tmp_path, caplog):
    failed = tp.save_in_background(np.ones(1), tmp_path, progress=lambda *_: 1 / 0)
    tp.save_in_background(2, tmp_path).result()
    assert type(failed.exception()) is ZeroDivisionError and tp.load(tmp_path) == 2
    assert f"save to {tmp_path} failed: ZeroDivisionError" in caplog.text
    with pytest.raises(tp.EncodeError, match="not registered"):
        tp.save_in_background(len, tmp_path)
    with pytest.raises(TypeError, match="max_shard_size"):
        tp.save_in_background(1, tmp_path, shard_size=1)


def test_a_done_callback_may_save_again(tmp_path, gate):
    again = threading.Event()
    saved = tp.save_in_background(np.ones(1), tmp_path, progress=gate)
    saved.add_done_callback(lambda _: (tp.save(2, tmp_path), again.set()))
    gate.open()
    assert again.wait(30) and tp.load(tmp_path) == 2


def test_the_interpreter_waits_at_exit_and_reports_a_failure(tmp_path):
    code = """
        import atexit, concurrent.futures, os, sys, time, numpy as np, tensorpost as tp
        def slowly(done, total):
            time.sleep(0.3)
            with concurrent.futures.ThreadPoolExecutor() as pool:  # as remote file systems do
                pool.submit(print).result()
        tp.save_in_background(np.ones(1), sys.argv[1] + "/slow/", progress=slowly)
        if hasattr(os, "fork"):
            if os.fork() == 0:
                tp.save_in_background("child", sys.argv[1] + "/child/")
                sys.exit()
            os.wait()
        tp.save_in_background(np.ones(2), sys.argv[1] + "/slow/", progress=slowly)
        tp.save_in_background(1, sys.argv[1] + "/file/a.safetensors")
        atexit.register(tp.save_in_background, "late", sys.argv[1] + "/late/")
    """
    (tmp_path / "file").touch()
    done = subprocess.run(command(code, tmp_path), cwd=ROOT, capture_output=True, timeout=100)
    assert done.stderr.count(b"the background save to") == 1 and b"/file/a." in done.stderr
    assert_same([np.ones(2), "late"], [tp.load(tmp_path / "slow"), tp.load(tmp_path / "late")])
    assert not hasattr(os, "fork") or tp.load(tmp_path / "child") == "child"


def test_the_saving_thread_imports_nothing(tmp_path):
    """A DataLoader's worker that is forked meanwhile would get half of the module."""
    code = """
        import sys, threading, numpy as np, tensorpost as tp
        def note(event, arguments):
            if event == "import" and threading.current_thread() is not threading.main_thread():
                print(arguments[0])
        sys.addaudithook(note)
        for options in ({}, {"max_shard_size": 8, "key": bytes(16)}, {"dtype": "float16"}):
            tp.save_in_background([np.ones(9), np.eye(3).T], sys.argv[1], **options).result()
    """
    assert python(code, tmp_path, torch=False) == ""


def test_a_save_that_interrupts_a_snapshot_does_not_wait_for_it(tmp_path):
    """As one in a signal handler may."""
    interrupted = tp.Buffer(3, lambda offset, n: tp.save("handler", tmp_path) or b"abc")
    tp.save_in_background(interrupted, tmp_path).result()
    assert tp.load(tmp_path).read(0, 3) == b"abc"
