"""The "same" encoding: an array that equals its base, and so stores no bytes."""

from __future__ import annotations

from tensorpost.buffers.digests import digest
from tensorpost.wire.encodings import BLOCK_DIGEST_SIZE, SAME, Encoding, block_size_for
from tensorpost.wire.specs import ArraySpec


class Same(Encoding):
    """`digests` is the digest of the joined digests of the array's blocks.

    A sender gets it from `Delta`, and a receiver applies it as a delta whose blocks are empty.
    """

    __slots__ = ("block_size", "digests")
    name = SAME
    needs_base = True

    def __init__(self, block_size: int, digests: bytes) -> None:
        self.block_size, self.digests = block_size, digests

    @classmethod
    def from_wire(cls, fields: tuple[object, ...], spec: ArraySpec) -> Same | None:
        match fields:
            case (bytes(digests),) if spec.is_array and len(digests) == BLOCK_DIGEST_SIZE:
                return cls(block_size_for(spec), digests)
        return None

    def to_wire(self) -> tuple[object, ...]:
        return self.name, self.digests

    def stored_size(self, spec: ArraySpec) -> int:
        return 0

    def fits(self, found: list[bytes]) -> bool:
        """Whether a base whose blocks have these digests is the right one."""
        return digest(b"".join(found)) == self.digests

    def result_sum(self) -> bytes:
        """Return the digest of the joined digests of the result's blocks."""
        return self.digests
