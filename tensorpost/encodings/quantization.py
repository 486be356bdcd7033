"""The "quantized" encoding: floats in 8 or 4 bits each.

A block is cut into groups. Each group has a scale, its largest finite magnitude, and each element
a signed code: how many steps of that scale it is. So zeros and each group's extreme are exact, no
sign flips, and nothing overflows. The one spare code marks an element that is not finite, and its
bits follow the codes.

In this file a code of either width lies in the top bits of an int8.
"""

from __future__ import annotations

import numpy as np

from tensorpost.buffers.access import ByteReader
from tensorpost.buffers.memory import Bytes
from tensorpost.encodings.blockwise import Block, Blockwise, Candidate, Settings, check_blocks
from tensorpost.encodings.planes import Words, words_of
from tensorpost.errors import DecodeError
from tensorpost.wire.dtypes import Dtype, to_numpy
from tensorpost.wire.encodings import block_size_for, blocks_of
from tensorpost.wire.packing import malformed
from tensorpost.wire.specs import ArraySpec

GROUP_SIZE = 64  # the elements that share a scale

_DTYPES = ("float16", "bfloat16", "float32", "float64")
_STEPS = {8: 127, 4: 7}
_NOT_FINITE = -128
_GROUPS_AT_ONCE = 2048  # so that the intermediate arrays stay in cache


class Quantized(Blockwise):
    """Each element is a code of `bits` bits."""

    __slots__ = ("bits",)
    name = "quantized"
    is_lossy = True

    def __init__(self, block_size: int, bits: int, sizes: tuple[int, ...]) -> None:
        self.block_size, self.bits, self.sizes = block_size, bits, sizes

    @classmethod
    def from_wire(cls, fields: tuple[object, ...], spec: ArraySpec) -> Quantized | None:
        match fields:
            case (int(block_size), int(bits), tuple(sizes)):
                if spec.dtype not in _DTYPES or bits not in _STEPS:
                    raise DecodeError("this kind of quantized array is unknown; upgrade tensorpost")
                check_blocks(spec, block_size, spec.itemsize, sizes, least=1)
                blocks = zip(sizes, blocks_of(spec.nbytes, block_size), strict=True)
                if all(stored >= min(n, _least_size(n, spec, bits)) for stored, (_, n) in blocks):
                    return cls(block_size, bits, sizes)
        return None

    def to_wire(self) -> tuple[object, ...]:
        return self.name, self.block_size, self.bits, self.sizes

    @classmethod
    def is_asked_for(cls, settings: Settings) -> bool:
        return settings.quantize is not None

    @classmethod
    def takes(cls, array: Candidate) -> bool:
        spec = array.spec
        if array.is_exact or array.cost < spec.nbytes / 16:  # a delta is smaller already
            return False
        return spec.dtype in _DTYPES and spec.nbytes >= GROUP_SIZE * spec.itemsize

    @classmethod
    def encode_block(cls, array: Candidate, offset: int, size: int, settings: Settings) -> Block:
        return _quantize_block(array.data.view(offset, size), array.spec, _bits(settings)), b""

    @classmethod
    def describe(
        cls, spec: ArraySpec, sizes: tuple[int, ...], digests: bytes, settings: Settings
    ) -> Quantized:
        return cls(block_size_for(spec), _bits(settings), sizes)

    def decode_block(
        self, stored: Bytes, block: int, size: int, spec: ArraySpec, base: ByteReader | None
    ) -> Bytes:
        return _restore_block(stored, size, spec, self.bits)


def _bits(settings: Settings) -> int:
    assert settings.quantize is not None
    return settings.quantize


