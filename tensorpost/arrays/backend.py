"""`ArrayBackend`: how a library's arrays get into the table, and out again."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np

from tensorpost.arrays import numpy_memory
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.numpy_memory import Array, ArrayLeaf
from tensorpost.arrays.piecewise import PiecewiseLeaf, why_immutable
from tensorpost.buffers.access import ByteWriter
from tensorpost.errors import DecodeError, EncodeError, UsageError, show_error, show_type
from tensorpost.registry.decomposer import Decomposer, type_argument
from tensorpost.wire.dtypes import to_numpy
from tensorpost.wire.specs import BYTE_KINDS, ArraySpec
from tensorpost.wire.tree import MAX_FLAGS
from tensorpost.wire.views import View

T = TypeVar("T")

_ALIGNMENT = 64
_RESERVED_NAMES = ("numpy", "torch", "jax", *BYTE_KINDS)


class ArrayBackend(ABC, Generic[T]):
    """A kind of array. Pass an instance to `register`. Any thread may call it.

    Its arrays are then tied, lazy, sliced, sharded, compressed and delta-encoded as numpy's are.
    `arrays=` converts to and from them, so a receiver without the backend can read them as numpy's.
    `tensorpost.testing.assert_backend` tests one.

    Two methods are enough. If numpy cannot view the arrays' memory, as on a GPU, define `describe`,
    `read`, `write` and `empty` too. They then move a piece at a time, and `into=` can fill them.

    Example:
        ```python
        @tensorpost.register
        class GridBackend(tensorpost.ArrayBackend[Grid]):
            name = "grid"

            def to_numpy(self, array):
                return array.cells

            def from_numpy(self, array, device):
                return Grid(array)
        ```
    """

    name: str
    """The kind's name in messages, and for `arrays=`."""

    writable: bool = True
    """`into=` may write through `to_numpy` or `write`. False if the arrays are immutable."""

    subclasses: bool = False
    """Take the subclasses of the type too."""

    def supported_type(self) -> type[T]:
        """The class of the arrays. By default, the `T` of `ArrayBackend[T]`."""
        found: type[T] = type_argument(type(self), ArrayBackend)
        return found

    @abstractmethod
    def to_numpy(self, array: T) -> Array:
        """The array's elements, uncopied if possible. Use ml_dtypes for bfloat16 and the like."""

    @abstractmethod
    def from_numpy(self, array: Array, device: Any) -> T:
        """An array of these elements, which it may keep without a copy.

        `device` is that of `decode` if `arrays=` names this backend, and otherwise None.
        Raise `DecodeError` for a dtype that the library cannot hold exactly.
        """

    def flags(self, array: T) -> int:
        """A number from 0 to 3 that travels with each mention of the array."""
        return 0

    def with_flags(self, array: T, flags: int) -> T:
        """The same elements in an array with these `flags`, which are not 0."""
        raise ValueError

    def describe(self, array: T) -> tuple[Sequence[int], Any]:
        """The array's shape and its numpy dtype, for `read` and `write`."""
        raise NotImplementedError

    def read(self, array: T, index: tuple[slice, ...]) -> Array:
        """The elements in a box of the array, which has a slice for each axis."""
        raise NotImplementedError

    def write(self, array: T, index: tuple[slice, ...], elements: Array) -> None:
        """Copy `elements` to a box of the array. Their memory is reused once this returns."""
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], dtype: Any, device: Any) -> T:
        """A new array for `write` to fill. `device` and errors are as in `from_numpy`."""
        raise NotImplementedError

    # The methods below are written in terms of those above. A built-in backend may take shortcuts.

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(ArrayBackend, method)

    def _decomposer(self) -> Decomposer[object]:
        """What a registry holds for this backend."""
        name = getattr(self, "name", None)
        if type(name) is not str or not name.isprintable() or name in ("", *_RESERVED_NAMES):
            raise UsageError(f"{show_type(type(self))} needs a name of its own, as a str")
        piecewise = ["describe", "read", *(["write", "empty"] if self.writable else [])]
        lacked = [method for method in piecewise if not self._defines(method)]
        if lacked and (len(lacked) < len(piecewise) or self._defines("empty")):
            raise UsageError(
                f"{show_type(type(self))} moves its arrays in pieces, so it must define "
                f"{' and '.join(lacked)} too"
            )
        return ArrayDecomposer(self)

    def _leaf(self, array: T) -> Leaf:
        flags = self.flags(array)
        if flags not in range(MAX_FLAGS + 1):
            raise EncodeError(f"its backend's flags must be an int from 0 to {MAX_FLAGS}")
        leaf = (PiecewiseLeaf if self._defines("read") else _ConvertedLeaf)(self, array)
        leaf.flags = int(flags)
        return leaf

    def _dtype_of(self, spec: ArraySpec) -> object:
        """Raises DecodeError if the library has no such dtype."""
        return to_numpy(spec.dtype)

    def _allocate(self, spec: ArraySpec, device: object) -> ByteWriter:
        """The place for a new array's bytes. Its value is *unfinished* until they are in it."""
        if not self._defines("empty"):
            # JAX and others take memory without a copy only if it is aligned.
            block = np.empty(spec.nbytes + _ALIGNMENT, np.uint8)
            memory = block[-block.ctypes.data % _ALIGNMENT :][: spec.nbytes].data
            return ByteWriter(numpy_memory.adopt(spec, memory), memory)
        try:
            array = self.empty(spec.shape, to_numpy(spec.dtype), device)
        except (DecodeError, MemoryError):
            raise
        except Exception as error:
            raise DecodeError(f"its backend's empty raised {show_error(error)}") from error
        return self._holder(array).writer(spec.order)

    def _empty(self, spec: ArraySpec) -> tuple[Any, int]:
        """An unfinished array on the host and the address of its bytes, or else None and 0."""
        return None, 0

    def _written(self, arrays: list[T]) -> None:
        """Note that these arrays are about to be written through their leaves' addresses."""

    def _adopt(self, spec: ArraySpec, memory: memoryview, device: object) -> Any:
        """An unfinished array over `memory` itself, or None if there can be none."""
        return None if self._defines("empty") else numpy_memory.adopt(spec, memory)

    def _mentioned(self, array: T, flags: int, alias: int) -> T:
        """Another object over the memory of a finished array, which has these flags."""
        is_known_by_id = self._defines("read") or not self.writable
        if flags and alias and is_known_by_id:
            raise ValueError  # no writer gives such an array aliases, and each could cost a copy
        if flags:
            return self.with_flags(array, flags)
        if is_known_by_id:
            return array
        elements = self.to_numpy(array)
        other = self.from_numpy(elements.view(), None)
        return other if np.may_share_memory(self.to_numpy(other), elements) else array

    def _view(self, parent: Any, spec: ArraySpec, view: View) -> Any:
        """An unfinished array over a part of an unfinished one, or None if there can be none."""
        return None if self._defines("empty") else numpy_memory.view_of(parent, spec, view)

    def _holder(self, unfinished: Any) -> Leaf:
        """The leaf through which an unfinished array is filled."""
        return PiecewiseLeaf(self, unfinished) if self._defines("empty") else ArrayLeaf(unfinished)

    def _finish(self, unfinished: Any, device: object) -> Any:
        return unfinished if self._defines("empty") else self.from_numpy(unfinished, device)


