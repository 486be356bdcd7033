"""`ArrayBackend`: how a library's arrays get into the table, and out again."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import numpy as np

from tensorpost.arrays import numpy_memory
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.numpy_memory import Array, ArrayLeaf
from tensorpost.buffers.access import ByteWriter
from tensorpost.errors import DecodeError, EncodeError, UsageError, show_type
from tensorpost.registry.decomposer import Decomposer, type_argument
from tensorpost.wire.dtypes import to_numpy
from tensorpost.wire.specs import BYTE_KINDS, ArraySpec
from tensorpost.wire.tree import MAX_FLAGS

T = TypeVar("T")

_RESERVED_NAMES = ("numpy", "torch", "jax", *BYTE_KINDS)


class ArrayBackend(ABC, Generic[T]):
    """A kind of array. Pass an instance to `register`. Any thread may call it.

    Its arrays are then tied, lazy, sliced, sharded, compressed and delta-encoded as numpy's are.
    `arrays=` converts to and from them, so a receiver without the backend can read them as numpy's.
    `tensorpost.testing.check_backend` tests one.
    """

    name: str
    """The kind's name in messages, and for `arrays=`."""

    writable: bool = True
    """`to_numpy` gives a view, through which `into=` may write. False if arrays are immutable."""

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

    # The methods below are written in terms of those above. A built-in backend may take shortcuts.

    def _decomposer(self) -> Decomposer[Any]:
        """What a registry holds for this backend."""
        name = getattr(self, "name", None)
        if type(name) is not str or not name.isprintable() or name in ("", *_RESERVED_NAMES):
            raise UsageError(f"{show_type(type(self))} needs a name of its own, as a str")
        return ArrayDecomposer(self)

    def _leaf(self, array: T) -> Leaf:
        return _ConvertedLeaf(self, array)

    def _dtype_of(self, spec: ArraySpec) -> Any:
        """Raises DecodeError if the library has no such dtype."""
        return to_numpy(spec.dtype)

    def _allocate(self, spec: ArraySpec, device: Any) -> ByteWriter:
        """The place for a new array's bytes. Its value is *unfinished* until they are in it."""
        return numpy_memory.allocate(spec)

    def _adopt(self, spec: ArraySpec, memory: memoryview, device: Any) -> Any:
        """An unfinished array over `memory` itself, or None if there can be none."""
        return numpy_memory.adopt(spec, memory)

    def _holder(self, unfinished: Any) -> Leaf:
        return ArrayLeaf(unfinished)

    def _finish(self, unfinished: Any, device: Any) -> Any:
        return self.from_numpy(unfinished, device)


class _ConvertedLeaf(ArrayLeaf):
    """An array that is read, and perhaps written, through numpy."""

    __slots__ = ("_writable",)

    def __init__(self, backend: ArrayBackend[Any], array: Any) -> None:
        elements, flags = backend.to_numpy(array), backend.flags(array)
        if type(elements) is not np.ndarray or elements.dtype.hasobject:
            raise EncodeError("its backend's to_numpy must return a numpy array of plain data")
        if flags not in range(MAX_FLAGS + 1):
            raise EncodeError(f"its backend's flags must be an int from 0 to {MAX_FLAGS}")
        super().__init__(elements, kind=backend.name)
        self.value, self.flags, self._writable = array, int(flags), backend.writable
        if self.key is not None and not backend.writable:
            self.key = id(array), self.spec.packed  # `elements` may be a fresh copy

    def why_unfillable(self) -> str | None:
        if self._writable:
            return super().why_unfillable()
        kind = self.spec.kind
        return f"is an immutable {kind} array; put ... in its place, and use what is returned"


class ArrayDecomposer(Decomposer[Any]):
    """Sends the arrays of a backend to the table."""

    def __init__(self, backend: ArrayBackend[Any], name: str | None = None) -> None:
        self.backend, self.subclasses = backend, backend.subclasses
        self.name = name or f"array:{backend.name}"

    def __eq__(self, other: object) -> bool:
        """So that a backend may be registered twice."""
        return isinstance(other, ArrayDecomposer) and type(other.backend) is type(self.backend)

    def __hash__(self) -> int:
        return hash(type(self.backend))

    def supported_type(self) -> type:
        return self.backend.supported_type()

    def decompose(self, value: Any) -> Any:
        return self.backend._leaf(value)

    def recompose(self, data: Any) -> Any:
        raise DecodeError("an array must be an entry of the table")
