import io
import random
import sys

import ml_dtypes
import msgpack
import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support import forge
from tests.support.processes import python, run

STEPS = {8: 127, 4: 7}
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
each_width = pytest.mark.parametrize("bits", [8, 4])


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def encodings(message):
    return {array["path"]: array["encoding"] for array in tp.inspect(message)["arrays"]}


def assert_within_the_bound(sent, got, bits):
    """The bound of docs/deltas.md. Both are flat, in the order of their memory."""
    assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
    with np.errstate(invalid="ignore"):
        wide, finite, info = sent.astype("f8"), np.isfinite(sent), ml_dtypes.finfo(sent.dtype)
    assert got[~finite].tobytes() == sent[~finite].tobytes()
    largest = np.maximum.reduceat(np.where(finite, abs(wide), 0), range(0, len(sent), 64))
    largest, wide = np.repeat(largest, 64)[: len(sent)][finite], wide[finite]
    found = got[finite].astype("f8")
    rounding = 2 * float(info.eps) * largest + float(info.smallest_subnormal)
    assert (abs(found - wide) <= largest / (2 * STEPS[bits]) + rounding).all()
    assert (np.sign(found) * np.sign(wide) >= 0).all()
    exact = (wide == 0) | (abs(wide) == largest)
    assert (found[exact] == wide[exact]).all()


@each_width
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_error_is_bounded_whatever_the_values(dtype, bits):
    info, rng = ml_dtypes.finfo(dtype), np.random.default_rng(1)
    any_bits = np.frombuffer(rng.bytes(9001 * np.dtype(dtype).itemsize), dtype)
    spiked, masked = normal(5000, dtype=dtype), normal(5000, dtype=dtype)
    spiked[::997], spiked[1::3], masked[::3], masked[64:192] = 1e4, 0, -np.inf, np.nan
    extremes = np.resize(np.array([info.max, info.min, 1, 0], dtype), 999)
    tiny = (rng.integers(-99, 99, 999) * float(info.smallest_subnormal)).astype(dtype)
    sizes = [normal(n, dtype=dtype) for n in (64, 191, 1_100_001)]
    for sent in (any_bits, spiked, masked, extremes, tiny, np.zeros(500, dtype), *sizes):
        message = tp.encode(sent, quantize=bits)
        assert tp.inspect(message)["lossy"]
        assert_within_the_bound(sent, tp.decode(message), bits)


@each_width
@pytest.mark.parametrize("dtype", FLOATS)
def test_an_element_takes_its_bits_and_a_64th_of_its_size(dtype, bits):
    sent = normal(640, 100, dtype=dtype)
    (array,) = tp.inspect(tp.encode(sent, quantize=bits))["arrays"]
    assert array["stored"] == sent.size * bits // 8 + sent.nbytes // 64


def test_what_is_not_a_large_plain_array_of_floats_is_exact():
    exact = {
        "integers": torch.arange(9999),
        "flags": np.ones(999, bool),
        "complex": normal(999, dtype=np.complex64),
        "float8": torch.randn(999).to(torch.float8_e4m3fn),
        "swapped": normal(999, dtype=">f4"),
        "small": [normal(63), normal(0), torch.tensor(0.1), 0.1, np.float32(0.1)],
        "all masked": np.full(999, -np.inf),
        "sparse": torch.randn(40, 40).to_sparse(),
        "bytes": normal(9999).tobytes(),
        "random": random.Random(1),
    }
    message = tp.encode(exact, quantize=4)
    assert_same(exact, tp.decode(message))
    assert message == tp.encode(exact) and not tp.inspect(message)["lossy"]


def test_it_reaches_into_tensordicts_and_memory_maps(tmp_path):
    tensordict = pytest.importorskip("tensordict")
    np.save(tmp_path / "file.npy", normal(999))
    batch = tensordict.TensorDict({"inner": {"w": torch.randn(9, 99)}}, [9])
    sent = [np.load(tmp_path / "file.npy", mmap_mode="r"), batch]
    message = tp.encode(sent, quantize=8)
    assert [*encodings(message).values()] == ["quantized"] * 2
    got = tp.decode(message)
    assert [*map(type, got)] == [*map(type, sent)]
    assert torch.allclose(got[1]["inner", "w"], batch["inner", "w"], atol=0.03)
    got = tp.decode(tp.encode(sent, dtype=np.float16, split=3))
    assert got[0].dtype == np.float16 and torch.equal(
        got[1]["inner", "w"], batch["inner", "w"].half()
    )


def test_a_block_that_would_grow_is_stored_as_it_is():
    sent = normal(600_000)
    sent[: 1 << 19] = np.nan
    assert_within_the_bound(sent, tp.decode(tp.encode(sent, quantize=8)), 8)


