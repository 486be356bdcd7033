import dataclasses
import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorpost as tp
from tensorpost.testing import assert_same
from tensorpost.wire.message import open_message
from tests.engine import dtensor_ranks
from tests.support import forge
from tests.support.frameworks import needs_recent_torch
from tests.support.network import Shelf
from tests.support.ranks import needs_gloo, run_ranks


def cut(whole, box):
    index = (*(slice(*bounds) for bounds in box), ...)
    return tp.Shard(whole[index], whole.shape, [start for start, _ in box])


def part(whole, axis, rank, count):
    """As torch shards it."""
    box = [(0, size) for size in whole.shape]
    size = whole.shape[axis]
    step = -(-size // count)
    box[axis] = min(size, rank * step), min(size, (rank + 1) * step)
    return cut(whole, box)


def halves(whole):
    return [part(whole, 0, rank, 2) for rank in range(2)]


def any_box(draw, shape):
    return [sorted(draw(st.integers(0, size)) for _ in "ab") for size in shape]


def partition(draw, box, depth):
    if not box or not depth or not draw(st.integers(0, 3)):
        return [box]
    axis = draw(st.integers(0, len(box) - 1))
    start, stop = box[axis]
    middle = draw(st.integers(start, stop))
    halves = ([*box[:axis], half, *box[axis + 1 :]] for half in ((start, middle), (middle, stop)))
    return [inner for half in halves for inner in partition(draw, half, depth - 1)]


@given(st.data())
def test_any_boxes_fill_any_boxes(data):
    draw = data.draw
    shape = tuple(draw(st.lists(st.integers(1, 13), max_size=3)))
    axes = draw(st.permutations(range(len(shape))))
    values = np.arange(1, 1 + np.prod(shape), dtype="f4")
    whole = values.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))
    boxes = partition(draw, [(0, size) for size in shape], 3)
    boxes += [any_box(draw, shape) for _ in range(draw(st.integers(0, 2)))]  # replicas
    boxes = draw(st.permutations(boxes))[draw(st.booleans()) and len(boxes) > 1 :]  # perhaps a gap
    held, shelf, parts = np.zeros(shape, bool), Shelf(), []
    kind = draw(st.sampled_from([np.asarray, torch.from_numpy]))
    dtype = draw(st.sampled_from([None, "float64"]))
    for box in boxes:
        cut(held, box).local[...] = True
        options = {
            "split": draw(st.sampled_from([None, 2, 3, 4])),
            "compress": draw(st.booleans()),
            "chunk_size": 4096,
            **draw(st.sampled_from([{}, {"provider": shelf, "inline_limit": 0}])),
        }
        parts.append((tp.encode({"w": cut(kind(whole), box)}, dtype=dtype, **options), shelf))
    box = any_box(draw, shape)
    around = np.zeros(shape, dtype or "f4", draw(st.sampled_from("CF")))
    target = {"w": cut(draw(st.sampled_from([np.asarray, torch.from_numpy]))(around), box)}
    expected = np.zeros_like(around)
    if cut(held, box).local.all():
        assert tp.decode_shards(parts, into=target)["w"] is target["w"]
        cut(expected, box).local[...] = cut(whole, box).local
    else:
        with pytest.raises(tp.DecodeError, match=r"(?s)nothing was written.*no shard"):
            tp.decode_shards(parts, into=target)
    assert np.array_equal(around, expected)
    if held.all():
        assert np.array_equal(tp.decode_shards(parts)["w"], whole)
    else:
        with pytest.raises(tp.DecodeError, match=r'obj\["w"\].*messages of all ranks'):
            tp.decode_shards(parts)


