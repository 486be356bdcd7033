"""Casts between dtypes, a piece at a time: `dtype=` on the way out, and `cast=` on the way in."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tensorpost.arrays.leaves import Leaf
from tensorpost.buffers.access import ByteReader, ByteWriter
from tensorpost.buffers.memory import Bytes
from tensorpost.errors import DecodeError, UsageError, printable
from tensorpost.wire.dtypes import ML_DTYPES_SIZES, NUMPY_SIZES, WireDtype, describe, to_numpy
from tensorpost.wire.specs import ArraySpec, Order, make_spec

_NUMBERS = NUMPY_SIZES | ML_DTYPES_SIZES
_FLOATS = frozenset(name for name in _NUMBERS if name.startswith(("float", "bfloat")))
_CAST_AT_ONCE = 1 << 20  # bytes, of the wider of the two dtypes


def is_float(dtype: WireDtype) -> bool:
    return dtype in _FLOATS


def float_name(dtype: Any) -> str:
    """The name in messages of a torch or numpy dtype of floats."""
    name: Any = str(dtype).removeprefix("torch.")
    if name not in _FLOATS:
        try:
            name = describe(np.dtype(dtype))
        except Exception:
            name = None
    if name not in _FLOATS:
        raise UsageError(
            f"dtype must be one of floats, such as torch.bfloat16, not {printable(repr(dtype), 60)}"
        )
    return str(name)


def why_no_cast(source: ArraySpec, target: ArraySpec) -> str | None:
    if not (_is_number(source.dtype) and _is_number(target.dtype)):
        return "only numbers can be cast"
    if _is_complex(source.dtype) and not _is_complex(target.dtype):
        return "a cast would drop the imaginary part"
    try:
        _cast(bytes(source.itemsize), source.dtype, target)
    except (TypeError, RuntimeError, DecodeError):
        return f"{target.kind} has no such cast"
    return None


def _is_number(dtype: WireDtype) -> bool:
    return dtype in _NUMBERS or (isinstance(dtype, str) and dtype[:2] in (">i", ">u", ">f", ">c"))


def _is_complex(dtype: WireDtype) -> bool:
    return "complex" in dtype or dtype[:2] == ">c"


def _cast(data: Bytes, source: WireDtype, target: ArraySpec) -> Bytes:
    """In the library that the result is for, since libraries round the edge cases differently."""
    if target.kind == "torch" and "torch" in sys.modules:
        from tensorpost.arrays import torch_backend

        if source in torch_backend.DTYPES and target.dtype in torch_backend.DTYPES:
            return torch_backend.cast(data, source, target.dtype)
    elements, dtype = np.frombuffer(data, to_numpy(source)), to_numpy(target.dtype)
    if not np.can_cast(elements.dtype, dtype, "unsafe"):  # ml_dtypes lacks some among its own
        elements = elements.astype(np.complex64 if _is_complex(source) else np.float32)
    with np.errstate(all="ignore"):
        return elements.astype(dtype).view("u1").data


class CastLeaf(Leaf):
    """An array as it would be in another dtype. Only what is being read exists."""

    __slots__ = ("_reader", "_source")
    most_at_once = 256 << 10  # each connection that reads it holds two pieces

    def __init__(self, source: Leaf, dtype: WireDtype, reader: ByteReader | None = None) -> None:
        self.spec = make_spec(source.spec.kind, dtype, source.spec.shape, source.spec.order)
        self.size, self.flags, self.value = self.spec.nbytes, source.flags, source.value
        self.key = source.key and (source.key, dtype)
        self._source, self._reader = source, reader or source

    def in_order(self, order: Order) -> ByteReader:
        return CastLeaf(self._source, self.spec.dtype, self._source.in_order(order))

    def view(self, offset: int, n: int) -> Bytes:
        if not n:
            return b""
        source, width = self._source.spec, self.spec.itemsize
        first, last = offset // width, -(-(offset + n) // width)
        data = self._reader.view(first * source.itemsize, (last - first) * source.itemsize)
        return _cast(data, source.dtype, self.spec)[offset - first * width :][:n]


class CastWriter(ByteWriter):
    """Takes the elements of `source`, and hands them on as those of `target`."""

    __slots__ = ("_source", "_target", "_writer")

    def __init__(self, source: ArraySpec, target: ArraySpec, writer: ByteWriter) -> None:
        super().__init__(writer.value, None)
        self._source, self._target, self._writer = source, target, writer

    def write(self, offset: int, data: Bytes) -> None:
        width = self._source.itemsize
        step = _CAST_AT_ONCE // max(width, self._target.itemsize) * width
        for start in range(0, len(data), step):
            piece = memoryview(data)[start : start + step]
            position = (offset + start) // width * self._target.itemsize
            self._writer.write(position, _cast(piece, self._source.dtype, self._target))

    def finish(self) -> None:
        self._writer.finish()
