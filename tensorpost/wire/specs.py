"""An array's spec: everything about it but its elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, TypeVar

from tensorpost.wire.dtypes import SIZES, WireDtype, item_size, show_dtype
from tensorpost.wire.packing import malformed, pack, unpack_plain

K = TypeVar("K")
V = TypeVar("V")

Shape = tuple[int, ...]
Order = tuple[int, ...] | None  # axes from the slowest to the fastest; None is C order

BYTE_KINDS = ("bytes", "bytearray", "buffer")  # any other kind is the name of an array backend
MAX_DIMENSIONS = 64
_ENDLESS = 1 << 63
_CACHED_SIZE, _CACHED_SPECS = 1024, 8192
_read_specs: dict[bytes, ArraySpec] = {}


class ArraySpec:
    """Equal specs have equal `packed` bytes. A spec is shared, so it is never changed.

    Attributes:
        kind: The name of the array's backend, or the type of a run of bytes.
        box: The box that is all of the array.
    """

    __slots__ = (
        "box",
        "dtype",
        "is_array",
        "itemsize",
        "kind",
        "nbytes",
        "order",
        "packed",
        "shape",
    )

    def __init__(self, kind: str, dtype: WireDtype, shape: Shape, order: Order) -> None:
        self.kind: Final = kind
        self.dtype: Final = dtype
        self.shape: Final = shape
        self.order: Final = order
        self.itemsize: Final = (type(dtype) is str and SIZES.get(dtype)) or item_size(dtype)
        nbytes = self.itemsize
        for size in shape:
            nbytes *= size
        self.nbytes: Final = nbytes
        self.packed: Final = pack((kind, dtype, shape, order))
        self.is_array: Final = kind not in BYTE_KINDS
        self.box: Final = tuple([(0, size) for size in shape])

    def __str__(self) -> str:
        return f"{show_dtype(self.dtype)}{list(self.shape)}"

    def strides(self) -> Shape:
        """In elements."""
        strides = [0] * len(self.shape)
        step = 1
        for axis in reversed(self.order or range(len(self.shape))):
            strides[axis] = step
            step *= max(self.shape[axis], 1)
        return tuple(strides)


def make_spec(kind: str, dtype: WireDtype, shape: Shape, order: Order = None) -> ArraySpec:
    return ArraySpec(kind, dtype, shape, order)


def read_spec(packed: bytes) -> ArraySpec:
    """The spec of a form of the table. Raises CorruptError if it is not valid."""
    if type(packed) is not bytes:
        raise malformed("an array's spec is not packed")
    spec = _read_specs.get(packed)
    if spec is None:
        spec = _read(packed)
        if len(packed) <= _CACHED_SIZE:
            remember(_read_specs, packed, spec)
    return spec


def remember(cache: dict[K, V], key: K, value: V) -> V:
    """Put a spec, or what holds one, in a cache. A cache that is full starts again."""
    if len(cache) >= _CACHED_SPECS:
        cache.clear()
    cache[key] = value
    return value


def _read(packed: bytes) -> ArraySpec:
    form = unpack_plain(packed, "table")
    if type(form) is not tuple or len(form) != 4:
        raise malformed("an array's spec is not [kind, dtype, shape, order]")
    kind, dtype, shape, order = form
    if not (type(kind) is str and type(shape) is tuple and (order is None or type(order) is tuple)):
        raise malformed("an array's spec has the wrong fields")
    if not kind.isprintable():
        raise malformed("an array's kind is not a name")
    if not is_shape(shape) or (kind in BYTE_KINDS and (dtype != "uint8" or len(shape) != 1)):
        raise malformed("an array has an impossible shape")
    if order is not None:
        if not is_shape(order) or sorted(order) != list(range(len(shape))):
            raise malformed("an array's order is not a permutation of its axes")
        if list(order) == sorted(order):
            order = None
    return make_spec(kind, dtype, shape, order)


def is_shape(shape: Sequence[object]) -> bool:
    if len(shape) > MAX_DIMENSIONS:
        return False
    count = 1
    for size in shape:
        if type(size) is not int or not 0 <= size < _ENDLESS:
            return False
        count *= size or 1
    return count < _ENDLESS


def dense_order(shape: Sequence[int], strides: Sequence[int], step: int) -> tuple[Order, bool]:
    """The order in which an array travels, and whether its memory already lies that way."""
    if 0 in shape:
        return None, True
    if len(shape) == 1:
        return None, strides[0] == step or shape[0] == 1
    moving = sorted((a for a, size in enumerate(shape) if size > 1), key=lambda a: -strides[a])
    for axis in reversed(moving):
        if strides[axis] != step:
            return None, False
        step *= shape[axis]
    if moving == sorted(moving):
        return None, True
    # Axes of size 1 keep their places, so that equal layouts give equal messages.
    following = iter(moving)
    return tuple(next(following) if size > 1 else a for a, size in enumerate(shape)), True
