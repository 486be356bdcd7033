"""What the place loses, and what changes during a publish, costs at most a full copy."""

import errno
import http.server
import os
import shutil
import threading
import time

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.versions.index import index_name
from tests.support.versions import blank, damage, first, stored_files, stored_index, train

KEY = bytes(range(32))


def follows(subscriber, weights):
    subscriber.pull(into=(worker := blank()))
    return tp.digest(worker) == tp.digest(weights)


@pytest.mark.parametrize("key", [None, KEY], ids=["unsigned", "signed"])
@pytest.mark.parametrize("restarts", [False, True])
def test_an_index_that_is_damaged_anywhere_or_lost_is_replaced(tmp_path, restarts, key):
    publisher, weights = tp.Publisher(tmp_path, "t", key=key, keep=2), first()
    subscriber, index = tp.Subscriber(tmp_path, "t", key=key), tmp_path / index_name("t", 0)
    harms = [lambda path, at=at: damage(path, at) for at in (0, 6, 7, 8, 16, 20, 27, 50, -1)]
    publisher.publish(weights)
    for step, harm in enumerate([*harms, os.remove, lambda path: path.write_bytes(b"")]):
        assert follows(subscriber, weights)
        harm(index)
        publisher = tp.Publisher(tmp_path, "t", key=key, keep=2) if restarts else publisher
        assert publisher.publish(train(weights, step)) == (1 if restarts else step + 2)
        assert subscriber.wait(timeout=0) == publisher.version
        assert set(os.listdir(tmp_path)) == stored_files(tmp_path, "t", key=key)
    damage(index)
    with pytest.raises(tp.CorruptError, match="next publish replaces it"):
        subscriber.pull()
    with pytest.raises(tp.TransferTimeoutError, match="damaged"):
        subscriber.wait(timeout=0)
    publisher.clear()
    assert not os.listdir(tmp_path)


def test_an_index_that_is_whole_is_never_taken_for_a_damaged_one(tmp_path):
    tp.Publisher(tmp_path, "t", key=KEY).publish(1)
    for key in (None, KEY[::-1]):
        with pytest.raises(tp.DecodeError):
            tp.Publisher(tmp_path, "t", key=key)
    publisher = tp.Publisher(tmp_path, "later")
    (tmp_path / index_name("later", 0)).write_bytes(tp.encode({"layout": 3}))
    with pytest.raises(tp.DecodeError, match="upgrade"):
        publisher.publish(1)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("harm", [os.remove, damage, truncate])
@pytest.mark.parametrize(("row", "kind"), [(0, "full"), (1, "delta"), (2, "delta")])
def test_the_next_publish_makes_up_for_a_lost_file(tmp_path, harm, row, kind):
    publisher, weights = tp.Publisher(tmp_path, "t", keep=50), first()
    for step in range(3):
        publisher.publish(train(weights, step))
    path = tmp_path / stored_index(tmp_path, "t")["versions"][row][kind][0]
    harm(path)
    if path.exists():  # a coarse clock may not have ticked since it was written
        os.utime(path, (time.time() + 5,) * 2)
    publisher.publish(train(weights, 9))
    assert follows(tp.Subscriber(tmp_path, "t"), weights)
    publisher.publish(train(weights, 10))
    assert stored_index(tmp_path, "t")["versions"][-1]["full"] is None


def test_a_damaged_full_copy_is_passed_by_the_deltas(tmp_path):
    publisher, weights = tp.Publisher(tmp_path, "t", full_every=2), first()
    for step in range(3):
        publisher.publish(train(weights, step))
    damage(tmp_path / stored_index(tmp_path, "t")["versions"][-1]["full"][0])
    assert follows(tp.Subscriber(tmp_path, "t"), weights)


