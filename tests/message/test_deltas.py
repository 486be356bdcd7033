import copy
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorpost as tp
from tensorpost.testing import arrays, assert_same, tensors, values
from tests.support.network import Shelf


def own(value):
    return tp.decode(tp.encode(value))


def encodings(message):
    return {array["path"][5:-2]: array["encoding"] for array in tp.inspect(message)["arrays"]}


def step(tensor, share=0.01, seed=0):
    chosen = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(seed)) < share
    return (tensor.view(torch.int16) + chosen.short()).view(tensor.dtype)


@pytest.fixture
def old():
    """Three blocks of bfloat16, and some small company."""
    torch.manual_seed(0)
    embed = torch.randn(2500, 1000).bfloat16()
    return {"embed": embed, "head": embed, "frozen": torch.randn(999), "norm": torch.randn(64)}


@pytest.fixture
def new(old):
    embed = step(old["embed"])
    return {**old, "embed": embed, "head": embed, "norm": torch.randn(64)}


@given(arrays(max_side=24, max_dims=3) | tensors(max_side=24, max_dims=3), st.data())
def test_any_base_with_any_change_in_every_dtype(base, data):
    is_numpy = isinstance(base, np.ndarray)
    new = base.copy() if is_numpy else base.clone(memory_format=torch.contiguous_format)
    flat = new.reshape(-1)
    if len(flat) and not (is_numpy and (base.dtype.kind in "Ub" or base.dtype.char == "g")):
        raw = (
            flat.view("u1")
            if is_numpy
            else flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        )
        rng = np.random.default_rng(data.draw(st.integers(0, 99)))
        changed = rng.random(len(raw)) < data.draw(st.sampled_from([0, 0.002, 0.05, 1]))
        raw[changed] ^= rng.integers(1, 2 if base.dtype is torch.bool else 256, changed.sum(), "u1")
    elif len(flat):
        flat[0] = flat[-1]
    options = {
        "compress": data.draw(st.booleans()),
        "chunk_size": data.draw(st.sampled_from([None, 33])),
    }
    message = tp.encode(new, base=base, **options)
    assert len(message) <= 1.01 * len(tp.encode(new, chunk_size=options["chunk_size"]))
    assert_same(new, tp.decode(message, base=base))
    target = own(base)
    tp.decode(message, base=target, into=target)
    assert_same(new, target)


@given(values(), values())
def test_any_value_against_any_other(new, base):
    assert_same(new, tp.decode(tp.encode(new, base=base), base=base))


def test_each_array_takes_the_form_that_suits_it(old, new):
    new |= {"added": torch.ones(500), "frozen2": old["frozen"].reshape(9, 111).clone()}
    message = tp.encode(new, base=old | {"frozen2": old["frozen"]})
    assert encodings(message) == {
        "embed": "delta",
        "head": "delta",
        "frozen": "same",
        **dict.fromkeys(["norm", "added", "frozen2"]),
    }
    assert len(message) < len(tp.encode(new)) / 80
    assert len(tp.encode(old, base=old)) < 250


def test_bits_are_compared_not_values():
    old = np.zeros(1000, "f4")
    old[1] = np.nan
    new = old.copy()
    new[0], new.view("u4")[1] = -0.0, 0x7FC00123
    assert_same(new, tp.decode(tp.encode(new, base=old), base=old))


def test_blocks_of_one_array_may_be_same_sparse_and_whole(old):
    changed = old["embed"].clone()
    changed[2200:] = torch.randint(-(2**15), 2**15, (300, 1000), dtype=torch.int16).view(
        torch.bfloat16
    )
    changed.view(-1)[2 << 20 :].view(torch.int16).random_(-(2**15), 2**15)
    changed[0, 0] += 1
    message = tp.encode(changed, base=old["embed"], chunk_size=100_001)
    assert len(message) < 900_000
    assert_same(changed, tp.decode(message, base=old["embed"]))


@pytest.mark.parametrize(
    "way", ["attached", "reference", "store", "lazy", "rows", "forwarded", "numpy"]
)
def test_a_delta_works_every_way(old, new, way, server, tmp_path):
    provider = {"attached": None, "store": tp.Store(tmp_path)}.get(way, server)
    message = tp.encode(new, base=old, provider=provider, inline_limit=0)
    base = tp.decode(tp.encode(old), arrays="numpy") if way == "numpy" else old
    got = tp.decode(message, base=base, source=provider, lazy=way in ("lazy", "rows", "forwarded"))
    if way == "rows":
        assert_same(new["embed"][1000:2200], got["embed"][1000:2200])
    if way == "forwarded":
        got = tp.decode(tp.encode(got, provider=server), source=server)
    assert_same(new, tp.fetch(got))


@pytest.mark.parametrize("fault", ["none", "stale", "stale frozen", "missing", "reshaped"])
def test_a_wrong_base_is_refused_before_anything_is_written(old, new, fault):
    shelf, worker = Shelf(), own(old)
    message = tp.encode(new, base=old, provider=shelf, inline_limit=0)
    if fault == "stale":
        worker["embed"][-1, -1] += 1
    elif fault == "stale frozen":
        worker["frozen"][0] += 1
    base = {"none": None, "missing": {}, "reshaped": worker | {"frozen": torch.ones(3)}}.get(
        fault, worker
    )
    before = tp.encode(worker)
    with pytest.raises(tp.BaseMismatchError, match="full message"):
        tp.decode(message, base=base, into=worker, source=shelf)
    assert tp.encode(worker) == before and not shelf.requests


