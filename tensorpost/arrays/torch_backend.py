"""Reading and writing the bytes of dense tensors.

Bytes are reached by address: `.numpy()` and `frombuffer` would leave a storage unresizable.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from tensorpost.arrays import numpy_memory
from tensorpost.arrays.attributes import attributes_of
from tensorpost.arrays.backend import ArrayBackend
from tensorpost.arrays.leaves import Extent, Leaf
from tensorpost.arrays.staging import ring_for
from tensorpost.buffers.access import ByteReader, ByteWriter
from tensorpost.buffers.cursor import array_address, bytes_at, copy_memory, memory_at
from tensorpost.buffers.memory import (
    ADDRESS_SPACE,
    SMALL,
    Bytes,
    footprint,
    prefer_huge_pages,
    scratch,
    view_at,
)
from tensorpost.errors import DecodeError, EncodeError
from tensorpost.wire.boxes import Box, index_of, runs
from tensorpost.wire.dtypes import SIZES, WireDtype, show_dtype
from tensorpost.wire.specs import (
    ArraySpec,
    Order,
    Shape,
    dense_order,
    is_shape,
    make_spec,
    remember,
)
from tensorpost.wire.views import View

_REQUIRES_GRAD, _PARAMETER, _FROZEN_PARAMETER = 1, 2, 3  # a tensor's flags
_CPU = torch.device("cpu")
DTYPES: dict[WireDtype, torch.dtype] = {n: getattr(torch, n) for n in SIZES if hasattr(torch, n)}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# Not every dtype has copy kernels, and some change the bits of a NaN.
_OPAQUE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_PARAMETER_CLASS = torch.nn.Parameter
_layouts: dict[Hashable, tuple[ArraySpec, bool, int]] = {}


def _layout(dtype: torch.dtype, shape: Shape, strides: Shape) -> tuple[ArraySpec, bool, int]:
    """A tensor's spec, whether it is dense, and how many bytes of its storage it spans."""
    if dtype not in _NAMES:
        raise EncodeError(f"the dtype {dtype} cannot travel; view the tensor as torch.uint8")
    if not is_shape(shape):
        raise EncodeError("a tensor may have 64 dimensions at most; reshape it")
    order, dense = dense_order(shape, strides, 1)
    spec = make_spec("torch", _NAMES[dtype], tuple(shape), order)
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return spec, dense, reach * spec.itemsize if spec.nbytes else 0


