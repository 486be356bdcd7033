"""`select=`, `rename=`, `strict=False` and `cast=True`, on every call that decodes."""

import asyncio
import dataclasses
import enum
import io
import itertools
import linecache
import pickle
import re
import tracemalloc
import warnings
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.network import Shelf


def on_shelf(value, **options):
    shelf = Shelf()
    return tp.encode(value, provider=shelf, inline_limit=0, chunk_size=4096, **options), shelf


def by_decode(value, folder, **options):
    return tp.decode(tp.encode(value), **options)


def by_frames(value, folder, **options):
    return tp.decode(tp.encode_frames(value, compress=True), copy=False, **options)


def by_store(value, folder, **options):
    store = tp.Store(folder)
    return tp.decode(tp.encode(value, provider=store, inline_limit=0), source=store, **options)


def by_shards(value, folder, **options):
    return tp.decode_shards([tp.encode(value, split=2)], **options)


def by_load(value, folder, **options):
    tp.save(value, folder, max_shard_size=100)
    return tp.load(folder, **options)


def by_read(value, folder, **options):
    stream = io.BytesIO(tp.encode(value) + tp.encode("next"))
    try:
        return tp.read(stream, **options)
    finally:
        assert tp.read(stream) == "next"


def by_fetch(value, folder, into, **options):
    return tp.fetch(tp.decode(tp.encode(value), lazy=True, **options), into=into)


def by_peer(value, folder, **options):
    with tp.serve(uploads=True) as server, tp.connect(server.url) as peer:
        server.send(value, task_id=1, inline_limit=0)
        return peer.receive(1, **options)


def by_server(value, folder, **options):
    with tp.serve(uploads=True) as server, tp.connect(server.url) as peer:
        peer.send(value, task_id=1)
        return server.receive(1, **options)


def by_receive_next(value, folder, **options):
    with tp.serve(uploads=True) as server, tp.connect(server.url) as peer:
        server.send(value, task_id=1)
        return peer.receive_next(**options)[1]


def by_decode_async(value, folder, **options):
    async def main():
        return await tp.decode_async(tp.encode(value), **options)

    return asyncio.run(main())


def by_read_async(value, folder, **options):
    async def main():
        reader = asyncio.StreamReader()
        reader.feed_data(tp.encode(value))
        return await tp.read_async(reader, **options)

    return asyncio.run(main())


WAYS = [function for name, function in list(globals().items()) if name.startswith("by_")]


@pytest.mark.parametrize("way", WAYS)
def test_all_options_work_together_and_the_warning_points_at_the_caller(way, tmp_path):
    weight = torch.randn(6, 4)
    sent = {"run": {"model": {"module.weight": weight, "module.old": torch.ones(2)}, "step": 1}}
    target = torch.nn.Linear(4, 6).bfloat16()
    bias = target.bias.detach().clone()
    options = {"select": ("run", "model"), "rename": lambda key: key.removeprefix("module.")}
    with pytest.warns(tp.MismatchWarning) as caught:
        got = way(sent, tmp_path, into=target, strict=False, cast=True, **options)
    (warning,) = caught
    assert (warning.message.missing, warning.message.unexpected) == (["bias"], ["old"])
    line = linecache.getline(warning.filename, warning.lineno)
    assert warning.filename == __file__ and re.search(r"return .*(into=|\*\*options)", line)
    assert torch.equal(target.weight, weight.bfloat16()) and torch.equal(target.bias, bias)
    assert list(got) == ["weight"] and got["weight"].data_ptr() == target.weight.data_ptr()
    with pytest.raises(tp.DecodeError, match="nothing was written"):
        way(sent, tmp_path, into=target, **options)


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("a", {"b": [1, 2]}),
        (("a", "b"), [1, 2]),
        (["a", "b", -1], 2),
        ("a.b", [1, 2]),
        ("a.c", "dotted"),
        ((0, 1), "pair"),
        ([(0, 1)], "pair"),
        (0, "zero"),
        ([None], "none"),
        ("a.b.1", 2),
        ("a.b.-2", 1),
        ("flat", {"0.w": 5, "0.b": [6], "1.w": 7}),
        ("flat.0", {"w": 5, "b": [6]}),
        (("flat", "0", "w"), 5),
        ("flat.0.b.0", 6),
        ("run.fc.w", 8),
        (("run", "fc"), {"w": 8}),
        ("run.3.step", 9),
    ],
)
def test_select_takes_a_key_or_a_path(select, expected):
    value = {"a": {"b": [1, 2]}, "a.c": "dotted", (0, 1): "pair", 0: "zero", None: "none"}
    value |= {"flat.0.w": 5, "flat.0.b": [6], "flat.1.w": 7, "flatter.w": 0}
    value["run"] = OrderedDict({"fc.w": 8, 3: {"step": 9}})
    assert tp.decode(tp.encode(value), select=select) == expected


