"""The "planes" encoding: an array compressed without loss, one byte plane at a time."""

from __future__ import annotations

from tensorpost.buffers.access import ByteReader
from tensorpost.buffers.memory import Bytes
from tensorpost.encodings.blockwise import Block, Blockwise, Candidate, Settings, check_blocks
from tensorpost.encodings.planes import Words, pack_planes, unpack_planes, words_of, zstandard
from tensorpost.wire.encodings import block_size_for, word_width
from tensorpost.wire.packing import malformed
from tensorpost.wire.specs import ArraySpec

_LEAST_SIZE = 256
_LEAST_NOISY_SIZE = 4 << 10
# These have 8 exponent bits, which fill the top plane once the sign is moved to the end.
_ROTATED = ("bfloat16", "float32", "complex64")
_FLOATS = (*_ROTATED, "float16", "float64", "complex128")


class Compressed(Blockwise):
    """Each block is read as words of `width` bytes, which may be rotated left by one bit."""

    __slots__ = ("rotate", "width")
    name = "planes"

    def __init__(self, block_size: int, width: int, sizes: tuple[int, ...], rotate: bool) -> None:
        self.block_size, self.width, self.sizes, self.rotate = block_size, width, sizes, rotate

    @classmethod
    def from_wire(cls, fields: tuple[object, ...], spec: ArraySpec) -> Compressed | None:
        match fields:
            case (int(block_size), int(width), tuple(sizes), bool(rotate)):
                check_blocks(spec, block_size, width, sizes, least=1)
                return cls(block_size, width, sizes, rotate)
        return None

    def to_wire(self) -> tuple[object, ...]:
        return self.name, self.block_size, self.width, self.sizes, self.rotate

    @classmethod
    def is_asked_for(cls, settings: Settings) -> bool:
        return settings.compress and bool(zstandard())

    @classmethod
    def takes(cls, array: Candidate) -> bool:
        size = array.spec.nbytes
        if array.stored is not None and not array.stored[1].is_lossy and array.cost < size / 2:
            return False
        if _LEAST_SIZE <= size < _LEAST_NOISY_SIZE and array.spec.dtype in _FLOATS:
            # Only their exponents would shrink, by a few hundred bytes that are not worth the time.
            start = bytes(array.data.view(0, _LEAST_SIZE))
            return start.count(0) > _LEAST_SIZE // 8 or start[:8] == start[8:16]
        return size >= _LEAST_SIZE

    @classmethod
    def encode_block(cls, array: Candidate, offset: int, size: int, settings: Settings) -> Block:
        words = words_of(array.data.view(offset, size), word_width(array.spec))
        pieces = pack_planes(_rotated(words, 1) if array.spec.dtype in _ROTATED else words)
        return b"".join(pieces) if sum(map(len, pieces)) < size else None, b""

    @classmethod
    def describe(
        cls, spec: ArraySpec, sizes: tuple[int, ...], digests: bytes, settings: Settings
    ) -> Compressed:
        return cls(block_size_for(spec), word_width(spec), sizes, spec.dtype in _ROTATED)

    def decode_block(
        self, stored: Bytes, block: int, size: int, spec: ArraySpec, base: ByteReader | None
    ) -> Bytes:
        if len(stored) == size:
            return stored
        words, rest = unpack_planes(memoryview(stored), size // self.width, self.width)
        if len(rest):
            raise malformed("bytes follow a compressed block")
        if self.rotate:
            words = _rotated(words, 8 * self.width - 1)
        return words.view("u1").data


def _rotated(words: Words, left: int) -> Words:
    rotated: Words = words << left
    rotated |= words >> (8 * words.itemsize - left)
    return rotated
