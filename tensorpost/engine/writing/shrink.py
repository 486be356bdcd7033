"""The sender's side of deltas, quantization and compression.

Each array is stored in the smallest of the ways that the options allow.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

from tensorpost.arrays.casting import CastLeaf, is_float
from tensorpost.arrays.leaves import Leaf
from tensorpost.buffers.access import ByteReader, MemoryReader
from tensorpost.buffers.digests import digest
from tensorpost.buffers.threads import map_threads
from tensorpost.encodings.compression import compress_block, rotates
from tensorpost.encodings.delta import diff_with_digests
from tensorpost.encodings.planes import zstandard
from tensorpost.encodings.quantization import quantize_block
from tensorpost.engine.pairing import LiveArray, pair_arrays
from tensorpost.engine.writing.flatten import Flattened
from tensorpost.registry.registry import Registry
from tensorpost.transfer.log import log
from tensorpost.wire.encodings import (
    BLOCK_SIZE,
    DELTA,
    GROUP_SIZE,
    PLANES,
    QUANTIZED,
    QUANTIZED_DTYPES,
    SAME,
    Encoding,
    block_size_for,
    blocks_of,
    word_width,
)
from tensorpost.wire.packing import pack

T = TypeVar("T")
Stored = tuple[ByteReader, Encoding]

_LEAST_COMPRESSED = 256
_BATCH = 64 << 20


class KnownBases(dict[int, ByteReader]):
    """As `base=`, the bases of the leaves by their indices, from a caller that has paired them."""


def find_bases(flat: Flattened, base: Any, registry: Registry) -> dict[int, ByteReader]:
    """By the index of each leaf, the array or the tile that `base` has at the same path."""
    zstandard()  # missed now, not when some array first happens to change
    if isinstance(base, KnownBases):
        return base
    readers: dict[int, ByteReader] = {}
    tried, any_found = set(), False
    for pair in pair_arrays(flat.outline(), base, registry, "base"):
        if pair.sent is None:
            continue
        any_found |= isinstance(pair.own, LiveArray)
        for piece in pair.sent.pieces:
            if piece.index in tried:  # a tied array goes by the first of its paths
                continue
            tried.add(piece.index)
            if isinstance(pair.own, LiveArray) and pair.own.shape == pair.sent.shape:
                new, old = flat.leaves[piece.index], pair.own.part(piece.box)
                if old is not None and isinstance(new, CastLeaf) and is_float(old.spec.dtype):
                    old = old if old.spec.dtype == new.spec.dtype else CastLeaf(old, new.spec.dtype)
                if old is not None and old.spec.dtype == new.spec.dtype:
                    readers[piece.index] = old.in_order(new.spec.order)
    if tried and not any_found:
        log().warning("base= has no array at any path of the value, so all are sent whole")
    return readers


def shrink(
    leaves: Mapping[int, Leaf],
    bases: Mapping[int, ByteReader],
    compress: bool,
    bits: int | None,
    exact: Container[int],
) -> dict[int, Stored]:
    """The leaves that gain from an encoding, by index. None that is `exact` is cut to `bits`."""
    if compress:
        zstandard()
    stored: dict[int, Stored] = {}
    for batch in _batches(leaves):
        readers = {index: bases[index] for index in batch if index in bases}
        options = list(_deltas({index: batch[index] for index in readers}, readers).items())
        if bits is not None:
            tiny = {index for index, option in options if _cost(option) < leaves[index].size / 16}
            rounded = {
                index: leaf
                for index, leaf in batch.items()
                if index not in exact and index not in tiny and _can_be_quantized(leaf)
            }
            options += _quantized(rounded, bits).items()
        if compress:
            small = {
                index
                for index, option in options
                if option[1].name != QUANTIZED and _cost(option) < leaves[index].size / 2
            }
            worth = {
                i: x for i, x in batch.items() if i not in small and x.size >= _LEAST_COMPRESSED
            }
            options += _compressed(worth).items()
        for index, option in options:
            if _cost(option) < (_cost(stored[index]) if index in stored else leaves[index].size):
                stored[index] = option
    return stored


def _batches(leaves: Mapping[int, Leaf]) -> list[dict[int, Leaf]]:
    """Enough to keep threads busy, and little enough that work in progress stays small."""
    batches: list[dict[int, Leaf]] = [{}]
    size = 0
    for index, leaf in leaves.items():
        if leaf.size and leaf.spec.itemsize <= BLOCK_SIZE:
            if size >= _BATCH:
                batches.append({})
                size = 0
            batches[-1][index] = leaf
            size += leaf.size
    return batches


def _cost(stored: Stored) -> int:
    return stored[0].size + len(pack(stored[1].to_wire()))


def _each_block(
    leaves: Mapping[int, Leaf], work: Callable[[int, int, int], T]
) -> dict[int, list[T]]:
    """`work(index, offset, n)` for every block of every leaf, on threads."""
    blocks = [
        (index, *block)
        for index, leaf in leaves.items()
        for block in blocks_of(leaf.size, block_size_for(leaf.spec))
    ]
    # Coding is several times the work of copying, so threads pay off sooner.
    effort = 4 * sum(leaf.size for leaf in leaves.values())
    results: dict[int, list[T]] = {index: [] for index in leaves}
    for block, result in zip(blocks, map_threads(lambda b: work(*b), blocks, effort), strict=True):
        results[block[0]].append(result)
    return results


def _joined(leaf: Leaf, blocks: list[bytes | None]) -> tuple[ByteReader, tuple[int, ...]]:
    """Blocks that did not shrink are stored as they are."""
    spans = blocks_of(leaf.size, block_size_for(leaf.spec))
    pieces = [leaf.view(*span) if b is None else b for b, span in zip(blocks, spans, strict=True)]
    return MemoryReader(b"".join(pieces)), tuple(map(len, pieces))


def _deltas(leaves: Mapping[int, Leaf], bases: Mapping[int, ByteReader]) -> dict[int, Stored]:
    def diff(index: int, offset: int, n: int) -> tuple[bytes | None, bytes, bytes]:
        old, new = bases[index].view(offset, n), leaves[index].view(offset, n)
        return diff_with_digests(old, new, word_width(leaves[index].spec))

    stored: dict[int, Stored] = {}
    for index, results in _each_block(leaves, diff).items():
        spec, blocks = leaves[index].spec, [block for block, _, _ in results]
        if all(block == b"" for block in blocks):
            whole = digest(b"".join(before for _, before, _ in results))
            stored[index] = MemoryReader(b""), Encoding(SAME, digests=whole)
        elif any(block is not None for block in blocks):
            part, sizes = _joined(leaves[index], blocks)
            digests = b"".join(before + after for _, before, after in results)
            stored[index] = (
                part,
                Encoding(DELTA, block_size_for(spec), word_width(spec), False, sizes, digests),
            )
    return stored


def _compressed(leaves: Mapping[int, Leaf]) -> dict[int, Stored]:
    def compress(index: int, offset: int, n: int) -> bytes | None:
        spec = leaves[index].spec
        return compress_block(leaves[index].view(offset, n), word_width(spec), rotates(spec))

    stored: dict[int, Stored] = {}
    for index, blocks in _each_block(leaves, compress).items():
        if any(blocks):
            spec = leaves[index].spec
            part, sizes = _joined(leaves[index], blocks)
            stored[index] = (
                part,
                Encoding(PLANES, block_size_for(spec), word_width(spec), rotates(spec), sizes),
            )
    return stored


def _can_be_quantized(leaf: Leaf) -> bool:
    return leaf.spec.dtype in QUANTIZED_DTYPES and leaf.size >= GROUP_SIZE * leaf.spec.itemsize


def _quantized(leaves: Mapping[int, Leaf], bits: int) -> dict[int, Stored]:
    def quantize(index: int, offset: int, n: int) -> bytes | None:
        return quantize_block(leaves[index].view(offset, n), leaves[index].spec, bits)

    stored: dict[int, Stored] = {}
    for index, blocks in _each_block(leaves, quantize).items():
        part, sizes = _joined(leaves[index], blocks)
        block_size = block_size_for(leaves[index].spec)
        stored[index] = part, Encoding(QUANTIZED, block_size, sizes=sizes, bits=bits)
    return stored
