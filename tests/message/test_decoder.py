import asyncio
import io
import json
import pickle
import threading

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support import samples
from tests.support.forge import flip, seal, split
from tests.support.network import FaultyProxy, Shelf, always
from tests.support.processes import python

KEY = bytes(range(32))
SMALL = {"w": np.arange(6, dtype="f4"), "t": torch.ones(2), "note": ("hi", 1j)}


@pytest.mark.parametrize("key", [None, KEY])
def test_any_flipped_bit_is_noticed(key):
    message = tp.encode(SMALL, key=key, chunk_size=7)
    for position in range(len(message)):
        for bit in range(8):
            with pytest.raises(tp.CorruptError):
                tp.decode(flip(message, position, bit), key=key)


def test_any_truncation_and_any_surplus_is_noticed():
    message = tp.encode(SMALL)
    for size in range(len(message)):
        with pytest.raises(tp.CorruptError, match="truncated"):
            tp.decode(message[:size])
    with pytest.raises(tp.CorruptError, match=r"tensorpost\.read"):
        tp.decode(message + message)


def saved_by_torch():
    file = io.BytesIO()
    torch.save(SMALL, file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (pickle.dumps(1), "a pickle"),
        (pickle.dumps(SMALL), "a pickle"),
        (saved_by_torch(), "a zip"),
        (safetensors.numpy.save({"w": SMALL["w"]}), "a safetensors file"),
        (b"  <!DOCTYPE html>" + bytes(40), "a web page"),
        (bytes(99), "not a tensorpost message"),
        ("text", "bytes-like"),
        ([None], "bytes-like"),
    ],
)
def test_foreign_bytes_are_named(data, said):
    with pytest.raises(tp.DecodeError, match=said):
        tp.decode(data)


def test_a_newer_format_or_flag_asks_for_an_upgrade():
    parts = split(tp.encode(SMALL))
    for message in (seal(*parts, version=4), seal(*parts, flags=2)):
        with pytest.raises(tp.DecodeError, match="upgrade tensorpost") as caught:
            tp.decode(message)
        assert not isinstance(caught.value, tp.CorruptError)


def test_any_bytes_like_object_will_do():
    message = tp.encode(SMALL)
    spread = np.repeat(np.frombuffer(message, "u1"), 2)[::2]
    for data in (bytearray(message), memoryview(message), spread, (b"", message)):
        assert_same(SMALL, tp.decode(data))


def test_a_reference_needs_a_source(weights):
    message = tp.encode(weights, provider=Shelf())
    with pytest.raises(tp.DecodeError, match="source="):
        tp.decode(message)
    with pytest.raises(tp.TensorpostError, match="source must be"):
        tp.decode(message, source=42)
    with pytest.raises(tp.TensorpostError, match="http://"):
        tp.decode(message, source="127.0.0.1:8000")


def test_keys(weights, server):
    signed = tp.encode(weights, key=KEY, provider=server)
    assert_same(weights, tp.decode(signed, key=KEY, source=server.url))
    assert tp.inspect(signed)["signed"]
    for message, key, said in [
        (signed, KEY[::-1], "another key"),
        (signed, None, "key="),
        (tp.encode(weights), KEY, "unsigned"),
    ]:
        with pytest.raises(tp.DecodeError, match=said):
            tp.decode(message, key=key, source=server)


def test_a_signature_over_weak_digests_is_refused():
    from tensorpost.wire.header import pack_head

    table, tree, body = split(tp.encode(SMALL))
    with pytest.raises(tp.DecodeError, match="BLAKE3"):
        tp.decode(pack_head(table, tree, KEY) + body, key=KEY)


