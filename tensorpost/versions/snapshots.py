"""A publisher's private copy of a version, which is what gets stored and what deltas start from.

The caller's arrays might change while they are read, since a trainer may run on another thread.
So each is read twice, and a copy counts only if both reads gave the same checksum.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tensorpost.arrays.fingerprints import row_sums
from tensorpost.arrays.leaves import Leaf
from tensorpost.buffers.access import ByteReader
from tensorpost.buffers.digests import digest, digest_all
from tensorpost.buffers.memory import Bytes, copy_into
from tensorpost.encodings.delta import Delta
from tensorpost.encodings.same import Same
from tensorpost.engine import Copy, EncodeConfig, Flattened, checksums_of, hash_blocks
from tensorpost.wire.encodings import BLOCK_SIZE
from tensorpost.wire.paths import first_paths
from tensorpost.wire.table import Entry


@dataclass(frozen=True, slots=True)
class Checksums:
    """Both checksums of each entry."""

    sums: list[bytes]
    fingerprints: list[bytes]

    def first_unlike(self, earlier: Sequence[bytes]) -> int | None:
        """Return the first entry of which an earlier read gave neither checksum."""
        pairs = zip(self.sums, self.fingerprints, strict=True)
        return next((at for at, both in enumerate(pairs) if earlier[at] not in both), None)


class _Filling(ByteReader):
    """Fills a copy as it is read, so that both checksums find each block in the cache."""

    __slots__ = ("_copy", "_leaf", "rows")

    def __init__(self, copy: Copy, leaf: Leaf) -> None:
        self.size, self._copy, self._leaf = copy.size, copy, leaf
        self.rows: dict[int, bytes] = {}

    def view(self, offset: int, n: int) -> Bytes:
        if self._leaf is not self._copy:
            copy_into(self._copy.memory, offset, self._leaf.view(offset, n))
        block = self._copy.view(offset, n)
        self.rows[offset] = row_sums(block)
        return block


def stored_leaves(flat: Flattened, config: EncodeConfig) -> list[Leaf]:
    """Return what each entry stores. A view stores nothing, unless the value is quantized."""
    views = flat.views if config.quantize is None else ()
    return [Copy.of_view() if at in views else leaf for at, leaf in enumerate(flat.leaves)]


def fill(copies: Sequence[Copy], leaves: Sequence[Leaf]) -> Checksums:
    """Copy each leaf, and return the checksums of the copies."""
    readers = [_Filling(copy, leaf) for copy, leaf in zip(copies, leaves, strict=True)]
    sums = hash_blocks(readers, digest)
    rows = ([reader.rows[offset] for offset in sorted(reader.rows)] for reader in readers)
    return Checksums(sums, [digest_all(found) for found in rows])


def first_reading(leaves: Sequence[Leaf], delta: Sequence[Entry] = ()) -> list[bytes]:
    """Return a checksum of each leaf. Those in a delta's entries spare reading the leaves again."""
    found = {at: known for at, entry in enumerate(delta) if (known := _sum_of_result(entry))}
    rest = [at for at in range(len(leaves)) if at not in found]
    found.update(
        zip(rest, checksums_of([(leaves[at], leaves[at].spec.order) for at in rest]), strict=True)
    )
    return [found[at] for at in range(len(leaves))]


def _sum_of_result(entry: Entry) -> bytes | None:
    if not isinstance(entry.encoding, (Delta, Same)):
        return None
    # If an element's size does not divide a block's, the delta's blocks are not those of a sum.
    return None if BLOCK_SIZE % entry.spec.itemsize else entry.encoding.result_sum()


def keys_of(outline: object, leaves: Sequence[Leaf]) -> list[Hashable]:
    """Return what each entry has in common with its base in the version before."""
    paths = first_paths(outline)
    return [(paths.get(position), leaf.spec.packed) for position, leaf in enumerate(leaves)]
