"""Values that do not fit in memory: `Deferred`s and `Lazy`s."""

import io
import os
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch

import tensorpost as tp
from tensorpost.checkpoint import saving
from tensorpost.testing import assert_same


@pytest.fixture(params=["disk", "shards", "memory", "open file", "bucket"])
def round_trip(request, tmp_path):
    """A function that saves a value, and returns one that loads it."""
    options = (
        {"storage_options": request.getfixturevalue("s3")} if request.param == "bucket" else {}
    )
    path = {"memory": f"memory://{tmp_path.name}/", "bucket": f"s3://bucket/{tmp_path.name}/"}.get(
        request.param, f"{tmp_path}/out/"
    )

    def save(value, **more):
        if request.param == "open file":
            with open(tmp_path / "file", "wb") as file:
                tp.save(value, file, **more)
            return lambda: tp.load(tmp_path / "file")
        size = "3MB" if request.param == "shards" else None
        tp.save(value, path, max_shard_size=size, **options, **more)
        return lambda: tp.load(path, **options)

    return save


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_each_is_made_once_and_dropped_before_the_next(round_trip, dtype):
    arrays = {
        "large": torch.rand(700, 1000),
        "turned": torch.rand(3, 4).T,
        "strided": torch.arange(10)[::2],
        "empty": torch.ones(0, 2),
        "step": torch.tensor(301.0),
        "numpy": np.arange(6, dtype="i2").reshape(2, 3).T,
    }
    made = []

    def deferred(array):
        def make():
            assert threading.current_thread() is threading.main_thread()
            assert all(earlier() is None for earlier in made)
            copy = array.copy("K") if isinstance(array, np.ndarray) else array.clone()
            made.append(
                weakref.ref(copy if isinstance(copy, np.ndarray) else copy.untyped_storage())
            )
            return copy

        return tp.Deferred(make, shape=array.shape, dtype=array.dtype)

    value = {name: deferred(array) for name, array in arrays.items()}
    loaded = round_trip({**value, "tied": value["large"], "real": np.ones(2, int)}, dtype=dtype)()
    assert len(made) == len(arrays) and loaded["tied"] is loaded["large"]
    for name, array in arrays.items():
        expected = array.to(dtype or array.dtype) if name in ("large", "turned", "empty") else array
        assert tp.digest(loaded[name]) == tp.digest(expected) and type(loaded[name]) is type(array)


@pytest.mark.parametrize(
    ("result", "said"),
    [
        (lambda: torch.ones(3, 2), r"gave a torch float32\[3, 2\]"),
        (lambda: torch.ones(2, 3).double(), "gave a torch float64"),
        (lambda: np.ones((2, 3), "f4"), "gave a numpy float32"),
        (lambda: torch.ones(2, 3, device="meta"), "not the dense"),
        (lambda: torch.ones(2, 3).to_sparse(), "not the dense"),
        (lambda: None, "gave a NoneType"),
        (lambda: open("/no/such/file"), "raised FileNotFoundError"),  # noqa: SIM115
    ],
)
@pytest.mark.parametrize("options", [{}, {"max_shard_size": 8, "dtype": torch.half}])
def test_a_wrong_result_leaves_the_old_checkpoint(tmp_path, result, said, options):
    tp.save("old", tmp_path)
    value = {"first": np.ones(9), "w": tp.Deferred(result, shape=(2, 3), dtype=torch.float32)}
    with pytest.raises(tp.EncodeError, match=rf'obj\["w"\]: its make\(\).*{said}'):
        tp.save(value, tmp_path, **options)
    assert tp.load(tmp_path) == "old" and os.listdir(tmp_path) == ["model.safetensors"]


@pytest.mark.parametrize(
    ("make", "shape", "dtype", "said"),
    [
        (np.ones(1), (1,), "f8", "make must"),
        (list, 3, "f8", "shape must"),
        (list, (-1,), "f8", "shape must"),
        (list, (1,), None, "dtype must"),
        (list, (1,), object, "dtype must"),
        (list, (1,), torch.qint8, "dtype must"),
    ],
)
def test_a_wrong_argument_is_named(make, shape, dtype, said):
    with pytest.raises(ValueError, match=said):
        tp.Deferred(make, shape=shape, dtype=dtype)


