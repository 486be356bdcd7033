"""The "delta" encoding: an array as its differences from a base.

A block is read as unsigned words. Its delta is the number of changed words, the gaps between
their positions, and each one's step from its old value, with the sign in the lowest bit.

A block that did not change is stored as no bytes. One whose delta would be no smaller is stored as
it is, and is recognised by its length.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorpost.buffers.access import ByteReader, ByteWriter
from tensorpost.buffers.digests import XXH3, digest, new_hasher
from tensorpost.buffers.memory import Bytes
from tensorpost.encodings.blockwise import Block, Blockwise, Candidate, Settings, check_blocks
from tensorpost.encodings.planes import Words, pack_planes, unpack_planes, words_of, zstandard
from tensorpost.encodings.same import Same
from tensorpost.errors import BaseMismatchError
from tensorpost.wire.encodings import BLOCK_DIGEST_SIZE, DELTA, block_size_for, word_width
from tensorpost.wire.packing import malformed
from tensorpost.wire.specs import ArraySpec

_COUNT = 4
_GAP_WIDTH = 4
_GROUP = 8  # the bytes that are compared at once
_LEAST_GROUPED = 64 << 10
_TILE = 512 << 10  # compared right after it is hashed, while it is still in cache


class Delta(Blockwise):
    """`digests` has, for each block, the digest of the base and then that of the result."""

    __slots__ = ("digests", "width")
    name = DELTA
    needs_base = True

    def __init__(self, block_size: int, width: int, sizes: tuple[int, ...], digests: bytes) -> None:
        self.block_size, self.width, self.sizes, self.digests = block_size, width, sizes, digests

    @classmethod
    def from_wire(cls, fields: tuple[object, ...], spec: ArraySpec) -> Delta | None:
        match fields:
            case (int(block_size), int(width), tuple(sizes), bytes(digests)) if spec.is_array:
                check_blocks(spec, block_size, width, sizes, least=0)
                if len(digests) == 2 * BLOCK_DIGEST_SIZE * len(sizes):
                    return cls(block_size, width, sizes, digests)
        return None

    @classmethod
    def unchanged(cls, block_size: int, found: list[bytes]) -> Delta:
        """Return the delta that leaves a base as it is, given the digests of its blocks."""
        return cls(block_size, 1, (0,) * len(found), b"".join([seen * 2 for seen in found]))

    def to_wire(self) -> tuple[object, ...]:
        return self.name, self.block_size, self.width, self.sizes, self.digests

    @classmethod
    def is_asked_for(cls, settings: Settings) -> bool:
        return settings.base is not None and bool(zstandard())

    @classmethod
    def takes(cls, array: Candidate) -> bool:
        return array.base is not None

    @classmethod
    def encode_block(cls, array: Candidate, offset: int, size: int, settings: Settings) -> Block:
        assert array.base is not None
        old, new = array.base.view(offset, size), array.data.view(offset, size)
        stored, before, after = diff_with_digests(old, new, word_width(array.spec))
        return stored, before + after

    @classmethod
    def encode_small(cls, arrays: list[Candidate], settings: Settings) -> list[Block]:
        """A call of numpy takes longer than its work on a small array, so they share the calls."""
        blocks: list[Block] = []
        changed: dict[int, list[tuple[int, bytes, bytes]]] = {}
        for array in arrays:
            assert array.base is not None
            size = array.spec.nbytes
            old, new = bytes(array.base.view(0, size)), bytes(array.data.view(0, size))
            if old == new:
                blocks.append((b"", digest(new) * 2))
            else:
                changed.setdefault(word_width(array.spec), []).append((len(blocks), old, new))
                blocks.append((None, digest(old) + digest(new)))
        for width, found in changed.items():
            positions, olds, news = zip(*found, strict=True)
            for position, stored in zip(positions, _diffs(olds, news, width), strict=True):
                blocks[position] = stored, blocks[position][1]
        return blocks

    @classmethod
    def describe(
        cls, spec: ArraySpec, sizes: tuple[int, ...], digests: bytes, settings: Settings
    ) -> Delta | Same:
        if any(sizes):
            return cls(block_size_for(spec), word_width(spec), sizes, digests)
        return Same(block_size_for(spec), _sum_of(digests, 0))

    def decode_block(
        self, stored: Bytes, block: int, size: int, spec: ArraySpec, base: ByteReader | None
    ) -> Bytes:
        assert base is not None
        return patch_block(base.view(block * self.block_size, size), stored, self, block)

    def fits(self, found: list[bytes]) -> bool:
        """Whether a base whose blocks have these digests is the right one.

        A block may already hold its result, as it does after a patch that was interrupted.
        """
        return all(seen in block_digests(self, block) for block, seen in enumerate(found))

    def result_sum(self) -> bytes:
        """Return the digest of the joined digests of the result's blocks."""
        return _sum_of(self.digests, BLOCK_DIGEST_SIZE)


