"""The "planes" encoding: an array compressed block by block."""

from __future__ import annotations

from tensorpost.buffers.memory import Bytes
from tensorpost.encodings.planes import Words, pack_planes, unpack_planes, words_of
from tensorpost.wire.encodings import Encoding
from tensorpost.wire.packing import malformed
from tensorpost.wire.specs import ArraySpec


def rotates(spec: ArraySpec) -> bool:
    """These have 8 exponent bits, which fill the top plane once the sign is moved to the end."""
    return spec.dtype in ("bfloat16", "float32", "complex64")


def _rotated(words: Words, left: int) -> Words:
    rotated: Words = words << left
    rotated |= words >> (8 * words.itemsize - left)
    return rotated


def compress_block(block: Bytes, width: int, rotate: bool) -> bytes | None:
    """None if the block does not shrink."""
    words = words_of(block, width)
    pieces = pack_planes(_rotated(words, 1) if rotate else words)
    return b"".join(pieces) if sum(map(len, pieces)) < len(block) else None


def expand_block(stored: Bytes, size: int, encoding: Encoding) -> Bytes:
    if len(stored) == size:
        return stored
    words, rest = unpack_planes(memoryview(stored), size // encoding.width, encoding.width)
    if len(rest):
        raise malformed("bytes follow a compressed block")
    if encoding.rotate:
        words = _rotated(words, 8 * encoding.width - 1)
    return words.view("u1").data
