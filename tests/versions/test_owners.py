"""One writer for each index, and one run in each version."""

import os

import numpy as np
import pytest
import torch.distributed as dist

import tensorpost as tp
from tests.support.ranks import needs_gloo, run_ranks
from tests.support.versions import stored_files


def state(number):
    return {"w": np.full(3000, float(number))}


def pulled(place, **options):
    subscriber = tp.Subscriber(place, "t", timeout=0)
    return subscriber.pull(**options), sorted(set(subscriber.value["w"].flat))


class Interrupted(tp.Store):
    """Runs `meanwhile` once, after it has stored a file."""

    meanwhile = None

    def offer(self, *arguments):
        super().offer(*arguments)
        meanwhile, self.meanwhile = self.meanwhile, None
        if meanwhile:
            meanwhile()


def test_the_first_publish_takes_over_and_the_old_owner_is_told(places):
    target, source, _ = places
    old = tp.Publisher(target, "t")
    old.publish(state(1))
    new = tp.Publisher(target, "t")
    assert new.version == 1 and old.publish(state(2)) == 2  # a look does no harm
    for refused in (lambda: new.publish(state(9), 2), lambda: new.publish({"a": object()})):
        with pytest.raises((ValueError, tp.EncodeError)):
            refused()
    assert old.publish(state(3)) == 3  # nor does a call that is refused
    assert new.publish(state(4)) == 4
    for call in (lambda: old.publish(state(5)), old.clear):
        with pytest.raises(tp.ConflictError, match="taken over"):
            call()
    assert pulled(source) == (4, [4])
    new.clear()
    with pytest.raises(tp.ConflictError):
        old.publish(state(5))


def test_clear_takes_over_too(places):
    target, source, counted = places
    old, new = tp.Publisher(target, "t"), tp.Publisher(target, "t")
    old.publish(state(1), 9)
    new.clear()
    with pytest.raises(tp.ConflictError):
        old.publish(state(2))
    assert (
        counted.stats()["bytes"] < 500 and tp.Publisher(target, "t").version is new.version is None
    )
    assert new.publish(state(3), 6) == 6 and pulled(source) == (6, [3])


def test_of_two_racing_publishers_one_wins_whole_and_nothing_is_left(tmp_path):
    store = Interrupted(tmp_path)
    first = tp.Publisher(store, "t")
    first.publish(state(0))
    store.meanwhile = lambda: tp.Publisher(tmp_path, "t").publish(state(2))
    with pytest.raises(tp.ConflictError):
        first.publish(state(1))
    assert pulled(tmp_path) == (2, [2]) and set(os.listdir(tmp_path)) == stored_files(tmp_path, "t")


def test_a_commit_whose_answer_was_lost_before_a_takeover_counts(tmp_path):
    first = tp.Publisher(tmp_path, "t")
    first.publish(state(1))
    indexes = first._topic.indexes
    replace = indexes.replace

    def repeated(*arguments):
        replace(*arguments)
        tp.Publisher(tmp_path, "t").publish(state(3))
        replace(*arguments)

    indexes.replace = repeated
    assert first.publish(state(2)) == 2 and pulled(tmp_path, version=2) == (2, [2])


def rank(place, number, **options):
    return tp.Publisher(place, "t", rank=number, world_size=2, **options)


def put(publisher, number, job, version, **options):
    shard = tp.Shard(np.full((1, 3000), float(job)), (2, 3000), (number, 0))
    return publisher.publish({"w": shard}, version, **options)


def test_a_rank_claims_its_index_when_it_is_made(tmp_path):
    old = rank(tmp_path, 1)
    rank(tmp_path, 1)
    with pytest.raises(tp.ConflictError, match="rank 1 of the topic"):
        put(old, 1, 1, 1)


def test_parts_of_two_named_runs_never_join(tmp_path):
    put(rank(tmp_path, 0, run="a"), 0, 1, 1)
    second = rank(tmp_path, 1, run="b")
    put(second, 1, 2, 1)
    with pytest.raises(tp.TransferTimeoutError, match="different runs"):
        pulled(tmp_path)
    put(rank(tmp_path, 0, run="b"), 0, 2, 1)
    assert pulled(tmp_path) == (1, [2])