@pytest.mark.parametrize("goes_on", ["the same publisher", "a new one", "nobody"])
def test_a_folder_that_is_restored_from_a_backup(tmp_path, goes_on):
    folder, weights = tmp_path / "topic", first()
    tp.Publisher(folder, "t").publish(weights)
    shutil.copytree(folder, tmp_path / "backup")
    publisher, subscriber = tp.Publisher(folder, "t"), tp.Subscriber(folder, "t", timeout=0)
    for step in range(9):
        publisher.publish(train(weights, step))
    assert follows(subscriber, weights)
    shutil.rmtree(folder)
    shutil.copytree(tmp_path / "backup", folder)
    if goes_on == "nobody":
        assert follows(subscriber, first()) and subscriber.version == 1
        return
    publisher = tp.Publisher(folder, "t") if goes_on == "a new one" else publisher
    assert publisher.publish(train(weights, 99)) == (2 if goes_on == "a new one" else 11)
    assert subscriber.wait() == publisher.version and follows(subscriber, weights)
    assert follows(tp.Subscriber(folder, "t"), weights)
    assert set(os.listdir(folder)) == stored_files(folder, "t")


def test_a_publisher_outlives_its_server():
    weights = first()
    with tp.serve(uploads=True, token="t" * 16) as server:
        publisher = tp.Publisher(server.url, "t", token="t" * 16)
        publisher.publish(weights)
    with tp.serve(port=int(server.url.split(":")[-1]), uploads=True, token="t" * 16) as server:
        assert publisher.publish(train(weights, 1)) == 2
        assert follows(tp.Subscriber(server, "t"), weights)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("share", [0.02, 1], ids=["a delta", "stored whole"])
@pytest.mark.parametrize("nth_read", range(1, 5))
def test_a_version_is_from_before_or_after_a_change_during_publish(
    tmp_path, nth_read, share, compress
):
    weights, reads = first(), None

    def read(offset, n):  # each pass over the value comes here, between its arrays
        if reads is not None and next(reads) == nth_read:
            train(weights, 7)
        return bytes(n)

    def value():
        return {"a": weights["embed"], "hook": tp.Buffer(5000, read), "z": weights["up"], **weights}

    publisher, subscriber = (
        tp.Publisher(tmp_path, "t", compress=compress),
        tp.Subscriber(tmp_path, "t"),
    )
    publisher.publish(value())
    subscriber.pull()
    weights["up"].view("u2")[:] ^= np.uint16(share == 1) * np.arange(384, dtype="u2")[::-1] * 171
    before, reads = tp.digest(train(weights, 1)), iter(range(1, 99))
    publisher.publish(value())
    reads = None
    for follower in (subscriber, tp.Subscriber(tmp_path, "t")):
        assert follower.pull() == 2
        assert tp.digest({k: follower.value[k] for k in weights}) in (before, tp.digest(weights))
    publisher.publish(value())
    assert subscriber.pull() == 3 and tp.digest(subscriber.value) == tp.digest(value())


def test_an_array_that_keeps_changing_is_refused(tmp_path):
    publisher = tp.Publisher(tmp_path, "t")
    publisher.publish(first())
    with pytest.raises(tp.EncodeError, match=r'obj\["noise"\].*kept changing'):
        publisher.publish({**blank(), "noise": tp.Buffer(5000, lambda _, n: os.urandom(n))})
    assert follows(tp.Subscriber(tmp_path, "t"), first()) and publisher.publish(blank()) == 2


@pytest.mark.parametrize("way", ["new", "in place", "cast", "strided"])
@pytest.mark.parametrize("behind", [False, True])
def test_a_result_without_the_versions_sums_is_never_returned(tmp_path, way, behind):
    publisher, weight = tp.Publisher(tmp_path, "t"), torch.arange(9000.0)
    targets = {
        "in place": weight * 0,
        "cast": weight.double(),
        "strided": torch.zeros(9000, 2)[:, 0],
    }
    subscriber = tp.Subscriber(tmp_path, "t", into=targets.get(way), cast=True)
    publisher.publish(weight)
    if behind:
        subscriber.pull()
    weight[5] = 0
    publisher.publish(weight)
    index = stored_index(tmp_path, "t")
    index["versions"][-1] |= {"sums": bytes(8), "fingerprints": bytes(8)}
    (tmp_path / index_name("t", 0)).write_bytes(tp.encode(index))
    with pytest.raises(tp.CorruptError, match="does not have the sum"):
        subscriber.pull()