def _sum_of(digests: bytes, first: int) -> bytes:
    if len(digests) == 2 * BLOCK_DIGEST_SIZE:  # most arrays are one block
        return digest(digests[first : first + BLOCK_DIGEST_SIZE])
    starts = range(first, len(digests), 2 * BLOCK_DIGEST_SIZE)
    return digest(b"".join([digests[start : start + BLOCK_DIGEST_SIZE] for start in starts]))


def diff_with_digests(base: Bytes, new: Bytes, width: int) -> tuple[bytes | None, bytes, bytes]:
    """Return a block's delta and the digests of `base` and `new`, in one pass over their memory.

    The delta is empty if nothing changed, and None if it is no smaller than the block.
    """
    unit = width if len(new) % _GROUP or len(new) < _LEAST_GROUPED else _GROUP
    old_units, new_units = words_of(base, unit), words_of(new, unit)
    count, before, after = len(new_units), new_hasher(XXH3), new_hasher(XXH3)
    differs = np.empty(count + count // 8 + 1, bool)
    for start in range(0, count, _TILE // unit):
        tile = slice(start, min(start + _TILE // unit, count))
        old_tile, new_tile = old_units[tile], new_units[tile]
        # Hashed first: if the array changes meanwhile, the delta then fails its digest.
        after.update(new_tile.data)
        before.update(old_tile.data)
        np.not_equal(old_tile, new_tile, out=differs[tile])
    changed = _positions(differs, count)
    if not len(changed):
        return b"", before.digest(), after.digest()
    if unit > width and 3 * len(changed) > count:  # so many that groups save nothing
        old_units, new_units, unit = words_of(base, width), words_of(new, width), width
        changed = (old_units != new_units).nonzero()[0]
    steps = new_units.take(changed).view(f"<u{width}")
    steps -= old_units.take(changed).view(f"<u{width}")
    if unit > width:
        changed, steps = _ungrouped(changed, steps, unit // width)
    return _stored(_gaps(changed), _zigzag(steps), len(new)), before.digest(), after.digest()


def _diffs(olds: Sequence[bytes], news: Sequence[bytes], width: int) -> list[bytes | None]:
    """Return the delta of each of these blocks, all of which have changed."""
    old, new = words_of(b"".join(olds), width), words_of(b"".join(news), width)
    changed = (old != new).nonzero()[0]
    gaps, zigzag = _gaps(changed), _zigzag(new.take(changed) - old.take(changed))
    starts = np.cumsum([0, *map(len, news)]) // width
    firsts = changed.searchsorted(starts)
    gaps[firsts[:-1]] = changed[firsts[:-1]] - starts[:-1]  # a block's first gap is from its start
    bounds, deltas = firsts.tolist(), []
    for number, block in enumerate(news):
        own = slice(bounds[number], bounds[number + 1])
        deltas.append(_stored(gaps[own], zigzag[own], len(block)))
    return deltas


def _positions(mask: Words, count: int) -> Words:
    """Return where the first `count` items are true. The rest of `mask` is room for padding.

    Below a tenth of true items, numpy's search branches on each, which pays only for very few.
    """
    found = int(np.count_nonzero(mask[:count]))
    stop = count
    if count // 40 < found <= count // 10:
        stop += (count - 10 * found) // 9 + 1
        mask[count:stop] = True
    positions: Words = mask[:stop].nonzero()[0][:found]
    return positions


def _ungrouped(groups: Words, steps: Words, size: int) -> tuple[Words, Words]:
    """Return the changed words and their steps, given groups of `size` words and all steps."""
    kept = (steps != 0).nonzero()[0]
    steps = steps.take(kept)
    shift = size.bit_length() - 1
    changed = groups.take(kept >> shift)
    changed <<= shift
    kept &= size - 1
    changed |= kept
    return changed, steps


def _gaps(changed: Words) -> Words:
    gaps: Words = changed.astype("<u4")
    gaps[1:] -= gaps[:-1] + np.uint32(1)
    return gaps


def _zigzag(steps: Words) -> Words:
    signed = steps.view(f"<i{steps.itemsize}")
    zigzag: Words = ((signed << 1) ^ (signed >> (8 * steps.itemsize - 1))).view(steps.dtype)
    return zigzag


def _stored(gaps: Words, zigzag: Words, size: int) -> bytes | None:
    """Return the bytes of a delta, or None if they are no fewer than the block's `size`."""
    count = len(gaps).to_bytes(_COUNT, "little")
    stored = b"".join([count, *pack_planes(gaps), *pack_planes(zigzag)])
    return stored if len(stored) < size else None


def block_digests(encoding: Delta, block: int) -> tuple[bytes, bytes]:
    """Return the digests of a block's base and of its result."""
    start = 2 * BLOCK_DIGEST_SIZE * block
    middle = start + BLOCK_DIGEST_SIZE
    return encoding.digests[start:middle], encoding.digests[middle : middle + BLOCK_DIGEST_SIZE]


def patch_block(
    base: Bytes, stored: Bytes, encoding: Delta, block: int, *, in_place: bool = False
) -> Bytes:
    """Return the block's result. It is `base` itself if that already holds the result.

    With `in_place`, `base` is writable memory, and a delta is applied to it there, which spares two
    copies. However this ends, `base` then holds either what it held or the result.
    """
    before, after = block_digests(encoding, block)
    # A result with the right digest spares a pass over the base.
    if len(stored) == len(base):
        if digest(stored) == after:
            return stored
    elif len(stored):
        words = words_of(base, encoding.width)
        words = words if in_place else words.copy()
        if _apply(words, stored, after):
            return base if in_place else words.view("u1").data
    found = digest(base)
    if found == after:
        return base
    if found != before:
        raise BaseMismatchError(
            "base= changed while the delta was being applied; ask the sender for a full message"
        )
    raise malformed("a delta does not give the result that it promises")


def patch_target(
    base: ByteReader, target: ByteWriter, stored: Bytes, encoding: Delta, block: int
) -> None:
    """Patch one block of an array that is both `base` and `target`, wholly or not at all.

    A block that was half written would be neither the base nor the result, and no second
    `decode` could complete it.
    """
    offset = block * encoding.block_size
    size, memory = min(encoding.block_size, base.size - offset), target.memory
    old = base.view(offset, size) if memory is None else memory[offset : offset + size]
    result = patch_block(old, stored, encoding, block, in_place=memory is not None)
    if result is not old:
        try:
            target.write(offset, result)
        except BaseException:  # such as Ctrl-C between two of a strided block's copies
            target.write(offset, result)
            raise


def changes(stored: Bytes, word_count: int, width: int) -> tuple[Words, Words]:
    """Return the positions of a block's changed words, and what to add to each, with wrapping."""
    count = int.from_bytes(stored[:_COUNT], "little")
    if not 0 < count <= word_count:
        raise malformed("a delta changes more elements than its block has, or none")
    gaps, rest = unpack_planes(memoryview(stored)[_COUNT:], count, _GAP_WIDTH)
    zigzag, rest = unpack_planes(rest, count, width)
    changed = gaps.astype(np.int64)
    changed[1:] += 1
    changed.cumsum(out=changed)
    if len(rest) or changed[-1] >= word_count:
        raise malformed("a delta reaches outside its block")
    return changed, (zigzag >> 1) ^ -(zigzag & 1)


def _apply(words: Words, stored: Bytes, promised: bytes) -> bool:
    """Patch `words` if that gives the promised digest, and otherwise leave them as they were."""
    changed, steps = changes(stored, len(words), words.itemsize)
    old, is_right = words.take(changed), False
    new = old + steps
    try:
        words[changed] = new
        is_right = digest(words.view("u1").data) == promised
    finally:
        if not is_right:
            words[changed] = old
    return is_right
