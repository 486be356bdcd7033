"""What an inference engine needs of a subscriber: little memory, `changed`, pins and rewinds."""

import copy
import gc
import threading
import tracemalloc

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tensorpost.versions.index import index_name
from tests.support.versions import SIZE, CountingStore, blank, first, train

KEY = bytes(range(32))


def peak_of(call):
    gc.collect()
    tracemalloc.reset_peak()
    call()
    return tracemalloc.get_traced_memory()[1]


@pytest.mark.parametrize("share", [0.024, 0.15])
def test_a_subscriber_holds_one_copy(tmp_path, share):
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.integers(0, 1 << 16, 200_000, "u2") for i in range(80)}
    nbytes, publisher = 80 * 400_000, tp.Publisher(tmp_path, "t")
    steps = (rng.random(200_000) < share).astype("u2") * rng.integers(1, 200, 200_000, "u2")
    for version in range(4):
        publisher.publish(weights, version)
        for weight in weights.values():
            weight += steps
    subscriber = tp.Subscriber(tmp_path, "t")
    tracemalloc.start()
    try:
        assert nbytes < peak_of(lambda: subscriber.pull(version=2)) < 1.25 * nbytes
        assert peak_of(lambda: subscriber.pull(into=subscriber.value)) < 1.25 * nbytes
        subscriber.pull(version=2)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 1.02 * nbytes
    finally:
        tracemalloc.stop()


def test_a_plain_pull_starts_from_the_earlier_value_and_leaves_it_alone(tmp_path):
    store, weights = CountingStore(tmp_path), {**first(), "notes": bytearray(9000)}
    publisher, subscriber = tp.Publisher(tmp_path, "t", chunk_size=4096), tp.Subscriber(store, "t")
    publisher.publish(weights)
    subscriber.pull()
    earlier, _ = subscriber.value, store.moved()
    publisher.publish(train(weights, 1))
    subscriber.pull()
    assert store.moved() < 0.03 * SIZE
    subscriber.value["up"][0] = 7  # the caller may do anything to what it was given
    subscriber.value["notes"].clear()
    subscriber.pull()
    assert_same(weights, subscriber.value)
    publisher.publish(train(weights, 2))
    subscriber.pull(into=subscriber.value)
    assert_same(weights, subscriber.value)
    assert_same({**first(), "notes": bytearray(9000)}, earlier)


def test_an_earlier_tensor_whose_storage_was_freed_is_no_base(tmp_path):
    tp.Publisher(tmp_path, "t").publish(torch.arange(9000.0))
    subscriber = tp.Subscriber(tmp_path, "t")
    subscriber.pull()
    subscriber.value.untyped_storage().resize_(0)
    subscriber.pull()
    assert torch.equal(subscriber.value, torch.arange(9000.0))


def test_new_tensors_may_be_on_the_meta_device(tmp_path):
    tp.Publisher(tmp_path, "t").publish(torch.arange(9000.0))
    subscriber = tp.Subscriber(tmp_path, "t", device="meta")
    assert subscriber.pull() == subscriber.pull() and subscriber.value.is_meta


def test_the_subscribers_own_value_gives_way_to_other_keys_and_shapes(tmp_path):
    store, weights = CountingStore(tmp_path), first()
    publisher, subscriber = tp.Publisher(tmp_path, "t"), tp.Subscriber(store, "t")
    publisher.publish(weights)
    subscriber.pull()
    own, _ = subscriber.value, store.moved()
    value = {"embed": weights["embed"], "bias": np.ones(3), "sparse": torch.eye(3).to_sparse()}
    publisher.publish(value)
    subscriber.pull(into=own)
    assert tp.digest(own) == tp.digest(value) and store.moved() < 0.02 * SIZE
    assert "bias" in subscriber.changed and "embed" not in subscriber.changed
    subscriber.pull(into=np.ones(3), select="bias")
    with pytest.raises(tp.DecodeError, match="does not match"):  # this is the caller's array
        subscriber.pull(into=subscriber.value)


@pytest.mark.parametrize("way", ["plain", "own value", "in place", "cast", "prefetched"])
def test_changed_names_the_arrays_that_differ(tmp_path, way):
    def layers(dtype):
        tied, made = torch.zeros(50, dtype=dtype), lambda: torch.zeros(40, 40, dtype=dtype)
        return {"embed": tied, "layers": [{"q": made(), "k": made()}], "head": tied, "step": 0}

    trainer, worker = (
        layers(torch.float32),
        layers(torch.float64 if way == "cast" else torch.float32),
    )
    publisher, subscriber = tp.Publisher(tmp_path, "t"), tp.Subscriber(tmp_path, "t", cast=True)

    def changed(*tensors):
        for tensor in tensors:
            tensor.view(-1)[3] += 1
        publisher.publish(trainer)
        into = {"plain": None, "own value": subscriber.value}.get(way, worker)
        if way == "prefetched":
            subscriber.prefetch(into=into)
        subscriber.apply(into=into)
        return subscriber.changed

    q, k = trainer["layers"][0].values()
    assert subscriber.changed == []
    assert changed(q, k, trainer["embed"]) == ["embed", "head", "layers.0.k", "layers.0.q"]
    assert changed(k) == ["layers.0.k"]
    assert changed() == []
    assert changed(trainer["head"]) == ["embed", "head"]
    if way != "plain":
        subscriber.value["layers"][0]["q"][0] = 9
        assert changed() == ["layers.0.q"]