def test_select_goes_through_objects_and_typed_keys(registry):
    phase = registry.register(enum.Enum("Phase", "TRAIN"))
    state = registry.register(dataclasses.make_dataclass("State", ["weights"]))
    message = tp.encode({phase.TRAIN: state(OrderedDict(w=np.ones(2)))}, registry=registry)
    assert tp.decode(message, select=(phase.TRAIN, "weights", "w"), registry=registry).sum() == 2


@pytest.mark.parametrize("lazy", [False, True])
def test_select_reads_only_its_part_and_needs_no_other_type(registry, lazy):
    config = registry.register(dataclasses.make_dataclass("Config", ["rate"]))
    value = {"model": {"w": np.ones(512)}, "optimizer": np.ones(99_999), "config": config(1)}
    message, shelf = on_shelf(value, registry=registry)
    got = tp.fetch(tp.decode(message, source=shelf, select="model", lazy=lazy))
    assert_same(value["model"], got)
    assert shelf.moved <= 2 * 4096 and len(shelf.finished) == 1


@pytest.mark.parametrize("select", ["modle", ("model", "x"), ("model", "w", 0), "model.x", len])
def test_a_selection_that_is_not_there_names_what_is(select):
    with pytest.raises(tp.DecodeError, match=r'lacks; obj.* has (\["model"\]|\["w"\]|no keys)'):
        tp.decode(tp.encode({"model": {"w": np.ones(1)}}), select=select)


def test_a_missing_selection_shows_the_nearest_keys_and_the_way_to_pick_several():
    message = tp.encode(OrderedDict((f"layers.{n}.w", np.ones(1)) for n in range(20)))
    with pytest.raises(tp.DecodeError, match=r'obj has \["layers.17.w"\], .*\.\.\.$'):
        tp.decode(message, select="layers.17.b")
    for select in (["layers.0.w", "layers.1.w"], lambda key: True):
        with pytest.raises(tp.DecodeError, match="several keys, pass lazy=True"):
            tp.decode(message, select=select)


def test_a_part_of_a_flat_checkpoint_goes_into_that_part_of_a_model():
    old, new = (torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(12))) for _ in "ab")
    message, shelf = on_shelf(new.state_dict())
    part = torch.nn.Linear(32, 32, device="meta")
    tp.decode(message, source=shelf, select="1", into=part)
    assert torch.equal(part.weight, new[1].weight) and shelf.moved <= 3 * 4096
    delta = tp.encode(new.state_dict(), base=old.state_dict())
    tp.decode(delta, select="11", into=old[11], base=old[11])
    assert torch.equal(old[11].weight, new[11].weight)


@pytest.mark.parametrize("prefix", ["module", "_orig_mod", "run.model"])
def test_the_error_names_a_prefix_and_that_way_out_works(prefix):
    inner = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    plain = inner.state_dict()
    longer = {f"{prefix}.{key}": tensor.clone() for key, tensor in plain.items()}
    for sent in (longer, {prefix: plain, "step": torch.ones(1)}):
        with pytest.raises(tp.DecodeError, match=f'missing keys under "{prefix}": select='):
            tp.decode(tp.encode(sent), into=inner)
        assert list(tp.decode(tp.encode(sent), into=inner, select=prefix)) == list(plain)
    with pytest.raises(tp.DecodeError, match=f'unexpected keys under "{prefix}": rename='):
        tp.decode(tp.encode(plain), into=longer)
    with pytest.raises(tp.DecodeError) as caught:  # either layer could be meant
        tp.decode(tp.encode(plain), into=inner[0])
    assert "under" not in str(caught.value)


