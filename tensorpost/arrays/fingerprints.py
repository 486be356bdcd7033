"""A checksum of an array that its own device can compute, so that its bytes need not cross the bus.

The bytes are padded with zeros to rows of 2,048 little-endian int32 words. Each word is multiplied
by a fixed odd 64-bit weight of its column, and each row is added up modulo 2**64. The fingerprint
is the xxh3 of those sums, which are a thousandth of the array's size.

A change of one word always changes its row's sum. Any other change goes unseen with a chance of
about 2**-32 at most. That finds accidents, and is no defence against forgery.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tensorpost.arrays.leaves import Leaf
from tensorpost.buffers.access import ByteReader
from tensorpost.buffers.digests import digest, digest_all
from tensorpost.buffers.memory import Bytes
from tensorpost.buffers.threads import map_threads
from tensorpost.wire.encodings import BLOCK_SIZE, blocks_of
from tensorpost.wire.specs import Order

if TYPE_CHECKING:  # it imports torch
    from tensorpost.arrays.device_words import DeviceArray

_ROW_WORDS = 2048


@cache
def _weights() -> NDArray[np.int64]:
    hashes = b"".join(digest(b"%d" % column) for column in range(_ROW_WORDS))
    return np.frombuffer(hashes, ">i8").astype(np.int64) | 1


def on_device(reader: ByteReader, order: Order) -> DeviceArray | None:
    """Return the tensor behind a leaf, if it is on a device or is as slow to read as one there."""
    if "torch" not in sys.modules or not isinstance(reader, Leaf):
        return None
    from tensorpost.arrays.device_words import device_array

    return device_array(reader, order)


def row_sums(block: Bytes) -> bytes:
    """Add up the rows of a block that starts at a multiple of `BLOCK_SIZE` in its array."""
    whole = len(block) // (4 * _ROW_WORDS) * _ROW_WORDS
    rows = np.frombuffer(block, "<i4", whole).reshape(-1, _ROW_WORDS)
    sums: bytes = np.einsum("ij,j->i", rows, _weights()).tobytes() if whole else b""
    if rest := bytes(block[4 * whole :]):
        words = np.frombuffer(rest + bytes(-len(rest) % 4), "<i4")
        sums += words.dot(_weights()[: len(words)]).tobytes()
    return sums


def device_fingerprint(array: DeviceArray) -> bytes:
    """Compute a tensor's fingerprint where the tensor lies."""
    return digest(array.row_sums(_weights()))


def fingerprints(readers: Sequence[ByteReader]) -> list[bytes]:
    """Return 8 bytes for each reader. A tensor gives the same ones on any device."""
    arrays = [on_device(r, r.spec.order) if isinstance(r, Leaf) else None for r in readers]
    blocks = [
        (index, *block)
        for index, reader in enumerate(readers)
        if arrays[index] is None
        for block in blocks_of(reader.size, BLOCK_SIZE)
    ]
    nbytes = sum(size for _, _, size in blocks)
    found = map_threads(lambda b: row_sums(readers[b[0]].view(b[1], b[2])), blocks, nbytes)
    sums: list[list[bytes]] = [[] for _ in readers]
    for (index, _, _), rows in zip(blocks, found, strict=True):
        sums[index].append(rows)
    return [
        digest_all(rows) if array is None else device_fingerprint(array)
        for array, rows in zip(arrays, sums, strict=True)
    ]