@pytest.mark.parametrize("name", ["embed", "frozen"])
def test_a_base_that_changes_under_a_lazy_is_noticed(old, new, name):
    base = own(old)
    tree = tp.decode(tp.encode(new, base=old), base=base, lazy=True)
    base[name].view(-1)[0] += 1
    with pytest.raises(tp.BaseMismatchError):
        tree[name].fetch()


def test_an_interrupted_patch_can_be_run_again(old, new):
    message, worker, cancel = tp.encode(new, base=old, chunk_size=1000), own(old), threading.Event()
    with pytest.raises(tp.TransferCancelledError, match="partly written"):
        halfway = lambda done, total: done > total * 0.6 and cancel.set()  # noqa: E731
        tp.decode(message, base=worker, into=worker, cancel=cancel, progress=halfway)
    assert not torch.equal(worker["embed"], old["embed"]) and not torch.equal(
        worker["embed"], new["embed"]
    )
    for _ in range(2):
        tp.decode(message, base=worker, into=worker)
        assert_same(new, worker)


@pytest.mark.parametrize("by_reference", [False, True])
def test_the_helper_keeps_a_worker_in_step(by_reference):
    provider = tp.MemoryProvider() if by_reference else None
    trainer = torch.nn.Linear(300, 300)
    worker, encoder = copy.deepcopy(trainer), tp.DeltaEncoder(provider=provider, inline_limit=0)
    with pytest.raises(tp.TensorpostError, match="no version yet"):
        encoder.encode_full()
    messages, versions = [], []
    for turn in range(4):
        messages.append(encoder.encode(trainer.state_dict()))
        versions.append(own(trainer.state_dict()))
        trainer.weight.data[turn] += 1
        trainer.bias.data.normal_()
    for message, version in zip(messages[:2], versions, strict=False):
        tp.decode(message, source=provider, base=worker, into=worker)
        assert_same(version, worker.state_dict())
    assert encodings(messages[1])["weight"] == "delta"
    with pytest.raises(tp.BaseMismatchError):
        tp.decode(messages[3], source=provider, base=worker, into=worker)
    tp.decode(encoder.encode_full(), source=provider, into=worker)
    assert_same(versions[3], worker.state_dict())


def test_the_helper_follows_a_new_structure_and_survives_an_error():
    encoder, first, second = (
        tp.DeltaEncoder(),
        {"a": np.arange(999)},
        {"a": np.arange(999), "b": np.ones(2)},
    )
    with pytest.raises(tp.TensorpostError):
        encoder.encode(first, chunk_size=0)
    assert_same(first, tp.decode(encoder.encode(first)))
    with pytest.raises(tp.EncodeError):
        encoder.encode({"a": len})
    assert_same(second, tp.decode(encoder.encode(second), base=first))
    assert_same(second, tp.decode(encoder.encode_full()))


def test_the_helpers_full_message_follows_new_kinds_ties_and_layouts():
    encoder, tied = tp.DeltaEncoder(), torch.rand(4, 4)
    encoder.encode([torch.zeros(4, 4), torch.ones(4, 4), np.zeros(3, "f4"), torch.zeros(2, 3)])
    latest = [tied, tied, torch.nn.Parameter(torch.ones(3)), torch.ones(3, 2).t()]
    encoder.encode(latest)
    assert encoder.encode_full() == tp.encode(latest)


def test_compression_shrinks_floats_and_leaves_noise_alone(old):
    value = {
        "w": old["embed"],
        "noise": np.random.default_rng(0).bytes(99_999),
        "text": b"ab" * 9999,
    }
    shelf = Shelf()
    message = tp.encode(value, compress=True, provider=shelf, chunk_size=65536)
    assert encodings(message) == {"w": "planes", "noise": None, "text": "planes"}
    assert tp.inspect(message)["arrays"][0]["stored"] < old["embed"].nbytes / 1.45
    tree = tp.decode(message, source=shelf, lazy=True)
    assert_same(old["embed"][5:9], tree["w"][5:9])
    assert shelf.moved < 1_600_000
    middle = tp.MemoryProvider()
    assert_same(value, tp.decode(tp.encode(tree, provider=middle), source=middle))


def test_a_delta_and_compression_combine(old, new):
    new["added"] = torch.randn(99_999)
    message = tp.encode(new, base=old, compress=True)
    assert (encodings(message)["embed"], encodings(message)["added"]) == ("delta", "planes")
    assert_same(new, tp.decode(message, base=old))


def test_a_base_that_matches_no_path_is_logged(caplog):
    weights = {"w": torch.ones(9)}
    tp.encode(weights, base=weights)
    assert not caplog.text
    tp.encode({"nested": weights}, base=weights)
    assert "sent whole" in caplog.text


@pytest.mark.filterwarnings("ignore")
def test_the_parts_of_what_is_not_dense_have_bases_too():
    def value():
        cells = np.empty(1, object)
        cells[0] = np.arange(900)
        quantized = torch.quantize_per_tensor(torch.arange(900.0), 8.0, 0, torch.quint8)
        return [torch.eye(900).to_sparse_csr(), quantized, cells]

    message = tp.encode(value(), base=value())
    assert {array["encoding"] for array in tp.inspect(message)["arrays"]} == {"same"}
    assert_same(value(), tp.decode(message, base=value()))


def test_a_full_message_has_the_attributes_of_the_last_version():
    encoder, weight = tp.DeltaEncoder(), torch.ones(9)
    for step in range(3):
        weight.step = step
        encoder.encode({"w": weight})
    assert tp.decode(encoder.encode_full())["w"].step == 2