def test_a_tied_weight_that_mismatches_is_not_also_called_missing():
    tied = np.zeros(2, "f4")
    with pytest.raises(tp.DecodeError, match="the target float32") as caught:
        tp.decode(tp.encode({"embed": np.ones(2)}), into={"embed": tied, "head": tied})
    assert "missing" not in str(caught.value)


def test_rename_reaches_nested_keys_but_not_extra_state():
    value = {"old": [OrderedDict(old=1, keep=2)], 3: 4, "x._extra_state": {"old": 5}}
    assert_same(
        {"new": [OrderedDict(new=1, keep=2)], 3: 4, "x._extra_state": {"old": 5}},
        tp.decode(tp.encode(value), rename={"old": "new"}),
    )
    assert tp.decode(tp.encode({"a": 1, "b": 2}), rename={"a": "b", "b": "a"}) == {"b": 1, "a": 2}


def test_rename_leaves_attributes_alone_and_visits_a_cycle_once(registry):
    state = registry.register(dataclasses.make_dataclass("State", ["w"]))
    value = {"state": state({"w": 1})}
    value["self"] = value
    message = tp.encode(value, registry=registry, shared=True)
    got = tp.decode(message, registry=registry, rename=lambda key: "_" + key)
    assert got["_self"] is got and got["_state"].w == {"_w": 1}


@pytest.mark.parametrize(
    ("rename", "said"),
    [
        ({"a": "b"}, "'a' and 'b' one name"),
        ({"a": "b"}.get, "must give a str for 'b'"),
        (lambda key: 1 / 0, "ZeroDivisionError"),
        ("module.", "a function or a mapping"),
    ],
)
def test_a_rename_that_would_lose_a_key_is_refused(rename, said):
    with pytest.raises(ValueError, match=said):
        tp.decode(tp.encode({"a": 1, "b": 2}), rename=rename)


def test_a_delta_can_be_selected_renamed_and_cast():
    old, new = (
        {"model": {"module.w": torch.full((999,), n)}, "o": np.full(9, n)} for n in (0.5, 2.0)
    )
    message = tp.encode(new, base=old)
    options = {"select": "model", "rename": {"module.w": "w"}}
    own, half = {"w": old["model"]["module.w"].clone()}, {"w": torch.zeros(999).half()}
    tp.decode(message, base=own, into=own, **options)
    tp.decode(message, base=old, into=half, cast=True, **options)
    assert (own["w"] == 2).all() and (half["w"] == 2).all()


def test_what_does_not_match_is_not_read():
    sparse = torch.eye(300).to_sparse()
    sent = {"w": np.ones(512), "rest": [np.ones(99_999)], "sparse": sparse, "step": 3}
    message, shelf = on_shelf(sent)
    target = {"w": np.zeros(512), "head": {"b": np.zeros(2)}}
    with pytest.warns(tp.MismatchWarning, match=r"1 missing key \(head.b\)") as caught:
        got = tp.decode(message, source=shelf, into=target, strict=False)
    assert_same({"w": np.ones(512), "rest": [None], "step": 3}, got)
    assert shelf.moved <= 2 * 4096 and len(shelf.finished) == 1
    assert pickle.loads(pickle.dumps(caught[0].message)).unexpected == ["rest.0", "sparse"]


def test_an_object_whose_array_is_not_read_keeps_its_other_fields(registry):
    state = registry.register(dataclasses.make_dataclass("State", ["w", "step"]))
    message = tp.encode({"w": np.ones(2), "state": state(np.ones(2), 3)}, registry=registry)
    with pytest.warns(tp.MismatchWarning, match=r"\(state.w\)"):
        got = tp.decode(message, into={"w": np.zeros(2)}, strict=False, registry=registry)
    assert got["state"] == state(None, 3)


def test_a_cast_between_two_of_ml_dtypes_needs_none_of_its_own():
    sent = np.array([0.5, 2, 4]).astype(ml_dtypes.float8_e8m0fnu)
    for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.bfloat16):
        assert tp.decode(tp.encode(sent), into=np.zeros(3, dtype), cast=True).tolist() == [
            0.5,
            2,
            4,
        ]


