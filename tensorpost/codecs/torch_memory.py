"""Reading and writing the bytes of dense tensors.

Bytes are reached by address: `.numpy()` and `frombuffer` would leave a storage unresizable.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.staging import ring_for
from tensorpost.buffers.access import ByteReader, ByteWriter
from tensorpost.buffers.memory import (
    ADDRESS_SPACE,
    SMALL,
    Bytes,
    footprint,
    prefer_huge_pages,
    view_at,
)
from tensorpost.errors import DecodeError, EncodeError
from tensorpost.wire.dtypes import SIZES, show_dtype
from tensorpost.wire.specs import ArraySpec, Order, Shape, boxes, dense_order, is_shape, make_spec
from tensorpost.wire.tree import PARAMETER, PLAIN, REQUIRES_GRAD

_CPU = torch.device("cpu")
_DTYPES: dict[Any, torch.dtype] = {n: getattr(torch, n) for n in SIZES if hasattr(torch, n)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# Not every dtype has copy kernels, and some change the bits of a NaN.
_OPAQUE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


@lru_cache(4096)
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
    for box in boxes(tuple(tensor.shape), first, first + len(rest)):
        piece = tensor[box]
        yield piece, rest[: piece.numel()].view(piece.shape)
        rest = rest[piece.numel() :]


class TensorLeaf(Leaf):
    __slots__ = ("_end", "_ready", "_staged", "_start", "_storage")

    def __init__(self, tensor: torch.Tensor, role: int, order: Order | bool = True) -> None:
        strides = tensor.stride()
        spec, direct, reach = _layout(tensor.dtype, tensor.shape, strides)
        self.spec = spec
        self.size = spec.nbytes
        self.role = role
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
        self._staged = None
        if direct and tensor.is_cpu and not (conj or neg):
            self.key = b"%x%b" % (address + self._start, spec.packed)  # no work for the collector
            if order is True or order == spec.order:
                return
        else:
            self.key = (
                address + self._start,
                spec.packed,
                direct or strides,
                tensor.device,
                conj,
                neg,
            )
        self._staged = _ordered(tensor, spec.order if isinstance(order, bool) else order)
        self._ready = ring_for(tensor.device).timeline.mark()

    def in_order(self, order: Order) -> ByteReader:
        return self if order == self.spec.order else TensorLeaf(self.value, PLAIN, order)

    def view(self, offset: int, n: int) -> Bytes:
        if not n:
            return b""
        storage = self._storage
        if storage.nbytes() < self._end:
            raise _freed()
        tensor = self._staged
        if tensor is None:
            address = storage.data_ptr() + self._start + offset
            if n < SMALL:
                return ADDRESS_SPACE[address : address + n].tobytes()
            return view_at(address, n, storage)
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


class _StagedWindow(ByteWriter):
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


def leaf(array: torch.Tensor) -> Leaf:
    return TensorLeaf(array, PLAIN)


def dtype_of(spec: ArraySpec) -> torch.dtype:
    if spec.dtype not in _DTYPES:
        raise DecodeError(f"torch has no dtype {show_dtype(spec.dtype)}; decode it as numpy")
    return _DTYPES[spec.dtype]


def allocate(spec: ArraySpec, device: Any) -> ByteWriter:
    if torch.is_inference_mode_enabled():  # a tensor made in it could never be written outside
        with torch.inference_mode(False):
            return allocate(spec, device)
    dtype = _DTYPES.get(spec.dtype) or dtype_of(spec)
    if spec.order is None:
        tensor = torch.empty(spec.shape, dtype=dtype, device=device or _CPU)
    else:
        tensor = torch.empty_strided(spec.shape, spec.strides(), dtype=dtype, device=device or _CPU)
    if device is not None and not tensor.is_cpu:
        return _StagedWindow(tensor, spec.order)
    address, size = tensor.data_ptr(), spec.nbytes
    if size < SMALL:
        return ByteWriter(tensor, ADDRESS_SPACE[address : address + size])
    prefer_huge_pages(address, size)
    return ByteWriter(tensor, view_at(address, size, tensor))


def adopt(spec: ArraySpec, memory: memoryview) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=dtype_of(spec)).view(spec.shape)


def window(array: torch.Tensor, order: Order) -> ByteWriter:
    if not array.is_inference():
        torch.autograd.graph.increment_version(array)  # so that a pending backward notices
    if not array.numel():
        return ByteWriter(array, memoryview(bytearray()))
    if array.is_cpu and _ordered(array, order).is_contiguous():
        return ByteWriter(array, view_at(array.data_ptr(), array.nbytes, array.untyped_storage()))
    return _StagedWindow(array, order)


def with_role(array: torch.Tensor, role: int) -> torch.Tensor:
    if role == REQUIRES_GRAD:
        return array.detach().requires_grad_()
    return torch.nn.Parameter(array, requires_grad=role == PARAMETER)


def why_unfillable(array: torch.Tensor) -> str | None:
    return "is a conj or neg view" if array.is_conj() or array.is_neg() else None


def footprint_of(array: torch.Tensor) -> tuple[str, np.ndarray[Any, Any]]:
    size = array.element_size()
    strides = tuple(stride * size for stride in array.stride())
    return str(array.device), footprint(array.data_ptr(), size, tuple(array.shape), strides)
