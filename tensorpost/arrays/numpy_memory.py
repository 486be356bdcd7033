"""Reading and writing the bytes of numpy arrays, through which most backends are reached."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from tensorpost.arrays.leaves import Extent, Leaf
from tensorpost.buffers.access import ByteReader, ByteWriter
from tensorpost.buffers.cursor import array_address, bytes_at, copy_memory
from tensorpost.buffers.memory import SMALL, Bytes, footprint
from tensorpost.errors import EncodeError
from tensorpost.wire.boxes import Box, index_of, runs
from tensorpost.wire.dtypes import Dtype, WireDtype, describe, meaningful_bytes, to_numpy
from tensorpost.wire.specs import ArraySpec, Order, dense_order, make_spec, remember
from tensorpost.wire.views import View

Array = np.ndarray[Any, Any]


# A spec, whether the array is dense, and the mask that clears its padding. The dtype is held too,
# since its id may be in the key.
_Layout = tuple[ArraySpec, bool, Array | None, Dtype]

_MOST_MASKED_WORDS, _ALL_BITS = 16, (1 << 64) - 1
_new_array = np.empty
_numpy_dtype = lru_cache(256)(to_numpy)
_dtypes: dict[Hashable, tuple[WireDtype, Array | None, Dtype]] = {}
_layouts: dict[Hashable, _Layout] = {}


def _dtype_key(dtype: Dtype) -> Hashable:
    """dtypes that compare equal can differ in alignment or metadata, and fields can be renamed."""
    if dtype.isbuiltin == 1:
        return dtype
    names = dtype.names
    if names is None:
        return dtype.str if dtype.kind in "SUMm" and dtype.metadata is None else None
    for name in names:
        if dtype[name].base.names is not None:
            return None
    return id(dtype), names


def _layout(kind: str, array: Array) -> _Layout:
    dtype, shape, strides = array.dtype, array.shape, array.strides
    dtype_key = _dtype_key(dtype)
    key = kind, dtype_key, shape, strides
    found = _layouts.get(key)
    if found is not None:
        return found
    facts = _dtypes.get(dtype_key)
    if facts is None:
        facts = describe(dtype), meaningful_bytes(dtype) if array.nbytes else None, dtype
        if dtype_key is not None and array.nbytes:
            remember(_dtypes, dtype_key, facts)
    order, dense = dense_order(shape, strides, dtype.itemsize)
    found = make_spec(kind, facts[0], shape, order), dense, facts[1], dtype
    return found if dtype_key is None else remember(_layouts, key, found)


def _bytes_of(array: Array) -> memoryview:
    """Of a C-contiguous array."""
    try:
        return array.data.cast("B")  # twice as fast, where the buffer protocol allows it
    except (TypeError, ValueError):
        return np.frombuffer(array, np.uint8).data if array.nbytes else memoryview(bytearray())


def _as_opaque(array: Array) -> Array:
    return array.view(f"V{array.itemsize}")


class ArrayLeaf(Leaf):
    """A numpy array, read with its axes in this `order`: by default, as its memory lies."""

    __slots__ = ("_array", "_is_direct", "_mask", "_ordered", "_start")

    def __init__(self, array: Array, order: Order | bool = True, kind: str = "numpy") -> None:
        self.spec, dense, self._mask, _ = _layout(kind, array)
        self.size = self.spec.nbytes
        self.flags = 0
        self.value = self._array = array
        self.key, self._start = None, 0
        if self.size:
            address = array_address(array)
            self.key = address, self.spec.packed, dense or array.strides
            self._start = address if dense else -address
        self._is_direct = order is True and dense and self._mask is None
        self._ordered: Any = None  # stays so if the bytes are few, and lie as they travel
        if not (self._is_direct and 0 < self.size < SMALL):
            axes = self.spec.order if isinstance(order, bool) else order
            self._ordered = array.transpose(axes) if axes else array.view()

    def extent(self) -> Extent | None:
        if self.key is None:
            return None
        return self.spec.kind, array_address(self._array), self._array.strides

    def mask(self) -> Array | None:
        """A mask over one element that is 0 on padding, or None if there is no padding."""
        return self._mask

    def owns_memory(self) -> bool:
        return self._array.base is None

    def start(self) -> int:
        return self._start

    def address(self) -> int:
        is_direct = self._is_direct and self.key is not None and self.why_unfillable() is None
        return array_address(self._array) if is_direct else 0

    def in_order(self, order: Order) -> ByteReader:
        return self if order == self.spec.order else ArrayLeaf(self._array, order)

    def box(self, box: Box) -> Leaf:
        return ArrayLeaf(self._array[index_of(box)], kind=self.spec.kind)

    def writer(self, order: Order) -> ByteWriter:
        array = self._array
        ordered = array.transpose(order) if order else array
        has_gaps = array.dtype.names is not None and meaningful_bytes(array.dtype) is not None
        if ordered.flags.c_contiguous and not has_gaps:
            return ByteWriter(array, _bytes_of(ordered))
        return _StridedWriter(array, ordered)

    def why_unfillable(self) -> str | None:
        return None if self._array.flags.writeable else "is read-only"

    def footprint(self) -> tuple[str, Array]:
        array = self._array
        return "cpu", footprint(array.ctypes.data, array.itemsize, array.shape, array.strides)

    def _address(self) -> int:
        if self._array.nbytes != self.size:
            raise EncodeError("an array was resized while it was being sent")
        return array_address(self._array)

    def copy_all(self, address: int) -> None:
        if self._is_direct and self.size:
            copy_memory(address, self._address(), self.size)
        else:
            Leaf.copy_all(self, address)

    def view(self, offset: int, n: int) -> Bytes:
        if self._ordered is None:
            return bytes_at(self._address() + offset, min(n, self.size - offset))
        array = self._ordered
        if self._mask is None and array.flags.c_contiguous:
            return _bytes_of(array)[offset : offset + n]
        if not n:
            return b""
        if n == self.size and self._mask is None and array.dtype.isbuiltin == 1:
            whole: bytes = array.tobytes()
            return whole
        itemsize = array.itemsize
        first, last = offset // itemsize, -(-(offset + n) // itemsize)
        gathered = np.empty((last - first, itemsize), np.uint8)
        if array.flags.c_contiguous:
            copy_memory(array_address(gathered), self._address() + first * itemsize, gathered.size)
        else:
            _gather(_as_opaque(array), first, last, gathered)
        if self._mask is not None:
            _clear_padding(gathered, self._mask)
        skip = offset - first * itemsize
        return gathered.reshape(-1).data[skip : skip + n]


def _gather(source: Array, first: int, last: int, gathered: Array) -> None:
    rest = gathered.reshape(-1).view(source.dtype)
    for box in runs(source.shape, first, last):
        piece = source[index_of(box)]
        rest[: piece.size].reshape(piece.shape)[...] = piece
        rest = rest[piece.size :]


def _clear_padding(elements: Array, mask: Array) -> None:
    """numpy is slow along a short axis, so the few words that have padding are taken in turn."""
    if len(mask) % 8 or len(mask) > _MOST_MASKED_WORDS * 8:
        elements &= mask
        return
    words = elements.view(np.uint64)
    for position, word in enumerate(mask.view(np.uint64).tolist()):
        if word != _ALL_BITS:
            column = words[:, position]
            column &= np.uint64(word)


class _StridedWriter(ByteWriter):
    __slots__ = ("_ordered",)

    def __init__(self, array: Array, ordered: Array) -> None:
        super().__init__(array, None)
        self._ordered = ordered

    def write(self, offset: int, data: Bytes) -> None:
        array = self._ordered
        rest = np.frombuffer(data, array.dtype)
        first = offset // array.itemsize
        for box in runs(array.shape, first, first + len(rest)):
            piece = array[index_of(box)]
            _assign(piece, rest[: piece.size].reshape(piece.shape))
            rest = rest[piece.size :]


def _assign(target: Array, source: Array) -> None:
    # The gaps of a record may be other fields of the array that it is a view of.
    if target.dtype.names is None:
        target[...] = source
    for name in target.dtype.names or ():
        _assign(target[name], source[name])


def _empty(spec: ArraySpec) -> Array:
    dtype = _numpy_dtype(spec.dtype)
    if spec.order is None:
        # `empty` is the quicker, but it would give text of no length one character.
        return (_new_array if spec.itemsize else np.ndarray)(spec.shape, dtype)
    return np.ndarray(spec.shape, dtype, strides=[s * spec.itemsize for s in spec.strides()])


def allocate(spec: ArraySpec) -> ByteWriter:
    """A new array, and the place for its bytes."""
    array = _empty(spec)
    return ByteWriter(
        array, _bytes_of(array if spec.order is None else array.transpose(spec.order))
    )


def empty(spec: ArraySpec) -> tuple[Array, int]:
    """A new array, and the address of its bytes."""
    array = _empty(spec)
    return array, array_address(array)


def view_of(parent: Array, spec: ArraySpec, view: View) -> Array:
    """An array over a part of a dense one."""
    memory = _as_opaque(parent).ravel("K").view(np.uint8)
    return np.ndarray(spec.shape, _numpy_dtype(spec.dtype), memory, view.offset, view.strides)


def adopt(spec: ArraySpec, memory: memoryview) -> Array:
    """An array over `memory` itself."""
    strides = [stride * spec.itemsize for stride in spec.strides()]
    return np.ndarray(spec.shape, to_numpy(spec.dtype), memory, strides=strides)