def test_a_full_match_gives_no_warning_and_a_warning_as_an_error_writes_nothing():
    message, target = tp.encode({"w": np.ones(2)}), {"w": np.zeros(2), "b": np.zeros(2)}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tp.decode(message, into={"w": np.zeros(2)}, strict=False)
        with pytest.raises(tp.MismatchWarning):
            tp.decode(message, into=target, strict=False)
    assert not target["w"].any()


@pytest.mark.parametrize(
    "target",
    [
        {"w": np.zeros(3), "b": np.zeros(2)},
        {"w": np.zeros(2, "f4"), "b": np.zeros(2)},
        {"other": np.zeros(2)},
        {"other": np.zeros(2), "b": ...},
        {},
    ],
)
def test_a_wrong_shape_or_dtype_or_no_match_is_still_an_error(target):
    with pytest.raises(tp.DecodeError, match="nothing was written"):
        tp.decode(tp.encode({"w": np.ones(2), "b": np.ones(2)}), into=target, strict=False)
    assert not any(array.any() for array in target.values() if array is not ...)


def test_the_strict_error_is_short_shows_both_sides_and_names_the_options():
    names = [f"encoder.layer.{n}.attention.weight" for n in range(500)]
    message = tp.encode({"module." + name: np.ones(1) for name in names})
    with pytest.raises(tp.DecodeError) as caught:
        tp.decode(message, into={name: np.zeros(1) for name in names})
    text = str(caught.value)
    assert len(text) < 900 and f'"module.{names[0]}"' in text and f'"{names[0]}"' in text
    assert all(part in text for part in ("select=", "rename=", "strict=False", "cast=True", "497"))