def _least_size(size: int, spec: ArraySpec, bits: int) -> int:
    """Return the size of the scales and codes of a block of `size` bytes."""
    return -(-size // (GROUP_SIZE * spec.itemsize)) * (spec.itemsize + GROUP_SIZE * bits // 8)


def _quantize_block(block: Bytes, spec: ArraySpec, bits: int) -> bytes | None:
    """Return None if the block does not shrink."""
    dtype, words = to_numpy(spec.dtype), words_of(block, spec.itemsize)
    if spare := -len(words) % GROUP_SIZE:
        words = np.concatenate([words, np.zeros(spare, words.dtype)])
    groups = words.reshape(-1, GROUP_SIZE)
    with np.errstate(all="ignore"):
        runs = [
            _quantize(groups[start : start + _GROUPS_AT_ONCE], dtype, bits)
            for start in range(0, len(groups), _GROUPS_AT_ONCE)
        ]
    stored = b"".join([run[part].tobytes() for part in range(3) for run in runs])
    return stored if len(stored) < len(block) else None


def _quantize(groups: Words, dtype: Dtype, bits: int) -> tuple[Words, Words, Words]:
    """Return the scales, the codes, and the elements that are not finite."""
    # Without their signs, floats sort as their bits do, and infinity and NaN come last.
    magnitudes = groups & groups.dtype.type(np.iinfo(groups.dtype).max >> 1)
    infinity = np.array(np.inf, dtype).view(groups.dtype)
    scales, not_finite = magnitudes.max(axis=1), None
    if scales.max() >= infinity:
        not_finite = magnitudes >= infinity
        scales = np.where(not_finite, 0, magnitudes).max(axis=1)
    divisors = scales.view(dtype).astype(_working_type(dtype))
    divisors[scales == 0] = 1
    steps = groups.view(dtype).astype(divisors.dtype)
    steps /= divisors[:, None]  # first, since the reciprocal of a tiny scale would overflow
    steps *= _STEPS[bits]
    codes = np.rint(steps, out=steps).astype(np.int8)
    if not_finite is not None:
        codes[not_finite] = _NOT_FINITE >> (8 - bits)
    if bits == 4:
        pairs = codes.view("<u2")
        codes = ((pairs & 0x0F) | (pairs >> 4 & 0xF0)).astype(np.uint8)
    return scales, codes, groups[:0] if not_finite is None else groups[not_finite]


def _restore_block(stored: Bytes, size: int, spec: ArraySpec, bits: int) -> Bytes:
    if len(stored) == size:
        return stored
    dtype, count = to_numpy(spec.dtype), size // spec.itemsize
    group_count, end = -(-count // GROUP_SIZE), _least_size(size, spec, bits)
    scales = np.frombuffer(stored, dtype, group_count).astype(_working_type(dtype))
    packed = np.frombuffer(stored, np.uint8)[group_count * spec.itemsize : end]
    codes = (packed if bits == 8 else _unpaired(packed)).view(np.int8).reshape(-1, GROUP_SIZE)
    groups = np.empty(codes.shape, dtype)
    with np.errstate(all="ignore"):
        for start in range(0, group_count, _GROUPS_AT_ONCE):
            run = slice(start, start + _GROUPS_AT_ONCE)
            values = codes[run].astype(scales.dtype)
            values /= _STEPS[bits] << (8 - bits)
            values *= scales[run, None]
            groups[run] = values
    words = groups.reshape(-1).view(f"<u{spec.itemsize}")
    if len(stored) > end or codes.min() == _NOT_FINITE:
        places = np.flatnonzero(codes == _NOT_FINITE)
        if len(places) * spec.itemsize != len(stored) - end:
            raise malformed("a quantized block has other elements than its codes call for")
        words[places] = words_of(memoryview(stored)[end:], spec.itemsize)
    return words[:count].view(np.uint8).data


def _unpaired(packed: Words) -> Words:
    pairs: Words = packed.astype("<u2")
    pairs <<= 4
    pairs |= pairs << 4
    pairs &= 0xF0F0
    return pairs


def _working_type(dtype: Dtype) -> str:
    return "f8" if dtype.itemsize == 8 else "f4"