def test_the_other_calls_take_a_deferred_too():
    array, calls = np.arange(24.0).reshape(4, 6), []
    deferred = tp.Deferred(lambda: calls.append(1) or array, shape=[4, 6], dtype=float)
    assert (deferred.shape, repr(deferred)) == ((4, 6), "<Deferred numpy float64[4, 6]>")
    with pytest.raises(ValueError, match="holds no data"):
        np.asarray(deferred)
    for options in ({}, {"split": 2}, {"compress": True}, {"base": array * 2}):
        assert_same(array, tp.decode(tp.encode(deferred, **options), base=array * 2))
    tp.write(deferred, stream := io.BytesIO())
    assert_same(array, tp.decode(stream.getvalue()))
    assert tp.digest(deferred) == tp.digest(array) and len(calls) == 6
    assert_same(array, tp.decode(tp.encode(tp.Shard(deferred, (8, 6), (4, 0)))).local)


@pytest.mark.parametrize("most", [0, 100])
def test_a_background_save_calls_make_before_it_returns(tmp_path, monkeypatch, most):
    monkeypatch.setattr(saving, "_MOST_PRODUCED", most)
    live, threads = np.ones(3), []
    deferred = tp.Deferred(
        lambda: threads.append(threading.current_thread()) or live, shape=(3,), dtype=float
    )
    saved = tp.save_in_background(deferred, tmp_path)
    live[:] = 2
    assert (most or saved.done()) and saved.result() is None
    assert threads == [threading.current_thread()] and tp.load(tmp_path).tolist() == [1, 1, 1]


def test_lazys_are_saved_as_their_values(tmp_path, weights, round_trip):
    value = {**weights, "raw": bytes(5000), "sparse": torch.eye(3).to_sparse()}
    tp.save(value, tmp_path / "source")
    lazy = tp.load(tmp_path / "source", lazy=True)
    assert_same(value, round_trip(lazy)())
    assert tp.digest(round_trip(lazy, dtype="float16")()) == tp.digest(value, dtype="float16")


def test_a_checkpoint_is_resharded_in_place(tmp_path, weights):
    tp.save(weights, tmp_path)
    for size in ("100kB", "1MB", None):
        tp.save(tp.load(tmp_path, lazy=True), tmp_path, max_shard_size=size)
        assert_same(weights, tp.load(tmp_path))
    assert "embed" in safetensors.torch.load_file(tmp_path / "model.safetensors")


def test_a_provider_is_told_only_when_its_lazys_are_saved(tmp_path):
    provider = tp.MemoryProvider()
    message = tp.encode([np.ones(9)], provider=provider, inline_limit=0, receivers=1)
    lazy = tp.decode(message, source=provider, lazy=True)
    with pytest.raises(ZeroDivisionError):
        tp.save(lazy, tmp_path, progress=lambda *_: 1 / 0)
    assert provider.stats()["references"] == 1
    tp.save(lazy, tmp_path)
    provider.wait(message, timeout=30)


@pytest.mark.parametrize("how", ["copy", "cast", "merge"])
def test_memory_is_bounded(tmp_path, how):
    count, size = 32, 500_000
    ones = tp.Deferred(lambda: np.ones(size, "f4"), shape=(size,), dtype="f4")
    model = {f"w{n}": tp.Deferred(ones.make, shape=ones.shape, dtype="f4") for n in range(count)}
    tracemalloc.start()
    tp.save(model, tmp_path / "a", max_shard_size="3MB")
    value = lazy = tp.load(tmp_path / "a", lazy=True)
    if how == "merge":
        value = {
            k: tp.Deferred(lambda a=a: a.fetch() + a.fetch(), shape=a.shape, dtype=a.dtype)
            for k, a in lazy.items()
        }
    tp.save(value, tmp_path / "b", dtype="float16" if how == "cast" else None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < count * size * 4 / 3
    assert tp.load(tmp_path / "b", select="w31")[-1] == (2 if how == "merge" else 1)


def test_a_lazy_view_and_its_attributes_are_passed_on(tmp_path):
    whole, provider = torch.arange(6.0), tp.MemoryProvider()
    whole.role = "bias"
    tp.save({"whole": whole, "part": whole[2:4]}, tmp_path / "a")
    lazy = tp.load(tmp_path / "a", lazy=True)
    tp.save(lazy, tmp_path / "b")
    message = tp.encode(lazy, provider=provider, inline_limit=0)
    for found in (tp.load(tmp_path / "b"), tp.decode(message, source=provider)):
        assert found["part"].tolist() == [2, 3] and found["whole"].role == "bias"