@given(st.data())
def test_deltas_of_any_boxes_patch_any_box_of_whole_tiles(data):
    draw = data.draw
    shape = tuple(draw(st.lists(st.integers(40, 90), min_size=2, max_size=2)))
    random = np.random.default_rng(draw(st.integers(0, 99)))
    old = random.random(shape, "f4")
    new = old + (random.random(shape) < draw(st.sampled_from([0, 0.002, 0.05])))
    new = new.astype("f4", draw(st.sampled_from("CF")))
    boxes = partition(draw, [(0, size) for size in shape], 2)
    boxes += [any_box(draw, shape) for _ in range(draw(st.integers(0, 2)))]
    split = draw(st.sampled_from([2, 4, 6]))
    options = {"split": split, "dtype": "float16", "compress": draw(st.booleans())}
    messages = [
        tp.encode(cut(new, box), base=cut(old, box), **options)
        for box in draw(st.permutations(boxes))
    ]
    count = draw(st.sampled_from([1, 2, split]))
    place = draw(st.integers(0, 1)), draw(st.integers(0, count - 1)), count
    worker = part(torch.from_numpy(old.astype("f2", draw(st.sampled_from("CF")))), *place)
    for _ in range(2):  # a patch that has been applied is skipped
        tp.decode_shards(messages, into=worker, base=worker)
        assert np.array_equal(worker.local, part(new.astype("f2"), *place).local)


def test_pairs_frames_and_the_options_of_decode(server):
    whole, fused = torch.randn(300, 200), torch.nn.Parameter(torch.zeros(300, 200).double())
    values = [{"model": {"old": w, "more": whole[0]}} for w in (None, *halves(whole))]
    parts = [
        tuple(tp.encode_frames(values[0])),
        [tp.encode(values[1], provider=server), server.url],  # as many an RPC delivers a pair
        tuple(tp.encode_frames(values[2])),
    ]
    target = {"new": tp.Shard(fused.chunk(2, 1)[0], whole.shape, (0, 100))}
    options = {"select": "model", "rename": {"old": "new"}, "strict": False, "cast": True}
    with pytest.warns(tp.MismatchWarning, match="more"):
        tp.decode_shards(iter(parts), into=target, **options)
    assert torch.equal(fused[:, :100], whole[:, 100:].double()) and not fused[:, 100:].any()
    with pytest.raises(tp.LimitError, match="max_bytes"):
        tp.decode_shards(parts, limits=tp.Limits(max_bytes=whole.nbytes - 1))
    with pytest.raises(ValueError, match="leave out lazy"):
        tp.decode_shards(parts, lazy=True)


@needs_gloo
@pytest.mark.parametrize(
    "check", ["any_placement_fills_any_other", "modules_are_filled", "what_is_no_box_is_refused"]
)
def test_dtensors_on_four_ranks(check):
    if check == "modules_are_filled":
        needs_recent_torch("FSDP2 on the CPU")
    run_ranks(4, dtensor_ranks.main, getattr(dtensor_ranks, check))


@pytest.mark.parametrize("split", [None, 4])
@pytest.mark.parametrize("way", ["message", "graph", "views", "lazy"])
def test_a_shard_comes_back_as_a_shard(way, split):
    sent = part(torch.randn(10, 12), 1, 1, 3)
    message = tp.encode([sent, sent], split=split, shared=way == "graph")
    got = tp.fetch(tp.decode(bytearray(message), lazy=way == "lazy", copy=way != "views"))
    assert (type(got[0]), got[0].shape, got[0].offset) == (tp.Shard, (10, 12), (0, 4))
    assert torch.equal(got[0].local, sent.local) and got[0].local is got[1].local
    assert (got[0] is got[1]) == (way == "graph")
    assert tp.inspect(message)["tree"][0] == "<torch float32[10, 4] at [0:10, 4:8] of [10, 12]>"