@each_width
def test_every_way_to_receive_gives_the_same_values(bits, server, tmp_path):
    weight = torch.nn.Parameter(torch.randn(1100, 1000, dtype=torch.bfloat16))
    sent = {"w": weight, "tied": weight, "t": torch.randn(99, 70).t(), "n": normal(70, 99)[::2]}
    message = tp.encode(sent, quantize=bits)
    got = tp.decode(message)
    assert type(got["w"]) is torch.nn.Parameter and got["tied"] is got["w"]
    assert got["t"].stride() == sent["t"].stride()
    assert_within_the_bound(sent["t"].t().flatten().numpy(), got["t"].t().flatten().numpy(), bits)
    assert_within_the_bound(sent["n"].ravel(), got["n"].ravel(), bits)
    assert_same(got, tp.decode(message, copy=False))

    referenced = tp.encode(sent, quantize=bits, provider=server, chunk_size=100_000, key=bytes(16))
    options = {"source": server.url, "key": bytes(16)}
    target = {"w": torch.zeros(1000, 1100).t(), "tied": ..., "t": torch.zeros(70, 99), "n": ...}
    tp.decode(referenced, into=target, cast=True, **options)
    assert torch.equal(target["w"], got["w"].float()) and torch.equal(target["t"], got["t"])
    lazy = tp.decode(referenced, lazy=True, **options)
    assert torch.equal(lazy["w"][1040:1060, 3:77], got["w"][1040:1060, 3:77])
    forwarded = tp.encode(lazy, provider=server)
    assert tp.inspect(forwarded)["lossy"]
    assert_same(got, tp.decode(forwarded, source=server.url))

    with open(tmp_path / "file", "wb") as file:
        tp.write(sent, file, quantize=bits)
    assert_same(got, tp.load(tmp_path / "file"))
    assert_same(got, tp.read(io.BytesIO(message)))


def test_lazies_casts_and_shards_are_quantized(server):
    sent = normal(256, 256)
    lazy = tp.decode(tp.encode(sent, provider=server), source=server.url, lazy=True)
    assert tp.inspect(tp.encode(lazy, provider=server, quantize=8))["lossy"]
    half = tp.decode(tp.encode(sent, dtype=np.float16, quantize=8))
    assert_within_the_bound(sent.astype("f2").ravel(), half.ravel(), 8)
    halves = [tp.Shard(sent[at : at + 128], sent.shape, (at, 0)) for at in (0, 128)]
    messages = [tp.encode(shard, split=4, quantize=8) for shard in halves]
    assert sum(map(len, messages)) < sent.nbytes / 3
    assert_within_the_bound(sent.ravel(), tp.decode_shards(messages).ravel(), 8)


def test_each_array_takes_the_smallest_encoding_that_is_allowed():
    old = {name: normal(99_999) for name in ("frozen", "nudged", "trained")}
    new = {"frozen": old["frozen"], "nudged": old["nudged"].copy(), "trained": old["trained"] * 1.1}
    new["nudged"][::500] = 3
    new |= {"counts": np.arange(9999), "pruned": new["nudged"] * (new["nudged"] == 3)}
    message = tp.encode(new, base=old, compress=True, quantize=8)
    assert [*encodings(message).values()] == ["same", "delta", "quantized", "planes", "planes"]
    got = tp.decode(message, base=old, into={**old, "counts": ..., "pruned": ...})
    assert_within_the_bound(new.pop("trained"), got.pop("trained"), 8)
    assert_same(new, got)


def test_a_chain_of_deltas_and_a_checkpoint_refuse_it(tmp_path):
    encoder = tp.DeltaEncoder()
    for call in (tp.DeltaEncoder, lambda **options: encoder.encode(normal(99), **options)):
        with pytest.raises(ValueError, match="exact base"):
            call(quantize=8)
    with pytest.raises(TypeError, match="quantize"):
        tp.save(normal(99), tmp_path / "file", quantize=8)


@pytest.mark.parametrize("bits", [0, 3, 16, True, 8.0, "8"])
def test_other_widths_are_refused(bits):
    with pytest.raises(ValueError, match="8 or 4"):
        tp.encode(normal(99), quantize=bits)


def forged(body, encoding=None, dtype="float32"):
    encoding = encoding or ["quantized", 1 << 21, 4, [len(body)]]
    forms, rows = [forge.form(dtype, [64])], [[0, 0, 0, encoding]]
    return forge.forge(forge.entry(0), forms=forms, rows=rows, body=body)


def test_the_bytes_are_those_of_the_format():
    sent = np.array([14, -2, np.inf, -14] + [0] * 60, "f4")
    body = np.float32(14).tobytes() + bytes([0xF7, 0x98] + [0] * 30) + np.float32("inf").tobytes()
    assert_same(sent, tp.decode(forged(body)))
    table, _, written = forge.split(tp.encode(sent, quantize=4))
    assert written == body and msgpack.unpackb(table)[3][3] == ["quantized", 1 << 21, 4, [40]]


@pytest.mark.parametrize(
    ("message", "why"),
    [
        (forged(bytes(35)), "wrong fields"),
        (forged(bytes(257)), "do not add up"),
        (forged(bytes(40)), "other elements"),
        (forged(bytes(35) + b"\x08"), "other elements"),
        (forged(bytes(36), ["quantized", 0, 4, [36]]), "do not add up"),
        (forged(bytes(36), ["quantized", 1 << 21, 4]), "wrong fields"),
        (forged(bytes(36), ["quantized", 1 << 21, 2, [36]]), "upgrade"),
        (forged(bytes(36), dtype="int32"), "upgrade"),
    ],
)
def test_a_malformed_block_is_refused(message, why):
    with pytest.raises(tp.DecodeError, match=why):
        tp.decode(message)


def test_it_needs_no_extra_and_the_command_says_lossy(tmp_path):
    code = """
        import sys; sys.modules["zstandard"] = None
        import numpy, tensorpost as tp
        message = tp.encode(numpy.ones(999), quantize=4)
        assert (tp.decode(message) == 1).all()
        open(sys.argv[1], "wb").write(message)
    """
    python(code, tmp_path / "file", torch=False)
    said = run([sys.executable, "-m", "tensorpost", "inspect", tmp_path / "file"])
    assert "lossy" in said and "as quantized" in said
