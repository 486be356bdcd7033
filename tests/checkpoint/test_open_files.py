"""`save` and `load` where `pickle.dump` and `pickle.load` stood."""

import gzip
import io
import os
import pickle
import tempfile
import threading
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorpost as tp
from tensorpost.checkpoint import open_files
from tensorpost.testing import assert_same

VALUES = [None, {"w": torch.arange(6.0).view(2, 3).T, "n": np.arange(300_000)}, "end"]


class Trickle:
    """A file with nothing but `read` and `write`, which gives few bytes at a time."""

    def __init__(self, data=b""):
        self.rest, self.pieces = memoryview(data), []

    def read(self, n):
        piece, self.rest = self.rest[: min(n, 70_001)], self.rest[min(n, 70_001) :]
        return bytes(piece)

    def write(self, data):
        self.pieces.append(data)


def saved(*values, **options):
    file = Trickle()
    for value in values:
        tp.save(value, file, **options)
    return b"".join(file.pieces)


@pytest.mark.parametrize("opener", [open, partial(gzip.open, compresslevel=0)])
@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_values_follow_each_other_and_other_bytes(tmp_path, opener, mode):
    with opener(tmp_path / "log", mode) as file:
        file.write(b"before")
        for value in VALUES:
            tp.save(value, file)
            file.write(b"between")
        tp.write("a message", file)
    with opener(tmp_path / "log", "rb") as file:
        assert file.read(6) == b"before"
        for value in VALUES:
            assert_same(value, tp.load(file))
            assert file.read(7) == b"between"
        assert tp.load(file) == "a message"
        with pytest.raises(EOFError):
            tp.load(file)


def test_an_open_file_gets_the_bytes_that_a_path_gets(tmp_path):
    with tempfile.NamedTemporaryFile(dir=tmp_path, delete=False) as file:
        tp.save(VALUES[1], file)
        tp.save(VALUES[1], tmp_path / "a.safetensors")
        file.seek(0)
        assert file.read() == (tmp_path / "a.safetensors").read_bytes()


def test_a_pipe_is_read_no_further_than_its_value():
    read_end, write_end = os.pipe()
    taken = threading.Semaphore(0)

    def send():
        with open(write_end, "wb") as file:
            for value in VALUES:
                tp.save(value, file)
                assert taken.acquire(timeout=30)

    sender = threading.Thread(target=send)
    sender.start()
    with open(read_end, "rb", buffering=0) as file:
        for value in VALUES:
            assert_same(value, tp.load(file))
            taken.release()
    sender.join()


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
def test_the_options_of_load_apply(kind, monkeypatch):
    monkeypatch.setattr(open_files, "_SPOOLED_IN_MEMORY", 100_000)
    value, key = VALUES[1], bytes(16)
    theirs = safetensors.numpy.save({"x": np.ones(2)}, {"format": "np"})
    file = kind(saved(value, value, value, value) + theirs + saved(value, key=key))
    lazy = tp.load(file, lazy=True)
    assert_same(value["w"], tp.load(file, select="w"))
    assert_same(value, tp.fetch(lazy))
    target = {"w": torch.zeros(3, 2), "n": np.zeros(300_000, int)}
    tp.load(file, into=target)
    assert torch.equal(target["w"], value["w"]) and target["n"][-1] == 299_999
    assert_same(value, tp.load(file, copy=False))
    assert_same({"x": np.ones(2)}, tp.load(file))
    assert_same(value, tp.load(file, key=key))


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
@pytest.mark.parametrize("length", [3, 30, -1])
def test_a_value_that_is_cut_off(kind, length):
    with pytest.raises(tp.CorruptError, match="truncated"):
        tp.load(kind(saved(VALUES[1])[:length]))


def test_a_path_with_several_values_says_how_to_read_them(tmp_path):
    (tmp_path / "log").write_bytes(saved(1, 2))
    with pytest.raises(tp.CorruptError, match="open the file and call"):
        tp.load(tmp_path / "log")


def test_wrong_files_are_named(tmp_path):
    (path := tmp_path / "a").write_bytes(saved(VALUES[1]))
    with open(path, "rb") as closed:
        lazy = tp.load(closed, lazy=True)
    with open(path) as text, open(path, "rb") as reading, open(tmp_path / "b", "wb") as writing:
        for call, said in [
            (lambda: tp.load(text), "binary"),
            (lambda: tp.save(1, text), "binary"),
            (lambda: tp.save(1, reading), "cannot write"),
            (lambda: tp.load(writing), "open for reading"),
            (lambda: tp.load(closed), "closed file"),
            (lambda: tp.fetch(lazy), "keep it open"),
            (lambda: tp.load(reading, mmap=True), "needs the path"),
            (lambda: tp.save(1, writing, max_shard_size=9), "shards need a path"),
            (lambda: tp.save_in_background(1, writing), "pass a path"),
            (lambda: tp.load(io.BytesIO(b'{"weight_map": {}}')), "path of an index"),
        ]:
            with pytest.raises(tp.TensorpostError, match=said):
                call()


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
def test_pickles_and_our_values_follow_each_other(kind):
    values = [None, 1, "abc", {"a": [1.5, np.arange(3)]}]
    # The length of this header starts with the same two bytes as a pickle.
    padded = (saved(7, metadata={"pad": "x" * n}) for n in range(0, 1300, 8))
    lookalike = next(data for data in padded if data.startswith(b"\x80\x02"))
    pickles = [pickle.dumps(value, protocol) for protocol in (2, 5) for value in values]
    torch.save(VALUES[1]["w"], zipped := io.BytesIO())
    file = kind(b"".join([*pickles, pickle.dumps(values[3], 0), lookalike, zipped.getvalue()]))
    expected = [*values, *values, values[3], 7, VALUES[1]["w"]]
    assert_same(expected, [tp.load(file) for _ in expected])
    with pytest.raises(EOFError):
        tp.load(file)