def test_a_stale_handle_is_tried_again(tmp_path, monkeypatch):
    tp.Publisher(tmp_path, "t").publish(first())
    real, calls = os.preadv, iter(range(1000))

    def stale_now_and_then(*arguments):
        if next(calls) % 2 == 0:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(*arguments)

    monkeypatch.setattr(os, "preadv", stale_now_and_then)
    assert follows(tp.Subscriber(tmp_path, "t"), first()) and next(calls) > 3


def test_a_403_is_not_yet_for_a_subscriber_and_an_error_for_a_publisher(tmp_path):
    class Bucket(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = tmp_path / self.path.partition("?")[0].lstrip("/")
            self.send_response(200 if path.exists() else 403)
            data = path.read_bytes() if path.exists() else b""
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as bucket:
        threading.Thread(target=bucket.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{bucket.server_port}"
        subscriber = tp.Subscriber(url, "t")
        for call in (subscriber.wait, subscriber.pull):
            with pytest.raises(tp.TransferTimeoutError, match="403"):
                call(timeout=0.05)
        with pytest.raises(tp.TransferError, match="403"):
            tp.Publisher(url, "t")
        threading.Timer(0.05, tp.Publisher(tmp_path, "t").publish, [7]).start()
        assert subscriber.wait() == 1
        bucket.shutdown()


def test_an_offloaded_model_is_refused_and_dtype_goes_by_name(tmp_path):
    publisher = tp.Publisher(tmp_path, "t", dtype=lambda n: None if "1." in n else torch.bfloat16)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    publisher.publish({"model": model, "state": {"step": torch.tensor(257.0)}})
    subscriber = tp.Subscriber(tmp_path, "t")
    subscriber.pull()
    dtypes = [tensor.dtype for tensor in subscriber.value["model"].values()]
    assert dtypes == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert subscriber.value["state"]["step"] == 257
    model[1].to("meta")
    for value in (model, model.state_dict()):
        with pytest.raises(tp.EncodeError, match="meta"):
            publisher.publish(value)


def test_reading_an_index_stays_within_its_budget(tmp_path):
    tp.Publisher(tmp_path, "t").publish(1)
    index, count = stored_index(tmp_path, "t"), 3000
    (row,) = index["versions"]

    def rows(**fields):
        names = (f"{row['full'][0][:24]}{number:08x}" for number in range(count))
        deltas = [{"delta": [name, 10, 5, b""], "base": [0, n]} for n, name in enumerate(names)]
        base = {**row, "full": None, "fingerprints": b"", **fields}
        return [{**base, "version": 0}] + [
            {**base, "version": n + 1, **delta} for n, delta in enumerate(deltas)
        ]

    path = tmp_path / index_name("t", 0)
    path.write_bytes(tp.encode({**index, "versions": rows()}))  # no chain reaches a full copy
    with pytest.raises(tp.TransferTimeoutError):
        tp.Subscriber(tmp_path, "t", timeout=0).pull()
    path.write_bytes(tp.encode({**index, "versions": rows(sums=bytes(80_000))}))  # all share them
    with pytest.raises(tp.LimitError):
        tp.Subscriber(tmp_path, "t", timeout=0).pull()
    path.write_bytes(tp.encode({**index, "large": bytes(1 << 20)}, compress=True))
    with pytest.raises(tp.CorruptError, match="never compressed"):
        tp.Subscriber(tmp_path, "t", timeout=0).pull()
