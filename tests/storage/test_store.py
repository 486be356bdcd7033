import datetime
import os
import time

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.testing import assert_same, assert_transport
from tests.support.processes import command, eventually, python, running


def test_the_contract(place):
    store = tp.Store(place[0], storage_options=place[1])
    assert_transport(store, store)
    assert store.stats() == {"references": 0, "bytes": 0}


def test_a_body_outlives_its_sender(tmp_path):
    code = "import sys, numpy, tensorpost as tp; print(tp.encode(numpy.arange(99_999), provider=tp.Store(sys.argv[1])).hex())"
    message = bytes.fromhex(python(code, tmp_path, torch=False))
    tp.Store(tmp_path).wait(message)
    assert_same(np.arange(99_999), tp.decode(message, source=str(tmp_path)))


def test_a_body_appears_whole_or_not_at_all(place):
    store = tp.Store(place[0], storage_options=place[1])
    failing = tp.Buffer(30 << 20, lambda offset, n: bytes(n) if offset < 20 << 20 else 1 / 0)
    with pytest.raises(tp.TransferError, match="ZeroDivisionError"):
        store.offer("a" * 32, failing, None)
    assert store.stats()["references"] == 0 and store.expire(0) == 0


def test_expire_removes_old_bodies_and_nothing_else(place, weights):
    store = tp.Store(place[0], storage_options=place[1])
    message = tp.encode(weights, provider=store)
    tp.save(1, f"{place[0]}/keep.safetensors", storage_options=place[1])
    assert store.expire(datetime.timedelta(hours=1)) == 0
    assert_same(weights, tp.decode(message, source=store))
    time.sleep(0.05)
    assert store.expire(0) == 1
    with pytest.raises(tp.ExpiredError):
        tp.decode(message, source=store)
    assert tp.load(f"{place[0]}/keep.safetensors", storage_options=place[1]) == 1


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_expire_removes_an_upload_whose_sender_died(request, tmp_path, kind):
    options = request.getfixturevalue("s3") if kind == "s3" else None
    url = "s3://bucket/abandoned" if options else str(tmp_path)
    code = f"""
        import time, tensorpost as tp
        def read(offset, n):
            if offset > 20 << 20:
                print(flush=True)
                time.sleep(200)
            return bytes(n)
        tp.Store({url!r}, storage_options={options!r}).offer("b" * 32, tp.Buffer(99 << 20, read), None)
    """
    store = tp.Store(url, storage_options=options)
    with running(command(code)) as sender:
        sender.stdout.readline()
        assert store.stats()["references"] == 0 and store.expire(3600) == 0
    eventually(lambda: store.expire(0) == 1)
    assert store.expire(0) == 0 and (options or not os.listdir(tmp_path))


@pytest.mark.parametrize("max_shard_size", [None, "600kB"])
def test_save_and_load_take_the_same_urls(place, weights, max_shard_size):
    url, options = f"{place[0]}/run/", place[1]
    for value in ({"old": np.arange(3_000_000), "older": np.ones(99_999)}, weights):
        tp.save(value, url, max_shard_size=max_shard_size, storage_options=options)
        assert_same(value, tp.load(url.rstrip("/"), storage_options=options))
    assert_same(
        weights["embed"][7:9], tp.load(url, lazy=True, storage_options=options)["embed"][7:9]
    )
    with pytest.raises(FileNotFoundError):
        tp.load(url + "other.safetensors", storage_options=options)


def test_damage_in_a_remote_checkpoint_is_not_blamed_on_a_sender(weights):
    import fsspec

    tp.save(weights, url := "memory://damaged/a.safetensors")
    files = fsspec.filesystem("memory")
    files.pipe(url, files.cat(url)[:-9] + b"different")
    with pytest.raises(tp.CorruptError, match="tensorpost verify"):
        tp.load(url)


def test_a_stored_body_that_is_damaged_or_cut(tmp_path):
    message = tp.encode(np.arange(99_999), provider=tp.Store(tmp_path))
    (file,) = tmp_path.iterdir()
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(tp.CorruptError, match="damaged"):
        tp.decode(message, source=tmp_path)
    file.write_bytes(b"short")
    with pytest.raises(tp.TensorpostError, match="ended early"):
        tp.decode(message, source=tmp_path, timeout=0.3)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda store: tp.encode(np.ones(99_999), provider=store, receivers=1), "cannot count"),
        (lambda store: store.withdraw("../secret"), "hexadecimal"),
        (lambda store: store.expire(-1), "older_than"),
        (lambda store: tp.Store("nosuchscheme://a"), "cannot open"),
        (lambda store: tp.Store("oci://a"), "pip install"),
        (lambda store: tp.Store(None), "path or a URL"),
        (lambda store: tp.encode(np.ones(99_999), provider=tp.Store(__file__)), "cannot write"),
    ],
)
def test_mistakes(tmp_path, call, said):
    with pytest.raises(tp.TensorpostError, match=said):
        call(tp.Store(tmp_path))
