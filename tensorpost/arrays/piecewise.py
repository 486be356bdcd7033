"""Arrays that numpy cannot view, such as a GPU's: their backend moves them a box at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from tensorpost.arrays.leaves import Leaf, UnreadableError
from tensorpost.arrays.numpy_memory import Array, ArrayLeaf
from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.memory import Bytes, footprint
from tensorpost.errors import DecodeError, EncodeError, show_error
from tensorpost.wire.boxes import Box, runs, size_of, whole
from tensorpost.wire.dtypes import describe
from tensorpost.wire.specs import Order, Shape, make_spec

_ANY_ADDRESS = 4096


class _Backend(Protocol):
    """The methods of an `ArrayBackend` that move its arrays in pieces."""

    name: str
    writable: bool

    def describe(self, array: Any) -> tuple[Sequence[int], DTypeLike]: ...
    def read(self, array: Any, index: tuple[slice, ...]) -> Array: ...
    def write(self, array: Any, index: tuple[slice, ...], elements: Array) -> None: ...


class PiecewiseLeaf(Leaf):
    """A `box` of an array, or all of it if that is None, read with its axes in this `order`."""

    __slots__ = ("_axes", "_box", "backend", "dtype")

    def __init__(
        self, backend: _Backend, array: object, box: Box | None = None, order: Order = None
    ) -> None:
        shape, dtype = backend.describe(array)
        self.backend, self.value, self.dtype = backend, array, np.dtype(dtype)
        if self.dtype.hasobject:
            raise EncodeError("its backend's describe must give a dtype of plain data")
        self._box = whole(tuple(map(int, shape))) if box is None else box
        self._axes = order or tuple(range(len(shape)))
        self.spec = make_spec(backend.name, describe(self.dtype), size_of(self._box))
        self.size, self.flags = self.spec.nbytes, 0
        self.key = (id(array), self._box) if self.size else None

    def in_order(self, order: Order) -> PiecewiseLeaf:
        return PiecewiseLeaf(self.backend, self.value, self._box, order)

    def box(self, box: Box) -> Leaf:
        inside = tuple((at + a, at + b) for (a, b), (at, _) in zip(box, self._box, strict=True))
        return PiecewiseLeaf(self.backend, self.value, inside)

    def writer(self, order: Order) -> ByteWriter:
        return _PiecewiseWriter(self.in_order(order))

    def why_unfillable(self) -> str | None:
        return None if self.backend.writable else why_immutable(self.spec.kind)

    def footprint(self) -> tuple[str, Array]:
        """Its addresses are unknown, so it counts as a device of its own."""
        return str(id(self.value)), footprint(_ANY_ADDRESS, 1, (1,), (1,))

    def boxes(self, first: int, last: int) -> Iterator[tuple[tuple[slice, ...], Shape, Shape]]:
        """Yield the index, the size and the ordered axes of each box of this run of elements."""
        for run in runs(tuple(self.spec.shape[axis] for axis in self._axes), first, last):
            box = tuple(run[self._axes.index(axis)] for axis in range(len(run)))
            pairs = zip(box, self._box, strict=True)
            index = tuple(slice(at + start, at + stop) for (start, stop), (at, _) in pairs)
            yield index, size_of(box), self._axes

    def view(self, offset: int, n: int) -> Bytes:
        width, parts = self.spec.itemsize, []
        for index, size, axes in self.boxes(offset // width, -(-(offset + n) // width)):
            try:
                elements = np.asarray(self.backend.read(self.value, index))
                if (elements.shape, elements.dtype) != (size, self.dtype):
                    raise EncodeError("it gave another shape or dtype than describe did")
            except Exception as error:
                text = f"its backend's read failed: {show_error(error)}"
                raise UnreadableError(self, text) from error
            parts.append(ArrayLeaf(elements, axes).view(0, elements.nbytes))
        return memoryview(parts[0] if len(parts) == 1 else b"".join(parts))[offset % width :][:n]


class _PiecewiseWriter(ByteWriter):
    __slots__ = ("_leaf",)

    def __init__(self, leaf: PiecewiseLeaf) -> None:
        super().__init__(leaf.value, None)
        self._leaf = leaf

    def write(self, offset: int, data: Bytes) -> None:
        leaf = self._leaf
        rest, first = np.frombuffer(data, leaf.dtype), offset // leaf.spec.itemsize
        for index, size, axes in leaf.boxes(first, first + len(rest)):
            elements = rest[: math.prod(size)].reshape([size[axis] for axis in axes])
            rest = rest[elements.size :]
            try:
                leaf.backend.write(leaf.value, index, elements.transpose(np.argsort(axes).tolist()))
            except Exception as error:
                raise DecodeError(
                    f"the backend {leaf.spec.kind} failed to write: {show_error(error)}"
                ) from error


def why_immutable(kind: str) -> str:
    return f"is an immutable {kind} array; put ... in its place, and use what is returned"
