"""What `decode_shards` makes of arrays that several ranks hold."""

import numpy as np
import pytest

import tensorpost as tp
from tests.support.network import Shelf

SIZE = 50_000


def rank(number, replica):
    own = tp.Shard(np.full(SIZE, number, "f4"), (3 * SIZE,), (number * SIZE,))
    return {"pad": np.zeros(3), "own": own, "w": replica, "loss": number}


@pytest.mark.parametrize("wrap", [lambda a: a, lambda a: tp.Shard(a, a.shape, (0,))])
@pytest.mark.parametrize("options", [{}, {"split": 2}, {"compress": True}])
def test_replicas_are_compared_with_no_download(wrap, options):
    shelf, weights = Shelf(), np.random.default_rng(0).random(8 * SIZE, "f4")
    sending = {"provider": shelf, "inline_limit": 0, "chunk_size": 1 << 14, **options}
    parts = [tp.encode(rank(n, wrap(weights)), **sending) for n in range(3)]
    got = tp.decode_shards(parts, source=shelf)
    assert np.array_equal(got["w"], weights) and got["loss"] == 0
    assert sum(stop - start for start, stop in shelf.requests) < 1.6 * weights.nbytes
    drifted = weights.copy()
    drifted[-1] += 1
    parts[2], before = tp.encode(rank(2, wrap(drifted)), **sending), len(shelf.requests)
    with pytest.raises(tp.DecodeError, match=r'different values for obj\["w"\], and nothing'):
        tp.decode_shards(parts, source=shelf)
    assert len(shelf.requests) == before
    assert tp.decode_shards(parts, source=shelf, select="own")[-1] == 2


@pytest.mark.parametrize(
    "second",
    [
        np.arange(1.0, 7),
        np.arange(3.0),
        np.arange(6),
        tp.Shard(np.array([2.0, 9.0]), (6,), (2,)),
    ],
)
def test_arrays_that_differ_in_any_way_are_refused(second):
    with pytest.raises(tp.DecodeError, match=r"different values.*as a Shard"):
        tp.decode_shards([tp.encode({"w": np.arange(6.0)}), tp.encode({"w": second})])


def test_equal_replicas_may_lie_differently():
    grid = np.arange(600.0).reshape(20, 30)
    ranks = [{"w": grid}, {"w": np.asfortranarray(grid)}, {"w": grid[::-1][::-1], "all": grid}]
    assert np.array_equal(tp.decode_shards(map(tp.encode, ranks))["w"], grid)


def test_a_node_that_one_rank_shares_is_joined_for_each_key():
    def part(value, at):
        return [tp.Shard(np.full(2, value), (4,), (at,))]

    zeros = part(0, 0)
    ranks = [{"a": zeros, "b": zeros}, {"a": part(1, 2), "b": part(2, 2)}]
    got = tp.decode_shards(map(tp.encode, ranks))
    assert (got["a"][0].tolist(), got["b"][0].tolist()) == ([0, 0, 1, 1], [0, 0, 2, 2])


def test_scattered_tiles_are_joined_and_those_on_no_grid_are_refused():
    count = 1500
    order = [*range(0, count, 2), *range(count - 1, 0, -2)]
    parts = [tp.encode(tp.Shard(np.full(1, at), (count,), (at,))) for at in order]
    assert tp.decode_shards(parts).tolist() == list(range(count))
    cube = [tp.Shard(np.ones((1, 1, 1)), (99,) * 3, (at,) * 3) for at in range(99)]
    with pytest.raises(tp.LimitError, match="too scattered"):
        tp.decode_shards(map(tp.encode, cube))


def test_whole_arrays_are_compared_with_no_download_wherever_they_lie():
    shelf, weights = Shelf(), np.random.default_rng(0).random(8 * SIZE)
    ranks = [{f"own {n}": np.full(100 + n, n), "w": weights} for n in range(4)]
    sending = {"provider": shelf, "inline_limit": 0, "chunk_size": 1 << 14}
    got = tp.decode_shards([tp.encode(state, **sending) for state in ranks], source=shelf)
    assert np.array_equal(got["w"], weights) and len(got) == 5
    assert sum(stop - start for start, stop in shelf.requests) < 1.1 * weights.nbytes
