"""Byte planes under zstd: the entropy coder of compressed blocks and of deltas."""

from __future__ import annotations

import threading
from types import ModuleType

import numpy as np

from tensorpost.arrays.numpy_memory import Array
from tensorpost.buffers.memory import Bytes
from tensorpost.errors import require
from tensorpost.wire.packing import malformed

Words = Array

_WORDS = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}
_LENGTH = 4
_LEAST_CODED = 24  # zstd's own frame takes almost as many bytes
_FEW_WORDS = 512  # for fewer, the calls of numpy take longer than a plain copy of each byte
_SAMPLE = 16 << 10
_contexts = threading.local()  # a zstd context serves one thread at a time


def zstandard() -> ModuleType:
    """Return the library, or raise the error that says how to install it."""
    module: ModuleType = require("zstandard", "compress", "a delta or compress=True")
    return module


def _compress(data: Words) -> bytes:
    if not hasattr(_contexts, "compressor"):
        zstd = zstandard()
        # Weights hardly repeat: a tiny match table leaves the work to the Huffman coder.
        parameters = zstd.ZstdCompressionParameters(
            strategy=zstd.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, search_log=1
        )
        _contexts.compressor = zstd.ZstdCompressor(compression_params=parameters)
    packed: bytes = _contexts.compressor.compress(data)
    return packed


def _decompress(frame: Bytes, size: int) -> bytes:
    if not hasattr(_contexts, "decompressor"):
        _contexts.zstd = zstandard()  # even a repeated import is slow beside a small plane
        _contexts.decompressor = _contexts.zstd.ZstdDecompressor()
    zstd = _contexts.zstd
    try:
        # zstd believes the size that a frame declares, whatever max_output_size says.
        if zstd.frame_content_size(frame) == size:
            plane: bytes = _contexts.decompressor.decompress(frame)
            if len(plane) == size:
                return plane
    except zstd.ZstdError:
        pass
    raise malformed("a compressed block does not expand to its declared size")


def words_of(data: Bytes | bytearray, width: int) -> Words:
    return np.frombuffer(data, _WORDS[width])


def pack_planes(words: Words) -> list[Bytes]:
    """Return each byte position of `words` on its own, compressed if that shrinks it."""
    pieces: list[Bytes] = []
    if len(words) < _LEAST_CODED:
        data, length = words.tobytes(), len(words).to_bytes(_LENGTH, "little")
        for position in range(words.itemsize):
            pieces += length, data[position :: words.itemsize]
        return pieces
    for position in range(words.itemsize):
        plane = (words >> (8 * position) if position else words).astype(np.uint8)
        stored: Bytes = plane.data
        if len(plane) < 4 * _SAMPLE or _shrinks(plane):
            packed = _compress(plane)
            if len(packed) < len(plane):
                stored = packed
        pieces += len(stored).to_bytes(_LENGTH, "little"), stored
    return pieces


def _shrinks(plane: Words) -> bool:
    """Try some runs from all over the plane, to spare mantissas the whole effort."""
    runs = plane[: len(plane) // 16 * 16].reshape(16, -1)[:, : _SAMPLE // 16]
    return len(_compress(runs.ravel())) < 0.98 * _SAMPLE


def unpack_planes(data: memoryview, count: int, width: int) -> tuple[Words, memoryview]:
    """Return `count` words, and the rest of `data`."""
    found: list[Bytes] = []
    end = 0
    for _ in range(width):
        start = end + _LENGTH
        size = int.from_bytes(data[end:start], "little")
        end = start + size
        if size > count or len(data) < end:
            raise malformed("a compressed block is cut short")
        found.append(data[start:end] if size == count else _decompress(data[start:end], count))
    if count < _FEW_WORDS:
        joined = bytearray(count * width)
        for position in range(width):
            joined[position::width] = found[position]
        return words_of(joined, width), data[end:]
    planes = [words_of(plane, 1) for plane in found]
    while len(planes) > 1 and not planes[-1][0] and not np.count_nonzero(planes[-1]):
        planes.pop()  # a delta's numbers are small, so their high bytes are mostly all zero
    words = planes.pop().astype(f"<u{width}")
    while planes:
        words <<= 8
        words |= planes.pop()
    return words, data[end:]
