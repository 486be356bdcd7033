"""How an array's bytes are stored in its body, when they are not stored as they are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorpost.errors import DecodeError, printable
from tensorpost.wire.packing import malformed
from tensorpost.wire.specs import ArraySpec

C_ORDER = "c_order"
PLANES = "planes"
DELTA = "delta"
SAME = "same"
QUANTIZED = "quantized"

BLOCK_SIZE = 2 << 20
BLOCK_DIGEST_SIZE = 8
_MAX_BLOCK_SIZE = 16 << 20
GROUP_SIZE = 64  # the quantized elements that share a scale
QUANTIZED_DTYPES = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Encoding:
    """One array's encoding, with the fields that its name calls for."""

    name: str
    block_size: int = 0
    width: int = 0  # of the unsigned integers that a block is read as
    rotate: bool = False
    sizes: tuple[int, ...] = ()  # stored bytes of each block
    digests: bytes = b""
    bits: int = 0  # of each quantized element

    def stored_size(self, spec: ArraySpec) -> int:
        return spec.nbytes if self.name == C_ORDER else sum(self.sizes)

    def to_wire(self) -> tuple[Any, ...]:
        if self.name == PLANES:
            return PLANES, self.block_size, self.width, self.sizes, self.rotate
        if self.name == DELTA:
            return DELTA, self.block_size, self.width, self.sizes, self.digests
        if self.name == QUANTIZED:
            return QUANTIZED, self.block_size, self.bits, self.sizes
        return (SAME, self.digests) if self.name == SAME else (C_ORDER,)


def block_size_for(spec: ArraySpec) -> int:
    """Blocks hold whole elements, and at least one."""
    return max(spec.itemsize, BLOCK_SIZE - BLOCK_SIZE % (spec.itemsize or 1))


def blocks_of(size: int, block_size: int) -> list[tuple[int, int]]:
    """The offset and length of each block."""
    return [(offset, min(block_size, size - offset)) for offset in range(0, size, block_size)]


def word_width(spec: ArraySpec) -> int:
    if isinstance(spec.dtype, str) and "complex" in spec.dtype:
        return spec.itemsize // 2
    return next(width for width in (8, 4, 2, 1) if spec.itemsize % width == 0)


def least_quantized_size(size: int, spec: ArraySpec, bits: int) -> int:
    """The scales and codes of a block of `size` bytes."""
    return -(-size // (GROUP_SIZE * spec.itemsize)) * (spec.itemsize + GROUP_SIZE * bits // 8)


def read_encoding(wire: Any, spec: ArraySpec) -> Encoding:
    is_array = spec.is_array
    match wire:
        case ("c_order",) if is_array:
            return Encoding(C_ORDER)
        case ("same", bytes(digest)) if is_array and len(digest) == BLOCK_DIGEST_SIZE:
            return Encoding(SAME, block_size_for(spec), digests=digest)
        case ("planes", int(block_size), int(width), tuple(sizes), bool(rotate)):
            _check_blocks(spec, block_size, width, sizes, least=1)
            return Encoding(PLANES, block_size, width, rotate, sizes)
        case ("delta", int(block_size), int(width), tuple(sizes), bytes(digests)) if is_array:
            _check_blocks(spec, block_size, width, sizes, least=0)
            if len(digests) == 2 * BLOCK_DIGEST_SIZE * len(sizes):
                return Encoding(DELTA, block_size, width, False, sizes, digests)
        case ("quantized", int(block_size), int(bits), tuple(sizes)):
            if spec.dtype not in QUANTIZED_DTYPES or bits not in (4, 8):
                raise DecodeError("this kind of quantized array is unknown; upgrade tensorpost")
            _check_blocks(spec, block_size, spec.itemsize, sizes, least=1)
            if all(
                stored >= min(size, least_quantized_size(size, spec, bits))
                for stored, (_, size) in zip(sizes, blocks_of(spec.nbytes, block_size), strict=True)
            ):
                return Encoding(QUANTIZED, block_size, sizes=sizes, bits=bits)
        case (str(name), *_) if name not in (C_ORDER, SAME, PLANES, DELTA, QUANTIZED):
            raise DecodeError(
                f"the array encoding {printable(name, 40)!r} is unknown; upgrade tensorpost"
            )
    raise malformed("an array's encoding has the wrong fields")


def _check_blocks(
    spec: ArraySpec, size: int, width: int, sizes: tuple[Any, ...], least: int
) -> None:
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