def test_shards_in_files_and_lazies(tmp_path):
    whole = torch.randn(10, 12)
    tp.save({"w": part(whole, 1, 1, 2)}, tmp_path / "part")
    assert torch.equal(tp.load(tmp_path / "part", mmap=True)["w"].local, whole[:, 6:])
    target = part(torch.zeros(10, 12), 1, 3, 4)
    tp.load(tmp_path / "part", into={"w": target})
    assert torch.equal(target.local, whole[:, 9:])
    lazy = tp.load(tmp_path / "part", lazy=True)
    assert torch.equal(lazy["w"].local[2:4, 1:], whole[2:4, 7:])
    assert torch.equal(tp.decode(tp.encode(lazy))["w"].local, whole[:, 6:])
    target.local.zero_()
    assert tp.fetch(lazy, into={"w": target})["w"] is target
    assert torch.equal(target.local, whole[:, 9:])
    tiled = tp.decode(tp.encode(whole, split=3), lazy=True)
    assert torch.equal(tiled[1:9, 5:], whole[1:9, 5:])
    assert torch.equal(tp.decode(tp.encode(tiled)), whole)
    assert torch.equal(tiled.fetch(into=part(torch.zeros(10, 12), 0, 1, 2)).local, whole[5:])


def test_tiles_are_joined_again(weights):
    weights |= {"parameter": torch.nn.Parameter(torch.randn(6, 6)), "none": torch.ones(0, 4)}
    weights |= {"sparse": torch.eye(8).to_sparse(), "scalar": torch.tensor(1.5)}
    weights["turned"] = weights["turned"].contiguous()  # tiles are joined in C order
    got = tp.decode(tp.encode(weights, split=4))
    assert_same(weights, got)
    assert got["head"] is got["embed"]


def test_the_ranks_values_are_merged(registry):
    @dataclasses.dataclass
    class State:
        layers: tuple
        seen: list

    registry.register(State)
    whole = torch.randn(5, 3)
    values = [
        {"state": State((part(whole, 0, rank, 2),), [rank] * (rank + 1)), f"own{rank}": whole[rank]}
        for rank in range(2)
    ]
    got = tp.decode_shards([tp.encode(v, registry=registry) for v in values], registry=registry)
    assert_same({"state": State((whole,), [0]), "own0": whole[0], "own1": whole[1]}, got)


def test_deltas_cross_shardings_into_fused_views():
    torch.manual_seed(0)
    model = {name: torch.randn(250, 256) for name in ("q", "k", "out")} | {"norm": torch.randn(9)}
    workers = []
    for rank in range(2):
        fused = torch.zeros(250, 256, dtype=torch.bfloat16)
        worker = {
            name: tp.Shard(view, (250, 256), (125 * rank, 0))
            for name, view in zip("qk", fused.chunk(2), strict=True)
        }
        worker["out"] = part(torch.zeros_like(fused), 1, rank, 2)
        workers.append((worker | {"norm": torch.zeros(9, dtype=torch.bfloat16)}, fused))

    def messages(new, old, split=2):
        def of(state, rank):
            return state and {name: part(whole, 0, rank, 3) for name, whole in state.items()}

        options = {"split": split, "dtype": torch.bfloat16}
        return [tp.encode(of(new, rank), base=of(old, rank), **options) for rank in range(3)]

    old, sizes = None, []
    for _ in range(3):
        sent = messages(model, old)
        sizes.append(sum(map(len, sent)))
        for rank, (worker, fused) in enumerate(workers):
            tp.decode_shards(sent, into=worker, base=worker)
            rows = [model[name].chunk(2)[rank] for name in "qk"]
            assert torch.equal(fused, torch.cat(rows).bfloat16())
            assert torch.equal(worker["out"].local, model["out"].chunk(2, 1)[rank].bfloat16())
            assert torch.equal(worker["norm"], model["norm"].bfloat16())
        old, model = model, {k: w + (torch.rand_like(w) < 0.01) for k, w in model.items()}
    assert sizes[1] < sizes[0] / 10
    with pytest.raises(tp.BaseMismatchError, match="split="):
        tp.decode_shards(messages(model, old, None), into=worker, base=worker)
    fused[0, 0] += 1
    before = fused.clone()
    with pytest.raises(tp.BaseMismatchError, match="other values"):
        tp.decode_shards(messages(model, old), into=worker, base=worker)
    assert torch.equal(fused, before)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_worker_downloads_only_its_tiles(server, axis):
    whole, totals = torch.randn(2048, 1024), []
    parts = [
        (tp.encode(part(whole, 0, rank, 3), provider=server, split=4, receivers=1), server.url)
        for rank in range(3)
    ]
    target = part(torch.zeros_like(whole), axis, 2, 4)
    tp.decode_shards(parts, into=target, progress=lambda done, total: totals.append(total))
    assert torch.equal(target.local, whole.chunk(4, axis)[2])
    assert 1 <= totals[-1] / target.local.nbytes < 1.25