def test_arrays_converts_both_ways_with_ties():
    tensor = torch.nn.Parameter(torch.arange(6.0).bfloat16().reshape(2, 3).t())
    expected = np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3).T
    got = tp.decode(tp.encode([tensor, tensor.data, np.float32(1), b"x" * 5000]), arrays="numpy")
    assert_same([expected, expected, np.float32(1), b"x" * 5000], got)
    assert got[0] is not got[1] and np.shares_memory(got[0], got[1])
    assert_same(tensor.data, tp.decode(tp.encode(expected), arrays="torch"))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("value", "arrays"),
    [
        (np.array(["a"]), "torch"),
        (np.ones(1, ">f4"), "torch"),
        (np.array([None]), "torch"),
        (np.ma.array([1]), "torch"),
        (torch.eye(2).to_sparse(), "numpy"),
        (torch.zeros(1, dtype=torch.uint8).view(torch.bits8), "numpy"),
    ],
)
def test_arrays_refuses_what_has_no_counterpart(value, arrays, lazy):
    with pytest.raises(tp.DecodeError, match=r'obj\["x"\]'):
        tp.decode(tp.encode({"x": value}), arrays=arrays, lazy=lazy)


@pytest.mark.parametrize(
    "options",
    [
        {"arrays": "cupy"},
        {"timeout": 0},
        {"timeout": None},
        {"progress": "yes"},
        {"cancel": True},
        {"limits": {"max_bytes": 1}},
        {"registry": {}},
        {"into": {}, "lazy": True},
        {"arrays": "numpy", "device": "meta"},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        tp.decode(tp.encode(1), **options)


def test_a_receiver_without_torch():
    code = """
        import sys, tensorpost as tp
        tensors, size = (tp.read(sys.stdin.buffer) for _ in range(2))
        print(tp.decode(tensors, arrays="numpy")["w"].dtype, tp.inspect(size)["types"])
        for message in (tensors, size):
            try:
                tp.decode(message)
            except tp.DecodeError as error:
                print(error)
    """
    tensors = tp.encode({"w": torch.nn.Parameter(torch.ones(2).bfloat16())})
    stream = tp.encode(tensors) + tp.encode(tp.encode(torch.Size([1])))
    lines = python(code, input=stream, torch=False).splitlines()
    assert lines[0] == "bfloat16 ['torch.Size']"
    assert 'obj["w"]' in lines[1] and 'arrays="numpy"' in lines[1]
    assert "tensorpost[torch]" in lines[2]


def test_inspect_describes_everything_as_json(weights):
    provider = tp.MemoryProvider()
    message = tp.encode(weights, provider=provider)
    summary = tp.inspect(message)
    (reference,) = summary["references"]
    assert reference["size"] == provider.stats()["bytes"]
    assert summary["size"] == len(message)
    assert summary["tree"]["embed"] == "<torch float32[500, 256]>"
    embed = summary["arrays"][0]
    assert (embed["path"], embed["shape"], embed["reference"]) == (
        'obj["embed"]',
        [500, 256],
        reference["id"],
    )
    everything = tp.inspect(tp.encode([samples.all_values(), 10**5000]))
    assert "decimal.Decimal" in json.loads(json.dumps(everything, allow_nan=False))["types"]


def test_progress_runs_from_nothing_to_everything_on_the_callers_thread(server, weights, capsys):
    message, calls = tp.encode(weights, provider=server, chunk_size=4096), []
    tp.decode(
        message,
        source=server.url,
        progress=lambda *a: calls.append((*a, threading.current_thread())),
    )
    total = tp.inspect(message)["nbytes"]
    assert calls[0][:2] == (0, total) and calls[-1][:2] == (total, total)
    assert [call[0] for call in calls] == sorted(call[0] for call in calls)
    assert {call[2] for call in calls} == {threading.current_thread()}
    tp.decode(message, source=server.url, progress=True)
    assert "100%" in capsys.readouterr().err


def test_decode_async_leaves_the_loop_free_and_stops_when_cancelled(server, weights):
    message = tp.encode(weights, provider=server)

    async def main(stalled_url):
        stalled = asyncio.create_task(tp.decode_async(message, source=stalled_url, timeout=200))
        assert_same(weights, await tp.decode_async(message, source=server.url))
        stalled.cancel()
        with pytest.raises(asyncio.CancelledError):
            await stalled
        assert not [t for t in threading.enumerate() if t.name == "tensorpost-download"]

    with FaultyProxy(server.url, always("stall", "down", 5000)) as proxy:
        asyncio.run(main(proxy.url))
