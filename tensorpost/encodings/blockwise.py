"""`Blockwise`: what an encoding must define, and what the sender tells it about an array."""

from __future__ import annotations

from typing import Protocol

from tensorpost.buffers.access import ByteReader
from tensorpost.buffers.memory import Bytes
from tensorpost.wire.encodings import Encoding
from tensorpost.wire.packing import malformed
from tensorpost.wire.specs import ArraySpec

# A block's stored bytes, or None if it is to be stored raw; and its digests, if the table has any.
Block = tuple[bytes | None, bytes]

_MAX_BLOCK_SIZE = 16 << 20


class Settings(Protocol):
    """The sender's options. Its config is one."""

    @property
    def base(self) -> object: ...
    @property
    def compress(self) -> bool: ...
    @property
    def quantize(self) -> int | None: ...


class Candidate:
    """An array on the sender's side, and the smallest way to store it that is known so far.

    Attributes:
        data: Its bytes.
        base: The bytes that the receiver has for it, if any.
        is_exact: Whether it lies inside a value that rounding would damage.
        stored: The bytes and the encoding of that smallest way, or None if it is the raw one.
        cost: The bytes that this takes, in the body and in the table.
    """

    __slots__ = ("base", "cost", "data", "is_exact", "spec", "stored")

    def __init__(
        self, spec: ArraySpec, data: ByteReader, base: ByteReader | None, is_exact: bool
    ) -> None:
        self.spec, self.data, self.base, self.is_exact = spec, data, base, is_exact
        self.stored: tuple[ByteReader, Encoding] | None = None
        self.cost = data.size


class Blockwise(Encoding):
    """An encoding in blocks. A block whose stored size is its own size is raw."""

    __slots__ = ("block_size", "sizes")
    block_size: int
    sizes: tuple[int, ...]  # the stored bytes of each block

    @classmethod
    def is_asked_for(cls, settings: Settings) -> bool:
        """Whether the options allow it. It raises if they do, and a library is missing."""
        raise NotImplementedError

    @classmethod
    def takes(cls, array: Candidate) -> bool:
        """Whether it is worth trying on this array."""
        raise NotImplementedError

    @classmethod
    def encode_block(cls, array: Candidate, offset: int, size: int, settings: Settings) -> Block:
        """Encode one block. Several threads may call this at once."""
        raise NotImplementedError

    @classmethod
    def encode_small(cls, arrays: list[Candidate], settings: Settings) -> list[Block]:
        """Encode arrays of one short block each. An encoding may share work between them."""
        return [cls.encode_block(array, 0, array.spec.nbytes, settings) for array in arrays]

    @classmethod
    def describe(
        cls, spec: ArraySpec, sizes: tuple[int, ...], digests: bytes, settings: Settings
    ) -> Encoding:
        """Return the encoding of an array whose blocks have these stored sizes and digests."""
        raise NotImplementedError

    def decode_block(
        self, stored: Bytes, block: int, size: int, spec: ArraySpec, base: ByteReader | None
    ) -> Bytes:
        """Return the `size` bytes of the block with this number, or raise DecodeError."""
        raise NotImplementedError

    def stored_size(self, spec: ArraySpec) -> int:
        return sum(self.sizes)


def check_blocks(
    spec: ArraySpec, size: int, width: int, sizes: tuple[object, ...], least: int
) -> None:
    """Raise unless blocks of `size`, read as words of `width`, can have these stored sizes."""
    if not (
        type(width) is int
        and width in (1, 2, 4, 8)
        and 0 < spec.itemsize <= size <= _MAX_BLOCK_SIZE
        and spec.itemsize % width == 0
        and size % spec.itemsize == 0
        and len(sizes) == -(-spec.nbytes // size)
        and all(
            type(stored) is int and least <= stored <= min(size, spec.nbytes - index * size)
            for index, stored in enumerate(sizes)
        )
    ):
        raise malformed("an array's blocks do not add up to it")