def _ordered(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    return tensor.detach().permute(order) if order else tensor.detach()


def _paired(
    tensor: torch.Tensor, offset: int, staged: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The boxes of `tensor` from byte `offset` on, each with its place in `staged`."""
    itemsize = tensor.element_size()
    rest = staged.view(_OPAQUE[itemsize])
    first = offset // itemsize
    for box in runs(tuple(tensor.shape), first, first + len(rest)):
        piece = tensor[index_of(box)]
        yield piece, rest[: piece.numel()].view(piece.shape)
        rest = rest[piece.numel() :]


class TensorLeaf(Leaf):
    """A strided tensor, read with its axes in some `order`.

    With `order=True` the axes are taken as they lie in memory, and with None in C order.
    """

    __slots__ = ("_end", "_first", "_ready", "_staged", "_start", "_storage")

    def __init__(self, tensor: torch.Tensor, order: Order | bool = True) -> None:
        strides = tensor.stride()
        key = tensor.dtype, tensor.shape, strides
        spec, is_dense, reach = _layouts.get(key) or remember(_layouts, key, _layout(*key))
        self.spec = spec
        self.size = spec.nbytes
        if type(tensor) is _PARAMETER_CLASS:
            self.flags = _PARAMETER if tensor.requires_grad else _FROZEN_PARAMETER
        else:
            self.flags = _REQUIRES_GRAD if tensor.requires_grad else 0
        self.value = tensor
        if not reach:
            self.key = None
            return
        # The storage is held, not looked up later: `tensor.data = other` must not redirect us.
        storage = self._storage = tensor.untyped_storage()
        self._start = int(tensor.storage_offset()) * spec.itemsize
        self._end = self._start + reach
        address = storage.data_ptr()
        if not address or storage.nbytes() < self._end:
            raise _freed()
        conj, neg = tensor.is_conj(), tensor.is_neg()
        # `_staged` is set if the bytes must be gathered by a copy, as on a device.
        self._staged, self._first = None, (address + self._start) * (1 if is_dense else -1)
        if is_dense and tensor.is_cpu and not (conj or neg):
            self.key = address + self._start, spec.packed
            if order is True or order == spec.order:
                return
        else:
            self.key = (
                address + self._start,
                spec.packed,
                is_dense or strides,
                tensor.device,
                conj,
                neg,
            )
        self._staged = _ordered(tensor, spec.order if isinstance(order, bool) else order)
        self._ready = ring_for(tensor.device).timeline.mark()

    def extent(self) -> Extent | None:
        tensor, size = self.value, self.spec.itemsize
        if not self.size or tensor.is_conj() or tensor.is_neg():
            return None
        return tensor.device, tensor.data_ptr(), tuple([step * size for step in tensor.stride()])

    def start(self) -> int:
        return self._first if self.size else 0

    def address(self) -> int:
        if not self.size or self._staged is not None:
            return 0
        address: int = self._storage.data_ptr() + self._start
        return address

    def attributes(self) -> dict[str, object] | None:
        return attributes_of(self.value) if self.value.__dict__ else None

    def in_order(self, order: Order) -> ByteReader:
        return self if order == self.spec.order else TensorLeaf(self.value, order)

    def box(self, box: Box) -> Leaf:
        return TensorLeaf(self.value.detach()[index_of(box)])

    def writer(self, order: Order) -> ByteWriter:
        tensor = self.value
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)  # so that a pending backward notices
        if not self.size:
            return ByteWriter(tensor, memoryview(bytearray()))
        if tensor.is_cpu and _ordered(tensor, order).is_contiguous():
            return ByteWriter(tensor, view_at(tensor.data_ptr(), self.size, self._storage))
        return _StagedWriter(tensor, order)

    def why_unfillable(self) -> str | None:
        return "is a conj or neg view" if self.value.is_conj() or self.value.is_neg() else None

    def footprint(self) -> tuple[str, numpy_memory.Array]:
        tensor, size = self.value, self.spec.itemsize
        strides = tuple(stride * size for stride in tensor.stride())
        return str(tensor.device), footprint(tensor.data_ptr(), size, self.spec.shape, strides)

    def copy_all(self, address: int) -> None:
        if not self.size or self._staged is not None:
            Leaf.copy_all(self, address)
        elif self._storage.nbytes() < self._end:
            raise _freed()
        else:
            copy_memory(address, self._storage.data_ptr() + self._start, self.size)

    def view(self, offset: int, n: int) -> Bytes:
        if not n:
            return b""
        storage = self._storage
        if storage.nbytes() < self._end:
            raise _freed()
        if self._staged is not None:
            return self._gathered(self._staged, offset, n)
        address = storage.data_ptr() + self._start + offset
        return bytes_at(address, n) if n < SMALL else view_at(address, n, storage)

    def _gathered(self, tensor: torch.Tensor, offset: int, n: int) -> Bytes:
        skip = offset % self.spec.itemsize
        size = skip + n + -(offset + n) % self.spec.itemsize

        def gather(done: int, staged: torch.Tensor) -> None:
            for piece, place in _paired(tensor, offset - skip + done, staged):
                resolved = piece.resolve_conj().resolve_neg()
                place.copy_(resolved.view(place.dtype), non_blocking=tensor.is_cuda)

        with torch.inference_mode():
            return ring_for(tensor.device).read(size, tensor, self._ready, gather)[skip : skip + n]


def _freed() -> EncodeError:
    return EncodeError(
        "a tensor's storage has been freed or shrunk, as FSDP does between uses; "
        "encode it while it is whole, with snapshot=True if it is freed afterwards"
    )


class _StagedWriter(ByteWriter):
    __slots__ = ("_marks", "_ordered", "_ready", "_ring")

    def __init__(self, tensor: torch.Tensor, order: Order) -> None:
        super().__init__(tensor, None)
        self._ordered = _ordered(tensor, order)
        self._ring = ring_for(tensor.device)
        self._ready = self._ring.timeline.mark()
        self._marks: list[Any] = []

    def write(self, offset: int, data: Bytes) -> None:
        tensor = self._ordered

        def scatter(done: int, staged: torch.Tensor) -> None:
            for piece, place in _paired(tensor, offset + done, staged):
                piece.view(place.dtype).copy_(place, non_blocking=tensor.is_cuda)

        with torch.inference_mode():  # the one mode in which every tensor may be written
            self._marks += self._ring.write(data, tensor, self._ready, scatter)

    def finish(self) -> None:
        while self._marks:
            self._ring.timeline.wait(self._marks.pop())


def _empty(spec: ArraySpec, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if torch.is_inference_mode_enabled():  # a tensor made in it could never be written outside
        with torch.inference_mode(False):
            return _empty(spec, dtype, device)
    if spec.order is None:
        return torch.empty(spec.shape, dtype=dtype, device=device)
    return torch.empty_strided(spec.shape, spec.strides(), dtype=dtype, device=device)


class TorchBackend(ArrayBackend[torch.Tensor]):
    """Dense tensors, on any device. It reaches their memory directly, and not through numpy."""

    name = "torch"

    def to_numpy(self, array: torch.Tensor) -> numpy_memory.Array:
        leaf = TensorLeaf(array)
        return numpy_memory.adopt(leaf.spec, memoryview(leaf.view(0, leaf.size)))

    def from_numpy(self, array: numpy_memory.Array, device: Any) -> torch.Tensor:
        source = numpy_memory.ArrayLeaf(array)
        writer = self._allocate(source.spec, device)
        writer.write(0, source.view(0, source.size))
        writer.finish()
        tensor: torch.Tensor = writer.value
        return tensor

    def with_flags(self, array: torch.Tensor, flags: int) -> torch.Tensor:
        if flags == _REQUIRES_GRAD:
            return array.detach().requires_grad_()
        return torch.nn.Parameter(array, requires_grad=flags == _PARAMETER)

    def _leaf(self, array: torch.Tensor) -> Leaf:
        return TensorLeaf(array)

    def _dtype_of(self, spec: ArraySpec) -> torch.dtype:
        if spec.dtype not in DTYPES:
            raise DecodeError(f"torch has no dtype {show_dtype(spec.dtype)}; decode it as numpy")
        return DTYPES[spec.dtype]

    def _allocate(self, spec: ArraySpec, device: Any) -> ByteWriter:
        tensor = _empty(spec, self._dtype_of(spec), device or _CPU)
        if not tensor.is_cpu:
            return _StagedWriter(tensor, spec.order)
        address, size = tensor.data_ptr(), spec.nbytes
        if size < SMALL:
            return ByteWriter(tensor, ADDRESS_SPACE[address : address + size])
        prefer_huge_pages(address, size)
        return ByteWriter(tensor, view_at(address, size, tensor))

    def _empty(self, spec: ArraySpec) -> tuple[torch.Tensor, int]:
        tensor = _empty(spec, self._dtype_of(spec), _CPU)
        return tensor, tensor.data_ptr()

    def _written(self, arrays: list[torch.Tensor]) -> None:
        torch.autograd.graph.increment_version(arrays)  # so that a pending backward notices

    def _adopt(self, spec: ArraySpec, memory: memoryview, device: object) -> torch.Tensor | None:
        if memory.readonly or device is not None:  # a tensor cannot be made read-only
            return None
        with torch.inference_mode(False):
            flat = torch.frombuffer(memory, dtype=self._dtype_of(spec))
            return flat.as_strided(spec.shape, spec.strides()).detach()

    def _mentioned(self, array: torch.Tensor, flags: int, alias: int) -> torch.Tensor:
        return self.with_flags(array, flags) if flags else array.detach()

    def _view(self, parent: torch.Tensor, spec: ArraySpec, view: View) -> torch.Tensor | None:
        start = int(parent.storage_offset()) * parent.element_size() + view.offset
        if any(n < 0 or n % spec.itemsize for n in (start, *view.strides)):
            return None
        strides = [stride // spec.itemsize for stride in view.strides]
        with torch.inference_mode(False):
            if parent.dtype is self._dtype_of(spec):  # then autograd knows that they share memory
                return parent.as_strided(spec.shape, strides, start // spec.itemsize).detach()
            empty = torch.empty(0, dtype=self._dtype_of(spec), device=parent.device)
            return empty.set_(parent.untyped_storage(), start // spec.itemsize, spec.shape, strides)

    def _holder(self, unfinished: torch.Tensor) -> Leaf:
        return TensorLeaf(unfinished)

    def _finish(self, unfinished: torch.Tensor, device: object) -> torch.Tensor:
        return unfinished


def cast(data: Bytes, source: str, target: str, result: memoryview | None = None) -> Bytes:
    """Elements of one of `DTYPES` as another, exactly as `Tensor.to` gives them.

    They are written to `result` if it is given, which must have just the room for them.
    """
    address = array_address(data)
    if address % SIZES[source]:  # kernels may crash on elements that are not aligned
        data = np.frombuffer(data, np.uint8).copy().data
        address = array_address(data)
    elements = torch.frombuffer(memory_at(address, len(data)), dtype=DTYPES[source])
    if result is not None and array_address(result) % SIZES[target]:
        result[:] = cast(data, source, target)
        return result
    if result is None:
        # Not torch's memory: glibc seldom reuses aligned blocks, so each thread would hoard them.
        result = scratch(elements.numel() * SIZES[target])
    torch.frombuffer(result, dtype=DTYPES[target]).copy_(elements)
    return result


BACKEND = TorchBackend()
