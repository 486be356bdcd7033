"""`Deferred`, and the leaves whose arrays exist only while they are being written."""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Callable, Iterable
from typing import NoReturn

import numpy as np

from tensorpost.arrays.leaves import Leaf, UnreadableError
from tensorpost.arrays.numpy_memory import ArrayLeaf
from tensorpost.buffers.access import ByteReader
from tensorpost.buffers.memory import Bytes
from tensorpost.errors import EncodeError, TensorpostError, UsageError, brief, show_error, show_type
from tensorpost.wire.boxes import Box
from tensorpost.wire.dtypes import describe
from tensorpost.wire.specs import ArraySpec, Order, is_shape, make_spec


class Deferred:
    """An array that is computed when its bytes are due.

    `save` calls `make` once, writes the result and drops it, so a value of `Deferred`s may be far
    larger than memory. It loads as an ordinary array. The other calls that encode take a `Deferred`
    too, but they hold all results until they end.

    Args:
        make: A function with no arguments that returns the array. A tensor may be on any device.
        shape: The shape of its result.
        dtype: The dtype of its result: torch's for a tensor, and numpy's for a numpy array.

    Raises:
        ValueError: An argument is wrong. If `make` fails, or gives another shape or dtype, the call
            that encodes raises `EncodeError`.

    Example:
        ```python
        noise = tp.Deferred(lambda: torch.randn(64, 64), shape=(64, 64), dtype=torch.float32)
        tp.save({"noise": noise}, "noise.safetensors")
        ```
    """

    __slots__ = ("_spec", "dtype", "make")

    def __init__(self, make: Callable[[], object], *, shape: Iterable[int], dtype: object) -> None:
        if not callable(make):
            raise UsageError(
                f"make must be a function that returns the array, not a {show_type(type(make))}"
            )
        self.make, self.dtype = make, dtype
        self._spec = _spec_of(_checked_shape(shape), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that `make` must give."""
        return self._spec.shape

    def __repr__(self) -> str:
        return f"<Deferred {self._spec.kind} {self._spec}>"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        """Without this, numpy would silently wrap it in an array of objects."""
        raise UsageError("a Deferred holds no data; call its make() first")


def _checked_shape(shape: Iterable[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
        if is_shape(sizes):
            return sizes
    except TypeError:
        pass
    raise UsageError(f"shape must be a tuple of sizes, such as (4096, 4096), not {brief(shape)}")


def _spec_of(shape: tuple[int, ...], dtype: object) -> ArraySpec:
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(dtype, torch.dtype):
            return make_spec("torch", str(dtype).removeprefix("torch."), shape)
        if dtype is not None:  # numpy takes None for float64
            return make_spec("numpy", describe(np.dtype(dtype)), shape)  # type: ignore[call-overload]
    except (TypeError, ValueError, TensorpostError):
        pass
    raise UsageError(f"dtype must be a torch or numpy dtype of plain data, not {brief(dtype)}")


class ProducedLeaf(Leaf):
    """A leaf whose array is produced by the first read, and kept until `release`.

    A writer that goes through the leaves in turn and releases each one holds one array at a time.
    """

    __slots__ = ("_lock", "_produced", "_readers")

    def __init__(self, spec: ArraySpec) -> None:
        self.spec, self.size, self.flags = spec, spec.nbytes, 0
        self._lock = threading.Lock()  # several threads may ask for the first bytes at once
        self._produced: Leaf | None = None
        self._readers: dict[Order, ByteReader] = {}

    def _produce(self) -> Leaf:
        raise NotImplementedError

    def produced(self) -> Leaf:
        """The leaf of the real array."""
        with self._lock:
            if self._produced is None:
                self._produced = self._produce()
            return self._produced

    def release(self) -> None:
        """Drop the array. Another read would produce it again."""
        self._produced, self._readers = None, {}

    def close(self) -> None:
        """Tell the array's source that the write has succeeded, and needs it no more."""

    def reader(self, order: Order) -> ByteReader:
        if order not in self._readers:
            self._readers[order] = self.produced().in_order(order)
        return self._readers[order]

    def view(self, offset: int, n: int) -> Bytes:
        return self.reader(self.spec.order).view(offset, n)

    def in_order(self, order: Order) -> ByteReader:
        return self if order == self.spec.order else _Reordered(self, order)

    def box(self, box: Box) -> Leaf:
        return self.produced().box(box)


class _Reordered(ByteReader):
    """A produced leaf with its axes in another order. Making this does not produce the array."""

    __slots__ = ("_leaf", "_order")

    def __init__(self, leaf: ProducedLeaf, order: Order) -> None:
        self._leaf, self._order, self.size = leaf, order, leaf.size

    def view(self, offset: int, n: int) -> Bytes:
        return self._leaf.reader(self._order).view(offset, n)


class DeferredLeaf(ProducedLeaf):
    """The leaf of a `Deferred`. Two mentions of one `Deferred` are tied."""

    __slots__ = ()

    def __init__(self, deferred: Deferred) -> None:
        super().__init__(deferred._spec)
        self.value, self.key = deferred, ("deferred", id(deferred))

    def _produce(self) -> Leaf:
        try:
            array = self.value.make()
        except Exception as error:
            raise UnreadableError(self, f"its make() raised {show_error(error)}") from error
        try:
            leaf = _dense_leaf(array)
        except EncodeError as error:
            raise UnreadableError(self, f"its make() gave an unusable array: {error}") from error
        wanted, found = self.spec, leaf and leaf.spec
        if leaf is None or _without_order(leaf.spec) != _without_order(wanted):
            shown = f"a {found.kind} {found}" if found else f"a {show_type(type(array))}"
            raise UnreadableError(
                self,
                f"its make() gave {shown}, and not the dense {wanted.kind} {wanted} that was "
                "declared; correct shape= and dtype=, or convert the result in make()",
            )
        return leaf


def _without_order(spec: ArraySpec) -> tuple[object, ...]:
    return spec.kind, spec.dtype, spec.shape


def _dense_leaf(array: object) -> Leaf | None:
    """None for anything but a dense array. A subclass may hold more, as a masked array does."""
    if type(array) in (np.ndarray, np.memmap) or isinstance(array, np.generic):
        elements = np.asarray(array)  # arithmetic on an array with no axes gives a scalar
        return None if elements.dtype.hasobject else ArrayLeaf(elements)
    torch = sys.modules.get("torch")
    if torch is None or type(array) not in (torch.Tensor, torch.nn.Parameter):
        return None
    from tensorpost.arrays.torch_backend import TensorLeaf

    tensor = torch.Tensor.detach(array)  # its graph would keep the inputs of `make` alive
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    return TensorLeaf(tensor)