def test_changed_has_the_names_after_select_and_rename_and_survives_a_failure(tmp_path):
    weights, worker = first(), {name.upper(): array for name, array in blank().items()}
    publisher = tp.Publisher(tmp_path, "t")
    subscriber = tp.Subscriber(tmp_path, "t", into=worker, select="model", rename=str.upper)
    publisher.publish({"model": weights, "other": np.ones(3)})

    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        subscriber.pull(progress=interrupt)
    assert subscriber.version is None
    assert subscriber.pull() == 1 and subscriber.changed == sorted(worker)


def test_a_version_is_pinned(places):
    target, source, _ = places
    publisher, subscriber = (
        tp.Publisher(target, "t", keep=3, full_every=1),
        tp.Subscriber(source, "t"),
    )
    weights, worker, history = first(), blank(), {}
    for version in (2, 4, 6, 8):
        history[version] = copy.deepcopy(train(weights, version))
        publisher.publish(weights, version)
    for version in (6, 4, np.int64(8)):
        assert subscriber.pull(into=worker, version=version) == version
        assert_same(history[version], worker)
    assert subscriber.prefetch(into=worker, version=6) == 6
    worker["up"][0] = 0  # so that it must download again
    assert subscriber.apply(into=worker) == 6 and subscriber.wait(timeout=0) == 8
    subscriber.prefetch(into=worker)
    assert subscriber.apply(into=worker, version=4) == 4
    for gone in (2, 5):
        with pytest.raises(tp.ExpiredError, match=f"no version {gone}.*between 4 and 8"):
            subscriber.pull(version=gone)
    with pytest.raises(tp.TransferTimeoutError, match="no version 9"):
        subscriber.pull(version=9, timeout=0)
    with pytest.raises(ValueError, match="version must"):
        subscriber.pull(version="8")
    threading.Timer(0.05, publisher.publish, [weights]).start()
    assert subscriber.pull(into=worker, version=9) == 9


@pytest.mark.parametrize("key", [None, KEY], ids=["unsigned", "signed"])
@pytest.mark.parametrize("resumed_at", [2, 4, 7])
def test_a_rewind_starts_a_series_that_subscribers_follow(tmp_path, key, resumed_at):
    store, weights, worker = CountingStore(tmp_path), first(), blank()
    publisher = tp.Publisher(tmp_path, "t", key=key, keep=8)
    subscriber = tp.Subscriber(store, "t", key=key, timeout=0, into=worker)
    for version in range(1, 5):
        publisher.publish(train(weights, version), version)
    subscriber.pull()
    before, _ = (tmp_path / index_name("t", 0)).read_bytes(), store.moved()
    publisher = tp.Publisher(tmp_path, "t", key=key, keep=8)
    with pytest.raises(ValueError, match="rewind=True"):
        publisher.publish(weights, 2)
    assert publisher.publish(train(weights, 20), resumed_at, rewind=True) == publisher.version
    assert subscriber.wait() == subscriber.wait(4) == subscriber.pull() == resumed_at
    assert tp.digest(worker) == tp.digest(weights) and store.moved() < 0.03 * SIZE
    with pytest.raises(tp.ExpiredError):
        subscriber.pull(version=1)
    with pytest.raises(tp.TransferTimeoutError):
        subscriber.pull(version=resumed_at + 1)
    assert tp.Publisher(tmp_path, "t", key=key).publish(train(weights, 21)) == resumed_at + 1
    assert subscriber.pull(version=resumed_at + 1) and tp.digest(worker) == tp.digest(weights)
    if key is not None:
        (tmp_path / index_name("t", 0)).write_bytes(before)
        for call in (subscriber.pull, subscriber.wait, lambda: subscriber.pull(version=4)):
            with pytest.raises(tp.DecodeError, match="replayed"):
                call()


def test_wrong_arguments_of_a_rewind_and_a_run(tmp_path):
    publisher = tp.Publisher(tmp_path, "t")
    for call, text in [
        (lambda: publisher.publish(1, rewind=True), "pass it as version="),
        (lambda: publisher.publish(1, 1, rewind="false"), "True or False"),
        (lambda: tp.Publisher(tmp_path, "t", run=""), "run must"),
        (lambda: tp.Publisher(tmp_path, "t", run="x" * 2000), "at most"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
