import dataclasses
import gc
import threading
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.network import Shelf
from tests.support.processes import eventually, python

KEY = bytes(32)


def lazily(value, chunk_size=4096, **options):
    shelf = Shelf()
    message = tp.encode(value, provider=shelf, chunk_size=chunk_size, inline_limit=0, **options)
    return tp.decode(message, source=shelf, lazy=True, **options), shelf


def test_the_structure_comes_at_once_and_only_needed_chunks_move(weights):
    tree, shelf = lazily(weights)
    embed = tree["embed"]
    assert isinstance(embed, tp.Lazy) and tree["step"] == 3
    assert (embed.shape, embed.dtype, embed.nbytes) == ((500, 256), torch.float32, 512_000)
    assert repr(tree["counts"]) == "<Lazy numpy int64[40000]>"
    assert shelf.moved == 0
    assert_same(weights["bias"], tree["bias"].fetch())
    assert shelf.moved == 4096
    assert_same(weights["embed"][101:109], embed[101:109])
    assert shelf.moved == 4 * 4096


def test_inline_arrays_and_long_bytes_are_lazy_too():
    tree = tp.decode(tp.encode([np.ones(1), b"x" * 5000, b"y"]), lazy=True)
    assert [isinstance(item, tp.Lazy) for item in tree] == [True, True, False]
    assert (tree[1].shape, tree[1].dtype, tree[1].nbytes) == (None, None, 5000)


def test_small_neighbours_fetched_one_by_one_move_their_chunk_once():
    tree, shelf = lazily([np.full(10, n) for n in range(500)])
    assert [int(lazy.fetch()[0]) for lazy in tree] == list(range(500))
    assert shelf.moved == 40_000


@pytest.mark.parametrize("rows", [3, slice(0.5, 1), slice(0, 4, 2), (slice(1), 0)])
def test_only_a_range_of_rows_can_be_taken(rows):
    with pytest.raises(tp.TensorpostError, match=r"lazy\[a:b\]"):
        lazily(np.ones((4, 4)))[0][rows]


def test_rows_leave_the_reference_open():
    lazy, shelf = lazily(np.ones((4, 4)))
    assert lazy[:].shape == (4, 4) and not shelf.finished


def test_each_fetch_gives_a_value_of_its_own():
    lazy = tp.decode(tp.encode(slice([1], np.ones(1))), lazy=True)
    lazy.fetch().start.append(2)
    assert lazy.fetch().start == [1]


def test_a_view_of_a_tree_is_refused_rather_than_found_empty(weights):
    with pytest.raises(tp.TensorpostError, match=r"list\(tree\)"):
        tp.iter_fetch(lazily(weights)[0].values())


@pytest.mark.parametrize("lazy", [False, True])
def test_tensors_as_keys(lazy):
    message = tp.encode([{torch.ones(1): 1}, {torch.ones(2)}])
    assert [len(key) for item in tp.fetch(tp.decode(message, lazy=lazy)) for key in item] == [1, 2]
    with pytest.raises(tp.DecodeError, match="leave out arrays="):
        tp.fetch(tp.decode(message, lazy=lazy, arrays="numpy"))


def test_fetch_keeps_ties_and_leaves_the_tree_alone(weights):
    tree, _ = lazily(OrderedDict(weights))
    got = tp.fetch(tree)
    assert_same(OrderedDict(weights), got)
    assert got["embed"] is got["head"]
    assert isinstance(tree["embed"], tp.Lazy)
    assert tp.fetch(got) is got


@dataclasses.dataclass
class Update:
    weights: object
    examples: int


class Scaled:
    def __init__(self, data):
        self.data = data


