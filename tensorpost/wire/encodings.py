"""How an array's bytes are stored in its body, when they are not stored as they are.

The table knows an encoding only by this interface. Each one that works in blocks is a class in a
file of `tensorpost/encodings`, and becomes known here when that file is imported.
"""

from __future__ import annotations

from typing import ClassVar

from tensorpost.errors import DecodeError, printable
from tensorpost.wire.packing import malformed
from tensorpost.wire.specs import ArraySpec

C_ORDER, DELTA, SAME = "c_order", "delta", "same"

BLOCK_SIZE = 2 << 20
BLOCK_DIGEST_SIZE = 8

_BY_NAME: dict[str, type[Encoding]] = {}


class Encoding:
    """One entry's encoding. An instance holds the fields that the table has for it."""

    __slots__ = ()

    name: ClassVar[str]
    needs_base: ClassVar[bool] = False
    is_lossy: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _BY_NAME[cls.name] = cls

    @classmethod
    def from_wire(cls, fields: tuple[object, ...], spec: ArraySpec) -> Encoding | None:
        """Return the encoding with the fields that follow its name, or None if they are wrong."""
        raise NotImplementedError

    def to_wire(self) -> tuple[object, ...]:
        """Return its name and its fields."""
        raise NotImplementedError

    def stored_size(self, spec: ArraySpec) -> int:
        """Return how many bytes of its body the entry takes."""
        raise NotImplementedError


class COrder(Encoding):
    """The elements in C order, as safetensors has them. The receiver lays them out by the spec."""

    __slots__ = ()
    name = C_ORDER

    @classmethod
    def from_wire(cls, fields: tuple[object, ...], spec: ArraySpec) -> Encoding | None:
        return cls() if spec.is_array and not fields else None

    def to_wire(self) -> tuple[object, ...]:
        return (self.name,)

    def stored_size(self, spec: ArraySpec) -> int:
        return spec.nbytes


def read_encoding(wire: object, spec: ArraySpec) -> Encoding:
    """Return the encoding that a row of the table describes, or raise DecodeError."""
    if type(wire) is tuple and wire and type(wire[0]) is str:
        if wire[0] not in _BY_NAME:
            raise DecodeError(
                f"the array encoding {printable(wire[0], 40)!r} is unknown; upgrade tensorpost"
            )
        encoding = _BY_NAME[wire[0]].from_wire(wire[1:], spec)
        if encoding is not None:
            return encoding
    raise malformed("an array's encoding has the wrong fields")


def block_size_for(spec: ArraySpec) -> int:
    """Blocks hold whole elements, and at least one."""
    return BLOCK_SIZE - BLOCK_SIZE % (spec.itemsize or 1) or spec.itemsize


def blocks_of(size: int, block_size: int) -> list[tuple[int, int]]:
    """Return the offset and length of each block."""
    return [(offset, min(block_size, size - offset)) for offset in range(0, size, block_size)]


def word_width(spec: ArraySpec) -> int:
    """Return the size of the unsigned integers as which an encoding reads the array's bytes."""
    size = spec.itemsize
    if isinstance(spec.dtype, str) and "complex" in spec.dtype:
        return size // 2
    return min(8, size & -size) or 8