class _ConvertedLeaf(ArrayLeaf):
    """An array that is read, and perhaps written, through numpy."""

    __slots__ = ("_writable",)

    def __init__(self, backend: ArrayBackend[T], array: T) -> None:
        elements = backend.to_numpy(array)
        if type(elements) is not np.ndarray or elements.dtype.hasobject:
            raise EncodeError("its backend's to_numpy must return a numpy array of plain data")
        super().__init__(elements, kind=backend.name)
        self.value, self._writable = array, backend.writable
        if self.key is not None and not backend.writable:
            self.key = id(array), self.spec.packed  # `elements` may be a fresh copy

    def why_unfillable(self) -> str | None:
        return super().why_unfillable() if self._writable else why_immutable(self.spec.kind)


class ArrayDecomposer(Decomposer[object]):
    """Sends the arrays of a backend to the table."""

    def __init__(self, backend: ArrayBackend[Any], name: str | None = None) -> None:
        self.backend, self.subclasses = backend, backend.subclasses
        self.name = name or f"array:{backend.name}"
        self._is_array = True

    def __eq__(self, other: object) -> bool:
        """So that a backend may be registered twice."""
        return isinstance(other, ArrayDecomposer) and type(other.backend) is type(self.backend)

    def __hash__(self) -> int:
        return hash(type(self.backend))

    def supported_type(self) -> type:
        return self.backend.supported_type()

    def decompose(self, value: object) -> Leaf:
        return self.backend._leaf(value)

    def recompose(self, data: object) -> NoReturn:
        raise DecodeError("an array must be an entry of the table")
