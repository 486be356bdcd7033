"""Private copies of single entries, which deltas are made from and applied to."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tensorpost.arrays.leaves import Leaf
from tensorpost.buffers.access import ByteReader, ByteWriter
from tensorpost.buffers.digests import digest
from tensorpost.buffers.memory import Bytes, copy_into, scratch
from tensorpost.buffers.threads import map_threads
from tensorpost.engine.writing.hashing import hash_blocks
from tensorpost.wire.encodings import BLOCK_SIZE, blocks_of
from tensorpost.wire.specs import ArraySpec, Order


class Copy(Leaf):
    """An entry's bytes, in the order of its spec."""

    __slots__ = ("memory",)

    def __init__(self, spec: ArraySpec, key: Hashable = None) -> None:
        self.spec, self.size, self.key, self.flags, self.value = spec, spec.nbytes, key, 0, None
        self.memory = scratch(spec.nbytes)

    def view(self, offset: int, n: int) -> Bytes:
        return self.memory[offset : offset + n]

    def writer(self, order: Order) -> ByteWriter:
        return ByteWriter(None, self.memory)


def fill(copies: Sequence[Copy], leaves: Sequence[Leaf]) -> None:
    blocks = [
        (copy, leaf, *block)
        for copy, leaf in zip(copies, leaves, strict=True)
        for block in blocks_of(leaf.size, BLOCK_SIZE)
    ]
    nbytes = sum(leaf.size for leaf in leaves)
    map_threads(lambda b: copy_into(b[0].memory, b[2], b[1].view(b[2], b[3])), blocks, nbytes)


def sums_of(readers: Sequence[ByteReader]) -> list[bytes]:
    """The checksums by which an index tells which version of an entry someone holds."""
    return hash_blocks(readers, digest)