class ScaledDecomposer(tp.Decomposer[Scaled]):
    def decompose(self, value):
        return Update(value.data * 2, 0)

    def recompose(self, data):
        return Scaled(data.weights // 2)


def test_a_dataclass_holds_lazies_and_another_type_is_one(registry):
    registry.register(Update)
    registry.register(ScaledDecomposer)
    value = Update({"s": Scaled(np.arange(9)), "plain": Scaled(4), "w": np.ones(2)}, 32)
    tree, _ = lazily(value, registry=registry)
    scaled = tree.weights["s"]
    assert (tree.examples, tree.weights["plain"].data) == (32, 4)
    assert (scaled.shape, scaled.dtype, scaled.nbytes) == (None, None, 72)
    assert "Scaled" in repr(scaled)
    with pytest.raises(tp.TensorpostError, match="fetch"):
        scaled[:1]
    assert_same(value, tp.fetch(tree))
    assert list(next(tp.iter_fetch(tree))) == [("weights", "s"), ("weights", "w")]
    assert_same(value, tp.decode(tp.encode(tree, registry=registry), registry=registry))


def test_batches_keep_to_their_size_and_ties_share_one(weights):
    tree, shelf = lazily({"model": weights})
    calls = []
    batches = list(tp.iter_fetch(tree, batch_bytes=600_000, progress=lambda *a: calls.append(a)))
    assert [[path[1] for path in batch] for batch in batches] == [
        ["embed", "bias", "head"],
        ["turned"],
        ["counts"],
    ]
    for batch in batches:
        for (_, name), value in batch.items():
            assert_same(weights[name], value)
    assert calls[-1] == (1_312_028, 1_312_028) and calls == sorted(calls)
    assert len(shelf.finished) == 1
    assert list(tp.iter_fetch({"no": "arrays"})) == []


def test_the_next_batch_downloads_meanwhile_and_the_last_is_freed():
    tree, shelf = lazily([np.full(512, n) for n in range(5)])
    batches = tp.iter_fetch(tree, batch_bytes=1)
    first = weakref.ref(next(batches)[0,])
    eventually(lambda: shelf.moved == 2 * 4096)
    assert first() is None
    batches.close()
    assert shelf.moved == 2 * 4096
    assert not [t for t in threading.enumerate() if t.name == "tensorpost-prefetch"]


def test_a_failed_batch_raises():
    tree, shelf = lazily([np.ones(512), np.ones(512)])
    shelf.bodies.clear()
    with pytest.raises(tp.ExpiredError):
        list(tp.iter_fetch(tree, batch_bytes=1))


@pytest.mark.parametrize("ending", ["fetched", "closed", "collected"])
def test_a_lazy_receiver_is_done_when_every_lazy_is(weights, ending):
    tree, shelf = lazily(weights)
    for name in ("embed", "bias", "turned", "counts"):
        tree[name].fetch()
    assert not shelf.finished, "the second name of a tie is still to be fetched"
    if ending == "collected":
        del tree["head"]
        gc.collect()
    else:
        tree["head"].fetch() if ending == "fetched" else tree["head"].close()
    eventually(lambda: len(shelf.finished) == 1)


def test_a_lazy_receiver_that_exits_is_done(server, weights):
    message = tp.encode(weights, provider=server, receivers=1)
    code = "import sys, tensorpost as tp; t = tp.decode(sys.stdin.buffer.read(), source=sys.argv[1], lazy=True)"
    python(code, server.url, input=message, torch=False)
    assert server.stats()["references"] == 0


def test_encoding_lazies_forwards_their_body_with_no_download(weights):
    tree, upstream = lazily(weights)
    middle = tp.MemoryProvider()
    message = tp.encode({"from": tree, "own": np.arange(99_999)}, provider=middle, receivers=2)
    assert upstream.moved == 0 and len(tp.inspect(message)["references"]) == 2
    for lazy in (v for v in tree.values() if isinstance(v, tp.Lazy)):
        lazy.close()
    assert not upstream.finished
    for _ in range(2):
        got = tp.decode(message, source=middle)
        assert_same({"from": weights, "own": np.arange(99_999)}, got)
        assert got["from"]["embed"] is got["from"]["head"]
    assert upstream.moved == 1_312_028
    eventually(lambda: len(upstream.finished) == 1)


def test_chunks_that_were_not_forwarded_cannot_be_read():
    tree, upstream = lazily({"public": np.zeros(512), "private": np.ones(512)})
    middle = Shelf()
    tp.encode(tree["public"], provider=middle)
    (body,) = middle.bodies.values()
    assert body.read(0, body.size) == bytes(8192)
    assert upstream.moved == 4096


@pytest.mark.parametrize(("first_key", "forwarded"), [(KEY, True), (None, False)])
def test_a_reference_passes_on_under_another_key_if_its_digests_are_strong(
    weights, first_key, forwarded
):
    tree, upstream = lazily(weights, key=first_key)
    middle = tp.MemoryProvider()
    message = tp.encode(tree, provider=middle, key=b"another key, 16 bytes")
    assert (upstream.moved == 0) is forwarded
    assert_same(weights, tp.decode(message, source=middle, key=b"another key, 16 bytes"))


def test_without_a_provider_lazies_are_fetched(weights):
    value = [weights, bytes(5000)]
    tree, shelf = lazily(value)
    assert tp.encode(tree) == tp.encode(value)
    assert len(shelf.finished) == 1


def test_numpy_does_not_take_a_lazy_for_an_object():
    with pytest.raises(tp.TensorpostError, match="fetch"):
        np.asarray(tp.decode(tp.encode(np.ones(3)), lazy=True))
