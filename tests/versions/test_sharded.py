import numpy as np
import pytest

import tensorpost as tp
from tests.support.frameworks import needs_recent_torch
from tests.support.ranks import needs_gloo, run_ranks
from tests.support.versions import SIZE, CountingStore, blank, first, train
from tests.versions import fsdp_ranks


def part(weights, rank, count, axis=0):
    """Views of a rank's share of each matrix. The bias is on all ranks."""
    shards = dict(weights)
    for name, array in weights.items():
        if array.ndim == 2:
            pieces = np.array_split(array, count, axis)
            start = sum(piece.shape[axis] for piece in pieces[:rank])
            shards[name] = tp.Shard(pieces[rank], array.shape, (0, start) if axis else (start, 0))
    return shards


def ranks(place, count, **options):
    return [
        tp.Publisher(place, "policy", rank=r, world_size=count, **options) for r in range(count)
    ]


def publish(publishers, weights, version, only=None):
    for rank, publisher in enumerate(publishers):
        if only is None or rank in only:
            publisher.publish(part(weights, rank, len(publishers)), version)


def test_a_version_appears_when_all_ranks_have_published(places):
    target, source, counted = places
    publishers, weights, worker = ranks(target, 3, keep=2), first(), blank()
    subscriber = tp.Subscriber(source, "policy", timeout=0)
    for version in range(1, 7):
        late = version % 3
        publish(publishers, train(weights, version), version, {0, 1, 2} - {late})
        with pytest.raises(tp.TransferTimeoutError):
            subscriber.wait()
        assert version == 1 or subscriber.pull(into=worker) == version - 1
        publish(publishers, weights, version, {late})
        assert subscriber.pull(into=worker) == version and tp.digest(worker) == tp.digest(weights)
        assert counted.stats()["bytes"] < 2.3 * SIZE
    assert subscriber.pull() and tp.digest(subscriber.value) == tp.digest(weights)


@pytest.mark.parametrize(("split", "count", "most"), [(4, 4, 0.35), (4, 2, 0.6), (None, 3, 1.1)])
def test_sharded_workers_move_only_their_tiles(tmp_path, split, count, most):
    publishers, weights = ranks(tmp_path, 2, split=split, chunk_size=1024), first()
    store, joined = CountingStore(tmp_path), blank()
    workers = [(tp.Subscriber(store, "policy"), part(joined, r, count, 1)) for r in range(count)]
    for version in range(1, 7):
        publish(publishers, train(weights, version), version)
        joined["up"][0, 0] += version == 6
        for subscriber, own in workers:
            assert subscriber.pull(into=own) == version
            assert store.moved() < (most if version == 1 else 0.06 + 0.05 * (version == 6)) * SIZE
        assert tp.digest(joined) == tp.digest(weights)


def test_ranks_with_their_own_keys_and_their_own_full_copies(tmp_path):
    stages = [tp.Publisher(tmp_path, "policy", rank=r, world_size=2, keep=2 + r) for r in (0, 1)]
    weights = first()
    for version in range(1, 8):
        train(weights, version)
        for stage, names in zip(stages, [("embed", "up"), ("down", "bias")], strict=True):
            stage.publish({name: weights[name] for name in names}, version)
        assert tp.Subscriber(tmp_path, "policy").pull(into=(worker := blank())) == version
        assert tp.digest(worker) == tp.digest(weights)


def test_a_rank_that_runs_ahead_keeps_the_newest_version_and_bounded_storage(tmp_path):
    publishers, store, worker = ranks(tmp_path, 2, keep=2), tp.Store(tmp_path), blank()
    weights = first()
    history = {v: tp.decode(tp.encode(train(weights, v))) for v in range(1, 31)}
    publish(publishers, history[1], 1)
    for version in range(2, 31):
        publish(publishers, history[version], version, {0})
        assert store.stats()["bytes"] < 3 * SIZE
    subscriber, seen = tp.Subscriber(store, "policy"), []
    for version in range(2, 31):
        seen.append(subscriber.pull(into=worker))
        assert tp.digest(worker) == tp.digest(history[seen[-1]])
        publish(publishers, history[version], version, {1})
    assert seen[:3] == [1, 2, 3] and seen == sorted(seen) and subscriber.pull() == 30


@pytest.mark.parametrize("new_count", [1, 2, 3])
def test_a_part_from_before_a_restart_is_never_joined_with_later_ones(tmp_path, new_count):
    publishers, weights, worker = ranks(tmp_path, 2), first(), blank()
    publish(publishers, weights, 1)
    publish(publishers, blank(), 2, {0})
    subscriber, before = tp.Subscriber(tmp_path, "policy"), tp.digest(weights)
    publishers = ranks(tmp_path, new_count)
    assert publishers[0].version == 1
    train(weights, 2)
    for rank in reversed(range(new_count)):
        assert subscriber.pull(into=worker) == 1 and tp.digest(worker) == before
        publish(publishers, weights, 2, {rank})
    assert subscriber.pull(into=worker) == 2 and tp.digest(worker) == tp.digest(weights)


@needs_gloo
def test_an_fsdp_trainer_and_workers_with_other_shardings(tmp_path):
    needs_recent_torch("FSDP2 on the CPU")
    run_ranks(2, fsdp_ranks.main, tmp_path)
