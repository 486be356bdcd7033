import os
import sys

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.integrations.kombu import configure
from tensorpost.testing import assert_same
from tests.support import samples
from tests.support.frameworks import only_in_ci, redis_server, running_family
from tests.support.processes import python

only_in_ci("Celery")

import kombu  # noqa: E402
from celery import chain, chord, group  # noqa: E402
from kombu.serialization import dumps, loads  # noqa: E402

from tests.integrations import celery_tasks as tasks  # noqa: E402

WAIT = 90
LARGE = np.arange(300_000.0)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Redis and a worker."""
    folder = tmp_path_factory.mktemp("celery")
    worker = [sys.executable, "-m", "celery", "--app", tasks.__name__, "worker", "--concurrency=1"]
    worker += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    with redis_server(folder) as url:
        settings = {**os.environ, "TASKS_BROKER": url, "TASKS_STORE": str(folder / "store")}
        with running_family(worker, folder / "worker.log", env=settings):
            yield url, folder / "store"
            tasks.app.backend.result_consumer.stop()
            tasks.app.close()


@pytest.fixture(autouse=True)
def _default_options():
    yield
    configure()


@pytest.fixture
def store(cluster):
    tasks.connect(*cluster)
    return tp.Store(cluster[1])


def test_tensors_and_registered_classes_reach_a_task_and_return(store):
    value = {"batch": tasks.Batch(torch.ones(3).bfloat16()), (1, 2): {np.float32(3)}}
    assert_same(value, tasks.echo.delay(value).get(WAIT))


def test_chains_groups_and_chords(store):
    def scaled():
        return (tasks.scale.s(LARGE, factor) for factor in (1, 2, 3))

    total, double = tasks.total.s, tasks.scale.s(2)
    assert_same(LARGE * 6, chain(tasks.scale.s(LARGE, 3), double)().get(WAIT))
    assert_same([LARGE, LARGE * 2, LARGE * 3], group(scaled())().get(WAIT))
    assert_same(LARGE * 12, chord(scaled(), total() | double)().get(WAIT))
    # The worker itself starts this chord, from a signature with a lazy group in the message.
    nested = tasks.echo.s(LARGE) | chord((tasks.scale.s(n) for n in (1, 2)), total())
    assert_same(LARGE * 3, nested().get(WAIT))
    assert_same([LARGE * 2], tasks.scale.starmap([(LARGE, 2)]).delay().get(WAIT))


def test_exceptions_return_with_their_arrays(store):
    with pytest.raises(tasks.OutOfRangeError) as caught:
        (tasks.fail.s(LARGE) | tasks.scale.s(2))().get(WAIT)
    assert_same(("too large", LARGE), caught.value.args)
    with pytest.raises(tasks.OutOfRangeError):
        chord([tasks.echo.s(1), tasks.fail.s(2)], tasks.total.s())().get(WAIT)


def test_an_unregistered_type_fails_its_task_by_name(store):
    with pytest.raises(kombu.exceptions.EncodeError, match="Celery"):
        tasks.echo.delay(tasks.app)
    with pytest.raises(kombu.exceptions.EncodeError, match="Celery"):
        tasks.unregistered.delay().get(WAIT)


def test_large_arrays_stay_out_of_the_broker_and_outlive_a_redelivery(store, cluster, tmp_path):
    store.expire(0)
    assert tasks.die_once.delay(LARGE, tmp_path / "died").get(WAIT) == LARGE.sum()
    assert (tmp_path / "died").exists() and store.stats()["bytes"] >= LARGE.nbytes
    with kombu.Connection(cluster[0]) as connection, connection.SimpleQueue("plain") as queue:
        queue.put({"array": LARGE}, serializer="tensorpost")
        message = queue.get(timeout=WAIT)
        assert len(message.body) < 1000
        assert_same({"array": LARGE}, message.payload)
        message.ack()
    assert store.expire(0) == 2


def roundtrip(value):
    content_type, encoding, data = dumps(value, "tensorpost")
    return loads(data, content_type, encoding)


def test_a_result_that_is_reported_twice_has_the_same_bytes(tmp_path):
    """Before 5.7, Celery's Redis backend counts a chord's parts by them."""
    configure(provider=tp.Store(tmp_path), key=bytes(16))
    parts = [[1, "task", "SUCCESS", array] for array in (LARGE, LARGE.copy(), -LARGE)]
    first, again, other = (dumps(part, "tensorpost")[2] for part in parts)
    assert first == again != other and len(first) < 1000 and len(os.listdir(tmp_path)) == 2
    assert_same(parts[0], loads(first, "application/x-tensorpost", "binary"))


def test_every_kind_crosses_with_no_configuration():
    value = samples.all_values()
    assert_same(value, roundtrip(value))


def test_options_apply_to_both_directions(registry):
    configure(key=bytes(16), registry=registry, limits=tp.Limits(max_bytes=1000))
    assert roundtrip(tasks.echo.s(1)) == dict(tasks.echo.s(1))
    with pytest.raises(kombu.exceptions.DecodeError, match="max_bytes"):
        roundtrip(LARGE)
    with pytest.raises(kombu.exceptions.DecodeError, match="sign"):
        loads(tp.encode(1), "application/x-tensorpost", "binary")


def test_a_signature_must_hold_a_dict(registry):
    class Wrong(tp.Decomposer[tasks.Batch]):
        name = "celery.Signature"
        decompose = recompose = lambda self, value: 1

    registry.register(Wrong)
    with pytest.raises(kombu.exceptions.DecodeError, match="must be a dict"):
        loads(tp.encode(tasks.Batch(1), registry=registry), "application/x-tensorpost", "binary")


def test_wrong_options_are_refused_at_once():
    for options in ({"provider": tp.MemoryProvider()}, {"receivers": 1}):
        with pytest.raises(ValueError, match="Store"):
            configure(**options)
    with pytest.raises(TypeError, match="compres"):
        configure(compres=True)


def test_kombu_finds_the_serializer_and_loads_nothing_heavy():
    loaded = python("""
        import sys
        from kombu.serialization import dumps
        dumps({"a": 1}, "tensorpost")
        print(*sys.modules)
    """).split()
    assert "tensorpost" in loaded and {"torch", "celery", "fsspec"}.isdisjoint(loaded)
