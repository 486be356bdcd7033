"""The "delta" and "same" encodings: an array as its differences from a base."""

from __future__ import annotations

import numpy as np

from tensorpost.buffers.digests import digest
from tensorpost.buffers.memory import Bytes
from tensorpost.encodings.planes import pack_planes, unpack_planes, words_of
from tensorpost.errors import BaseMismatchError
from tensorpost.wire.encodings import BLOCK_DIGEST_SIZE, Encoding
from tensorpost.wire.packing import malformed

_COUNT = 4
_GAP_WIDTH = 4


def diff_block(base: Bytes, new: Bytes, width: int) -> bytes | None:
    """Empty if nothing changed, and None if the difference is no smaller than the block."""
    old_words, new_words = words_of(base, width), words_of(new, width)
    changed = np.flatnonzero(old_words != new_words)
    if not len(changed):
        return b""
    gaps = changed.astype(np.uint32)
    gaps[1:] -= gaps[:-1] + np.uint32(1)
    steps = (new_words[changed] - old_words[changed]).view(f"<i{width}")
    zigzag = ((steps << 1) ^ (steps >> (8 * width - 1))).view(f"<u{width}")
    pieces = [len(changed).to_bytes(_COUNT, "little"), *pack_planes(gaps), *pack_planes(zigzag)]
    return b"".join(pieces) if sum(map(len, pieces)) < len(new) else None


def block_digests(encoding: Encoding, block: int) -> tuple[bytes, bytes]:
    """Of the base and of the result."""
    start = 2 * BLOCK_DIGEST_SIZE * block
    middle = start + BLOCK_DIGEST_SIZE
    return encoding.digests[start:middle], encoding.digests[middle : middle + BLOCK_DIGEST_SIZE]


def patch_block(base: Bytes, stored: Bytes, encoding: Encoding, block: int) -> Bytes:
    """The block's result. It is `base` itself if that already holds the result."""
    before, after = block_digests(encoding, block)
    if len(stored):  # a result with the right digest spares a pass over the base
        result = stored if len(stored) == len(base) else _apply(base, stored, encoding.width)
        if digest(result) == after:
            return result
    found = digest(base)
    if found == after:
        return base
    if found != before:
        raise BaseMismatchError(
            "base= changed while the delta was being applied; ask the sender for a full message"
        )
    raise malformed("a delta does not give the result that it promises")


def _apply(base: Bytes, stored: Bytes, width: int) -> Bytes:
    words = words_of(base, width).copy()
    count = int.from_bytes(stored[:_COUNT], "little")
    if not 0 < count <= len(words):
        raise malformed("a delta changes more elements than its block has, or none")
    gaps, rest = unpack_planes(memoryview(stored)[_COUNT:], count, _GAP_WIDTH)
    zigzag, rest = unpack_planes(rest, count, width)
    changed = np.cumsum(gaps, dtype=np.int64)
    changed += np.arange(count)
    if len(rest) or changed[-1] >= len(words):
        raise malformed("a delta reaches outside its block")
    words[changed] += (zigzag >> 1) ^ -(zigzag & 1)
    return words.view("u1").data
