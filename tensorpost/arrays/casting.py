"""Casts between dtypes, a piece at a time: `dtype=` on the way out, and `cast=` on the way in."""

from __future__ import annotations

import contextlib
import sys
from functools import cache

import numpy as np

from tensorpost.arrays.leaves import Leaf, UnreadableError
from tensorpost.buffers.access import ByteReader, ByteWriter
from tensorpost.buffers.memory import Bytes, scratch
from tensorpost.errors import DecodeError, Path, UsageError, brief, show_error
from tensorpost.wire.dtypes import (
    ML_DTYPES_SIZES,
    NUMPY_SIZES,
    WireDtype,
    describe,
    item_size,
    to_numpy,
)
from tensorpost.wire.specs import ArraySpec, Order, make_spec

_NUMBERS = NUMPY_SIZES | ML_DTYPES_SIZES
_FLOATS = frozenset(name for name in _NUMBERS if name.startswith(("float", "bfloat")))
_CAST_AT_ONCE = 1 << 20  # bytes, of the wider of the two dtypes


def is_float(dtype: WireDtype) -> bool:
    return dtype in _FLOATS


def is_function(dtype: object) -> bool:
    """Whether `dtype=` is a function of names. A class such as `np.float16` is callable too."""
    return callable(dtype) and not isinstance(dtype, type)


def float_name(dtype: object) -> str | None:
    """The format's name for a torch or numpy dtype of floats, or None for anything else."""
    name: WireDtype = str(dtype).removeprefix("torch.")
    if name not in _FLOATS and dtype is not None:
        with contextlib.suppress(Exception):
            name = describe(np.dtype(dtype))  # type: ignore[call-overload]
    return str(name) if name in _FLOATS else None


def dtype_for(dtype: object, path: Path, spec: ArraySpec) -> WireDtype:
    """The dtype in which the array at `path` is written under the option `dtype=`.

    An optimizer counts its steps in a float with no axes. In bfloat16, 256 + 1 is 256, so that
    count is never cast. The last part of a flattened key, such as `state.0.step`, counts as a key.
    """
    if dtype is None or spec.dtype not in _FLOATS:
        return spec.dtype
    if not spec.shape and dotted(path).rpartition(".")[2] == "step":
        return spec.dtype
    if callable(dtype) and is_function(dtype):
        name = dotted(path)
        try:
            dtype = dtype(name)
        except Exception as error:
            raise UsageError(f"dtype= raised {show_error(error)} for {brief(name)}") from error
        if dtype is None:
            return spec.dtype
    if (found := float_name(dtype)) is None:
        raise UsageError(
            f"dtype= must give None or a dtype of floats, such as torch.bfloat16, "
            f"and gave {brief(dtype)} for {brief(dotted(path))}"
        )
    return found


def _step_text(step: object) -> str:
    try:
        return ".".join(map(_step_text, step)) if type(step) is tuple else str(step)
    except ValueError:  # an int with too many digits to print
        return "key"


def dotted(path: Path) -> str:
    """The name of the array at a path: its steps, joined by dots."""
    try:
        text = ".".join(path)
    except TypeError:
        text = ".".join(map(_step_text, path))
    if not text.isascii():  # JSON has no lone surrogates
        text = text.encode(errors="backslashreplace").decode()
    return text if path else "value"


def why_no_cast(source: ArraySpec, target: ArraySpec) -> str | None:
    if not (_is_number(source.dtype) and _is_number(target.dtype)):
        return "only numbers can be cast"
    if _is_complex(source.dtype) and not _is_complex(target.dtype):
        return "a cast would drop the imaginary part"
    if not _has_cast(source.dtype, target.kind, target.dtype):
        return f"{target.kind} has no such cast"
    return None


@cache
def _has_cast(source: WireDtype, kind: str, target: WireDtype) -> bool:
    try:
        _cast(bytes(item_size(source)), source, make_spec(kind, target, ()))
    except (TypeError, RuntimeError, DecodeError):
        return False
    return True


def _is_number(dtype: WireDtype) -> bool:
    return dtype in _NUMBERS or (isinstance(dtype, str) and dtype[:2] in (">i", ">u", ">f", ">c"))


def _is_complex(dtype: WireDtype) -> bool:
    return "complex" in dtype or dtype[:2] == ">c"


def _cast(
    data: Bytes, source: WireDtype, target: ArraySpec, result: memoryview | None = None
) -> Bytes:
    """Cast into `result`, or into new memory.

    The library that the result is for does it, since libraries round edge cases differently.
    """
    if target.kind == "torch" and "torch" in sys.modules:
        from tensorpost.arrays import torch_backend

        if source in torch_backend.DTYPES and target.dtype in torch_backend.DTYPES:
            return torch_backend.cast(data, str(source), str(target.dtype), result)
    elements, dtype = np.frombuffer(data, to_numpy(source)), to_numpy(target.dtype)
    if not np.can_cast(elements.dtype, dtype, "unsafe"):  # ml_dtypes lacks some among its own
        elements = elements.astype(np.complex64 if _is_complex(source) else np.float32)
    if result is None:
        result = scratch(elements.size * dtype.itemsize)
    with np.errstate(all="ignore"):
        np.copyto(np.frombuffer(result, dtype), elements, "unsafe")
    return result


class CastLeaf(Leaf):
    """An array as it would be in another dtype. Each read casts only the elements it asks for."""

    __slots__ = ("_reader", "source")
    most_at_once = 256 << 10  # each connection that reads it holds two pieces

    def __init__(self, source: Leaf, dtype: WireDtype, reader: ByteReader | None = None) -> None:
        self.spec = make_spec(source.spec.kind, dtype, source.spec.shape, source.spec.order)
        self.size, self.flags, self.value = self.spec.nbytes, source.flags, source.value
        self.key = source.key and (source.key, dtype)
        self.source, self._reader = source, reader or source

    def in_order(self, order: Order) -> ByteReader:
        return CastLeaf(self.source, self.spec.dtype, self.source.in_order(order))

    def view(self, offset: int, n: int) -> Bytes:
        if not n:
            return b""
        source, width = self.source.spec, self.spec.itemsize
        first, last = offset // width, -(-(offset + n) // width)
        try:
            data = self._reader.view(first * source.itemsize, (last - first) * source.itemsize)
        except UnreadableError as error:
            error.leaf = self  # the encoder knows the path of this leaf, and not of its source
            raise
        return _cast(data, source.dtype, self.spec)[offset - first * width :][:n]


class CastWriter(ByteWriter):
    """Takes the elements of `source`, and hands them on as those of `target`."""

    __slots__ = ("_source", "_target", "_writer")

    def __init__(self, source: ArraySpec, target: ArraySpec, writer: ByteWriter) -> None:
        super().__init__(writer.value, None)
        self._source, self._target, self._writer = source, target, writer

    def write(self, offset: int, data: Bytes) -> None:
        source, target, memory = self._source, self._target, self._writer.memory
        count, first = len(data) // source.itemsize, offset // source.itemsize
        if memory is not None and count:
            place = memory[first * target.itemsize : (first + count) * target.itemsize]
            _cast(data, source.dtype, target, place)
            return
        step = _CAST_AT_ONCE // max(source.itemsize, target.itemsize)
        for at in range(0, count, step):
            piece = memoryview(data)[at * source.itemsize : (at + step) * source.itemsize]
            self._writer.write((first + at) * target.itemsize, _cast(piece, source.dtype, target))

    def finish(self) -> None:
        self._writer.finish()
