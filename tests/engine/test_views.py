"""`copy=False`: what is viewed, what is copied, and what can never be changed through a view."""

import gc
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same

LARGE = 40_000


def arrays():
    """Odd sizes come first, so that the large arrays are aligned only if the writer sees to it."""
    return {
        "odd": np.arange(7, dtype=np.uint8),
        "wide": np.arange(LARGE, dtype=np.float64),
        "three": np.arange(3, dtype=np.int16),
        "turned": np.arange(LARGE, dtype=np.float32).reshape(200, -1).T,
        "complex": np.arange(LARGE).astype(np.complex128),
        "brain": np.arange(LARGE).astype(ml_dtypes.bfloat16),
        "empty": np.empty((0, 3)),
        "name": "x" * 5,
    }


def large(value):
    return [item for item in value.values() if getattr(item, "nbytes", 0) >= LARGE]


def lies_in(array, buffer):
    start = array.data_ptr() if torch.is_tensor(array) else array.ctypes.data
    memory = np.frombuffer(buffer, np.uint8)
    return memory.ctypes.data <= start < memory.ctypes.data + len(memory)


def mapped_file(array):
    start = array.data_ptr() if torch.is_tensor(array) else array.ctypes.data
    with open("/proc/self/maps") as maps:
        for line in maps:
            low, high = (int(end, 16) for end in line.split()[0].split("-"))
            if low <= start < high:
                return "".join(line.split()[5:])


@pytest.mark.parametrize("key", [None, bytes(16)])
def test_large_arrays_are_aligned_read_only_views_of_bytes(key):
    message = tp.encode(arrays(), key=key)
    got = tp.decode(message, copy=False, key=key)
    assert_same(arrays(), got)
    assert len(large(got)) == 4
    for array in large(got):
        assert lies_in(array, message) and array.flags.aligned
        with pytest.raises(ValueError):
            array.flags.writeable = True


def test_a_view_keeps_its_buffer_alive():
    got = tp.decode(tp.encode(arrays()), copy=False)
    tensors = tp.decode(bytearray(tp.encode([torch.arange(LARGE)])), copy=False)
    gc.collect()
    other = [bytes([255]) * size for size in (8 * LARGE, 40 * LARGE) * 8]
    assert_same(arrays(), got)
    assert torch.equal(tensors[0], torch.arange(LARGE)) and other


def test_a_tensor_is_a_copy_of_bytes_and_a_view_of_a_bytearray():
    sent = {"w": torch.nn.Parameter(torch.rand(LARGE)), "b": torch.rand(LARGE).bfloat16()}
    message = tp.encode(sent)
    tp.decode(message, copy=False)["b"].zero_()
    assert_same(sent, tp.decode(message))
    writable = bytearray(message)
    got = tp.decode(writable, copy=False)
    assert_same(sent, got)
    assert all(lies_in(tensor, writable) for tensor in got.values())
    assert lies_in(tp.decode(message, copy=False, arrays="numpy")["b"], message)


def test_frames_are_viewed_and_cannot_be_written_through():
    sent = arrays()
    got = tp.decode(tp.encode_frames(sent), copy=False)
    assert_same(sent, got)
    assert np.shares_memory(got["wide"], sent["wide"]) and not got["wide"].flags.writeable


def test_what_cannot_be_viewed_is_copied():
    message = tp.encode(arrays())
    shifted = memoryview(b"\0" + message)[1:]
    cut = [message[: len(message) // 2], message[len(message) // 2 :]]
    for data in (shifted, cut, tp.encode(arrays(), compress=True)):
        got = tp.decode(data, copy=False)
        assert_same(arrays(), got)
        assert all(array.flags.aligned for array in large(got))


def test_views_are_verified():
    message = bytearray(tp.encode(arrays()))
    message[-1000] ^= 1
    for data in (message, bytes(message), [message[:99], message[99:]]):
        with pytest.raises(tp.CorruptError, match="does not match its digest"):
            tp.decode(data, copy=False)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("place", ["checkpoint", "message", "store"])
def test_a_file_is_mapped_verified_and_never_written(place, tmp_path):
    sent = {**arrays(), "tensor": torch.rand(LARGE)}
    if place == "store":
        message = tp.encode(sent, provider=tp.Store(tmp_path), inline_limit=0)
    elif place == "message":
        (tmp_path / "file").write_bytes(tp.encode(sent))
    else:
        tp.save(sent, tmp_path / "file")

    def read():
        if place == "store":
            return tp.decode(message, source=tmp_path, copy=False)
        return tp.load(tmp_path / "file", copy=False)

    file = max(tmp_path.rglob("*"), key=lambda path: path.stat().st_size)
    before, got = file.read_bytes(), read()
    if place == "checkpoint":  # safetensors has only C order
        assert got.pop("turned").flags.f_contiguous
    assert {mapped_file(array) for array in large(got)} == {str(file)}
    got["tensor"].zero_()
    assert file.read_bytes() == before
    assert_same(sent, read())
    del got
    file.write_bytes(before[:-1000] + bytes([before[-1000] ^ 1]) + before[-999:])
    with pytest.raises(tp.CorruptError):
        read()