def test_floats_are_cast_on_the_way_out(weights, tmp_path):
    exact = {"sparse": torch.eye(3).to_sparse(), "complex": torch.ones(2, dtype=torch.cfloat)}
    cast = {k: v.half() if torch.is_tensor(v) else v for k, v in weights.items()}
    cast["head"] = cast["embed"]
    tp.save(weights | exact, tmp_path / "file", dtype=torch.float16)
    assert_same(cast | exact, tp.load(tmp_path / "file"))
    assert_same(cast | exact, tp.decode(tp.encode(weights | exact, dtype=np.float16)))
    with pytest.raises(ValueError, match="one of floats"):
        tp.encode(weights, dtype=torch.int8)


@pytest.mark.parametrize("split", [None, 2])
def test_a_cast_makes_no_full_copy(server, split):
    whole = np.ones((8192, 4096), "f4")
    tracemalloc.start()
    try:
        message = tp.encode(whole, dtype="float16", provider=server, split=split)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < whole.nbytes / 8
    assert_same(whole[:3].astype("f2"), tp.decode(message, source=server, lazy=True)[:3])


def test_each_reader_of_a_cast_costs_little_memory():
    provider, whole = tp.MemoryProvider(), np.ones(1 << 22, "f4")
    (ref,) = open_message(tp.encode(whole, dtype="float16", provider=provider)).table.refs()
    tracemalloc.start()
    try:
        streams = [provider.open(ref, 0, whole.nbytes // 2) for _ in range(8)]
        assert all(stream.readinto(bytearray(2)) for stream in streams)
        assert tracemalloc.get_traced_memory()[1] < 4e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "shape, offset", [((4,), (2,)), ((4, 4), (0,)), ((4,), (-1,)), (4, 0), ((4.0,), (0,))]
)
def test_a_box_must_lie_inside_its_array(shape, offset):
    with pytest.raises(ValueError, match="must lie inside"):
        tp.Shard(np.ones(3), shape, offset)


def test_wrong_calls_are_explained():
    one, other = (tp.encode({"w": tp.Shard(np.ones(2), (size,), (0,))}) for size in (2, 3))
    with pytest.raises(tp.DecodeError, match=r"float64\[2\] and of float64\[3\]"):
        tp.decode_shards([one, other])
    for parts in ([], one):
        with pytest.raises(ValueError, match="pair for each rank"):
            tp.decode_shards(parts)
    with pytest.raises(tp.EncodeError, match="dense array"):
        tp.encode(tp.Shard(torch.ones(2, device="meta"), (2,), (0,)))


GOOD = {"shape": [4], "box": None, "starts": [[0], [2]], "tiles": [forge.entry(0), forge.entry(1)]}
ODD = [None, 1, "a", [], [[]], [-1], [[1]], [[0], [9]], [[0], [2], [2]], [None, None], {}]


def forged(**changes):
    return forge.forge(
        forge.typed(0, GOOD | changes),
        types=[["tensorpost.shard", 1]],
        forms=[forge.form("uint8", [2])],
        rows=[[0, 0, 0, None], [0, 0, 2, None]],
        body=b"abcd",
    )


def test_a_malformed_shard_node_is_refused():
    assert tp.decode(forged()).tobytes() == b"abcd"
    cases = [{name: odd} for name, odd in itertools.product(GOOD, ODD) if odd != GOOD[name]]
    cases += [{"tiles": [forge.entry(0)] * 2}, {"starts": [[0], [1]]}, {"shape": [1 << 40]}]
    for changes in cases:
        with pytest.raises(tp.DecodeError):
            tp.decode(forged(**changes))