def test_a_rank_of_a_named_run_may_restart_alone(tmp_path):
    ranks = [rank(tmp_path, number, run=77) for number in (0, 1)]
    for version in (1, 2):
        put(ranks[0], 0, version, version)
        ranks[1] = rank(tmp_path, 1, run="77")
        put(ranks[1], 1, version, version)
        assert pulled(tmp_path) == (version, [version])


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("survivor", [0, 1])
@pytest.mark.parametrize("is_ahead", [False, True])
def test_without_a_run_no_one_joins_the_successor_of_a_partner(tmp_path, first, survivor, is_ahead):
    old, other = [rank(tmp_path, number) for number in (0, 1)], 1 - survivor
    put(old[first], first, 1, 1)
    if is_ahead and first == survivor:  # so it cannot know that version 1 has appeared
        put(old[survivor], survivor, 1, 2)
    put(old[1 - first], 1 - first, 1, 1)
    if is_ahead and first != survivor:
        put(old[survivor], survivor, 1, 2)
    put(rank(tmp_path, other), other, 2, 2)
    with pytest.raises(tp.ConflictError, match="another run"):
        put(old[survivor], survivor, 1, 2 + is_ahead)
    assert pulled(tmp_path) == (1, [1])
    put(rank(tmp_path, survivor), survivor, 2, 2)
    assert pulled(tmp_path) == (2, [2])


def test_ranks_rewind_and_clear_at_their_own_pace(tmp_path):
    ranks = [rank(tmp_path, number, run="a") for number in (0, 1)]
    for version in (1, 2, 3):
        for number in (0, 1):
            put(ranks[number], number, 1, version)
    put(ranks[0], 0, 1, 4)
    for version in (2, 3, 4):
        put(ranks[0], 0, 2, version, rewind=version == 2)
    assert pulled(tmp_path) == (3, [1])
    put(ranks[1], 1, 1, 4)
    assert pulled(tmp_path) == (4, [1])
    put(ranks[1], 1, 2, 2, rewind=True)
    assert pulled(tmp_path) == (2, [2])
    ranks[0].clear()
    put(ranks[0], 0, 3, 2)
    with pytest.raises(tp.TransferTimeoutError, match="rank 1 has that number only in another"):
        pulled(tmp_path)
    ranks[1].clear()
    put(ranks[1], 1, 3, 2)
    assert pulled(tmp_path) == (2, [3])


def one_rank_of_a_group(number, folder, job, publishing):
    if number in publishing:  # the other makes no call, so a collective one would hang
        put(rank(folder, number), number, job, 1)
    dist.barrier()


@pytest.mark.slow
@needs_gloo
def test_the_run_comes_from_the_process_group(tmp_path):
    run_ranks(2, one_rank_of_a_group, tmp_path, 1, [0])
    run_ranks(2, one_rank_of_a_group, tmp_path, 2, [1])
    with pytest.raises(tp.TransferTimeoutError, match="different runs"):
        pulled(tmp_path)
    run_ranks(2, one_rank_of_a_group, tmp_path, 3, [0, 1])
    assert pulled(tmp_path) == (1, [3])


@needs_gloo
def test_a_store_that_outlives_a_restart_does_not_make_two_runs_one(tmp_path, monkeypatch):
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ranks = [rank(tmp_path, number) for number in (0, 1)]
        for version in (1, 2):  # the same process makes its publisher again
            put(ranks[0], 0, 1, version)
            put(rank(tmp_path, 1), 1, 1, version)
        put(ranks[0], 0, 1, 3)
        monkeypatch.setattr("tensorpost.versions.ownership._SEED", b"another process")
        put(rank(tmp_path, 1), 1, 2, 3)
        assert pulled(tmp_path) == (2, [1])
    finally:
        dist.destroy_process_group()