TORCH = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn]
TORCH += [torch.int64, torch.uint8, torch.bool]
NUMPY = ["f8", ">f4", "f2", "i8", "u1", "?", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


def test_a_cast_gives_the_bits_that_the_library_gives():
    numbers = torch.rand(301, dtype=torch.float64) * 100
    for source, target in itertools.product(TORCH, [*TORCH, torch.complex128]):
        sent, own = numbers.to(source), torch.zeros(301, dtype=target)
        tp.decode(tp.encode(sent, chunk_size=101), into=own, cast=True)
        assert_same(sent.to(target), own)
    for source, target in itertools.product(NUMPY, [*NUMPY, "c8"]):
        sent, own = numbers.numpy().astype(source), np.zeros(301, target)
        tp.decode(tp.encode(sent, chunk_size=101), into=own, cast=True)
        assert_same(sent.astype("f8").astype(target), own)


@given(st.data())
def test_a_cast_fills_any_layout_of_either_library(data):
    shape = data.draw(st.lists(st.integers(0, 5), max_size=3))

    def laid_out(dtype):
        order = data.draw(st.permutations(range(len(shape))))
        tensor = torch.randn([*(shape[a] for a in order), 2]).to(dtype)[..., 0]
        tensor = tensor.contiguous() if data.draw(st.booleans()) else tensor
        tensor = tensor.permute([order.index(a) for a in range(len(shape))])
        return tensor.numpy() if data.draw(st.booleans()) else tensor

    sent, own = laid_out(torch.float32), laid_out(torch.float16)
    options = {"chunk_size": data.draw(st.integers(1, 99)), "compress": data.draw(st.booleans())}
    tp.decode(tp.encode(sent, **options), into=own, cast=True)
    assert torch.equal(torch.as_tensor(sent).half(), torch.as_tensor(own))


@pytest.mark.parametrize("order", "CF")
def test_a_cast_holds_a_few_chunks_at_most(order, tmp_path):
    tp.save({"w": np.ones((4096, 2047))}, tmp_path)
    target = {"w": np.zeros((4096, 2047), "f4", order)}
    tracemalloc.start()
    try:
        tp.load(tmp_path, into=target, cast=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 32e6 < target["w"].nbytes and target["w"].all()


def test_a_large_cast_and_a_tie_that_the_target_has_in_two_dtypes():
    sent = torch.randn(1_500_000, dtype=torch.complex64)
    wide, same = torch.zeros(len(sent), dtype=torch.complex128), torch.zeros_like(sent)
    tp.decode(tp.encode([sent, sent]), into=[wide, same], cast=True)
    assert torch.equal(wide, sent.to(wide.dtype)) and torch.equal(same, sent)


@pytest.mark.parametrize(
    ("sent", "own", "said"),
    [
        (torch.ones(2, dtype=torch.complex64), torch.zeros(2), "imaginary"),
        (np.ones(2, ">c16"), np.zeros(2, bool), "imaginary"),
        (np.array(["1", "2"]), np.zeros(2), "only numbers"),
        (np.ones(2), np.zeros(2, "M8[s]"), "only numbers"),
        (torch.ones(2), torch.zeros(2, dtype=torch.uint8).view(torch.uint4), "no such cast"),
    ],
)
def test_a_cast_that_cannot_be_made_is_refused_before_any_write(sent, own, said):
    first = np.zeros(1)
    with pytest.raises(tp.DecodeError, match=said):
        tp.decode(tp.encode([np.ones(1), sent]), into=[first, own], cast=True)
    assert not first.any()


def test_a_file_of_another_tool_takes_the_options(tmp_path):
    safetensors.torch.save_file({"m.w": torch.ones(2), "x": torch.ones(1)}, tmp_path / "f")
    target = {"w": torch.zeros(2).half()}
    with pytest.warns(tp.MismatchWarning):
        tp.load(tmp_path / "f", into=target, rename={"m.w": "w"}, strict=False, cast=True)
    assert target["w"].all() and tp.load(tmp_path / "f", select="m.w", mmap=True).shape == (2,)


@given(st.data())
def test_a_lazy_takes_slices_on_any_axis(data):
    shape = data.draw(st.lists(st.integers(0, 6), min_size=1, max_size=4))
    order = data.draw(st.permutations(range(len(shape))))
    array = np.arange(np.prod(shape), dtype="f4").reshape(shape).transpose(order)
    array = torch.from_numpy(array) if data.draw(st.booleans()) else array
    ends = st.none() | st.integers(-7, 7)
    index = data.draw(st.lists(st.builds(slice, ends, ends), max_size=len(shape)))
    if data.draw(st.booleans()):
        index.insert(data.draw(st.integers(0, len(index))), ...)
    options = data.draw(st.sampled_from([{}, {"compress": True}, {"split": 2}, {"base": array}]))
    message = tp.encode(array, chunk_size=data.draw(st.integers(1, 99)), **options)
    got = tp.decode(message, lazy=True, base=array)[tuple(index)]
    assert type(got) is type(array) and np.array_equal(got, array[tuple(index)])


def test_columns_of_long_rows_move_only_their_chunks():
    array = np.random.default_rng(0).random((4, 500_000))
    message, shelf = on_shelf(array)
    assert_same(array[:, 100:200].copy(), tp.decode(message, source=shelf, lazy=True)[:, 100:200])
    assert shelf.moved < array.nbytes / 100


def test_fetch_fills_a_destination():
    weight = torch.randn(6, 4)
    tree = tp.decode(tp.encode({"weight": weight, "bias": torch.ones(6)}), lazy=True)
    fused, half, part = torch.zeros(6, 8), np.zeros((6, 4), "f2"), torch.zeros(2, 2)
    view = fused[:, 4:]
    assert tree["weight"].fetch(into=view) is view and torch.equal(view, weight)
    with pytest.raises(tp.DecodeError, match="cast=True"):
        tree["weight"].fetch(into=half)
    assert np.array_equal(tree["weight"].fetch(into=half, cast=True), weight.half())
    tree["weight"].fetch(into=tp.Shard(part, (6, 4), (1, 2)))
    assert torch.equal(part, weight[1:3, 2:])
    module = torch.nn.Linear(4, 6, bias=False, device="meta")
    with pytest.warns(tp.MismatchWarning):
        got = tp.fetch(tree, into=module, strict=False)
    assert torch.equal(module.weight, weight) and list(got) == ["weight"] and len(tree) == 2
    with pytest.raises(ValueError, match="no Lazy"):
        tp.fetch(got, into=module)
