"""Element types on the wire: a closed table of names, and descriptions of numpy's other dtypes."""

from __future__ import annotations

import re
import sys
from typing import Any

import numpy as np

from tensorpost.errors import DecodeError, EncodeError, printable
from tensorpost.wire.packing import malformed

WireDtype = str | tuple[Any, ...]
Dtype = np.dtype[Any]

if sys.byteorder != "little":  # pragma: no cover
    raise ImportError("tensorpost runs on little-endian machines only")


def _sized(**names_by_size: str) -> dict[str, int]:
    return {name: int(size[1:]) for size, names in names_by_size.items() for name in names.split()}


NUMPY_SIZES = _sized(
    b1="bool int8 uint8",
    b2="int16 uint16 float16",
    b4="int32 uint32 float32",
    b8="int64 uint64 float64 complex64",
    b16="complex128",
)
ML_DTYPES_SIZES = _sized(
    b1="float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 "
    "float8_e5m2fnuz float8_e5m3fnu float8_e8m0fnu float6_e2m3fn float6_e3m2fn float4_e2m1fn "
    "int1 int2 int4 uint1 uint2 uint4",
    b2="bfloat16",
    b4="complex32 bcomplex32",
)
_TORCH_ONLY_SIZES = _sized(
    b1="float4_e2m1fn_x2 bits8 bits1x8 bits2x4 bits4x2 int3 int5 int6 int7 uint3 uint5 uint6 uint7",
    b2="bits16",
)
SIZES = NUMPY_SIZES | ML_DTYPES_SIZES | _TORCH_ONLY_SIZES

_NUMPY = {name: np.dtype(name) for name in NUMPY_SIZES}
_NAMES = {dtype: name for name, dtype in _NUMPY.items()}
_TYPESTR = re.compile(
    r">(?:[iu][248]|f[248]|c8|c16)|\|[SV]\d{1,10}|[<>]U\d{1,9}|[<>][Mm]8(?:\[\d{0,10}[A-Za-z]{1,2}\])?"
)
_X87_BYTES = 10
_MAX_NESTING = 32


def _long_format() -> str:
    """`longdouble` means different bits on different machines."""
    return f"{np.finfo(np.longdouble).nmant}/{np.dtype(np.longdouble).itemsize}"


def describe(dtype: Dtype, nesting: int = 0) -> WireDtype:
    if dtype.metadata is not None:
        raise EncodeError("a dtype's metadata cannot travel; view the array as a dtype without it")
    if nesting > _MAX_NESTING:
        raise EncodeError(f"a dtype may nest {_MAX_NESTING} levels at most; flatten its fields")
    if dtype.fields is not None and dtype.kind == "V":
        fields = tuple(_describe_field(dtype, name, nesting) for name in dtype.names or ())
        return "record", fields, dtype.itemsize, dtype.isalignedstruct, dtype.type is np.record
    if dtype.subdtype is not None:
        return "subarray", describe(dtype.subdtype[0], nesting + 1), dtype.subdtype[1]
    if dtype.fields is None:
        if dtype.type.__module__ == "ml_dtypes" and dtype.type.__name__ in ML_DTYPES_SIZES:
            name = dtype.type.__name__
            return name if dtype.isnative else ("swapped", name)
        if dtype.isbuiltin != 2 and dtype.type.__module__ == "numpy":
            if dtype.kind == "O":
                return "object"
            if dtype.char in "gG":
                long = (dtype.type.__name__, _long_format())
                return long if dtype.isnative else ("swapped", long)
            if dtype in _NAMES:
                return _NAMES[dtype]
            if _TYPESTR.fullmatch(dtype.str):
                return dtype.str
    raise EncodeError(f"the dtype {printable(str(dtype))} cannot travel; convert it with astype()")


def _describe_field(record: Any, name: str, nesting: int) -> tuple[Any, ...]:
    dtype, offset, *title = record.fields[name]
    if title and type(title[0]) is not str:
        raise EncodeError("a field's title must be a str to travel")
    return name, describe(dtype, nesting + 1), offset, title[0] if title else None


def to_numpy(wire: Any) -> Dtype:
    """The dtype that a description stands for. It may hold objects: callers check."""
    if type(wire) is str and wire in _NUMPY:
        return _NUMPY[wire]
    try:
        dtype: Dtype = _build(wire, 0)
    except (TypeError, ValueError, OverflowError, IndexError):
        raise malformed("it describes an impossible dtype") from None
    return dtype


def _build(wire: Any, nesting: int) -> Any:
    if nesting > _MAX_NESTING + 1:
        raise ValueError
    if type(wire) is str:
        return _named(wire)
    match wire:
        case (
            "record",
            tuple(fields) | list(fields),
            int(itemsize),
            bool(aligned),
            bool(is_record),
        ):
            return _record(fields, itemsize, aligned, is_record, nesting)
        case ("subarray", base, tuple(shape) | list(shape)):
            return np.dtype((_build(base, nesting + 1), tuple(shape)))
        case ("swapped", base):
            return _build(base, nesting + 1).newbyteorder(">")
        case ("longdouble" | "clongdouble" as name, str(bits)):
            if bits != _long_format():
                raise DecodeError(
                    f"this machine's {name} has another format than the sender's; send float64"
                )
            return np.dtype(name)
    raise ValueError


def _named(name: str) -> Any:
    if name in _NUMPY or name == "object" or _TYPESTR.fullmatch(name):
        dtype = np.dtype(name)
        if dtype.itemsize < 0 or (dtype.kind in "Mm" and np.datetime_data(dtype)[1] < 1):
            raise ValueError
        return dtype
    if name in ML_DTYPES_SIZES:
        import ml_dtypes

        if hasattr(ml_dtypes, name):
            return np.dtype(getattr(ml_dtypes, name))
    if name in SIZES:
        raise DecodeError(f"numpy, with this ml_dtypes, has no {name}; decode it as a tensor")
    raise DecodeError(f"the dtype {printable(name, 40)!r} is unknown; upgrade tensorpost")


def _record(fields: Any, itemsize: int, aligned: bool, is_record: bool, nesting: int) -> Dtype:
    spec: Any = {"names": [], "formats": [], "offsets": [], "titles": [], "itemsize": itemsize}
    for name, wire, offset, title in fields:
        dtype = _build(wire, nesting + 1)
        if not (title is None or type(title) is str) or offset + dtype.itemsize > itemsize:
            raise ValueError
        spec["names"].append(name)
        spec["formats"].append(dtype)
        spec["offsets"].append(offset)
        spec["titles"].append(title)
    record: Dtype = np.dtype(spec, align=aligned)
    return np.dtype((np.record, record)) if is_record else record


def item_size(wire: Any) -> int:
    if type(wire) is str and wire in SIZES:
        return SIZES[wire]
    dtype = to_numpy(wire)
    if dtype.hasobject or dtype.subdtype is not None:
        raise malformed("an array's dtype is not plain data")
    return dtype.itemsize


def show_dtype(wire: WireDtype) -> str:
    if isinstance(wire, str):
        return wire
    try:
        return printable(str(to_numpy(wire)))
    except DecodeError:
        return printable(str(wire[0]))


def meaningful_bytes(dtype: Dtype) -> np.ndarray[Any, Any] | None:
    """A mask over one element that is 0 on padding, or None if there is no padding."""
    if dtype.fields is not None:
        mask = np.zeros(dtype.itemsize, np.uint8)
        for field, offset, *_ in dtype.fields.values():
            inner = meaningful_bytes(field)
            mask[offset : offset + field.itemsize] |= 255 if inner is None else inner
        return None if mask.all() else mask
    if dtype.subdtype is not None:
        inner = meaningful_bytes(dtype.base)
        return None if inner is None else np.tile(inner, dtype.itemsize // len(inner))
    if dtype.char in "gG" and dtype.isbuiltin != 2 and np.finfo(np.longdouble).nmant == 63:
        mask = np.zeros(np.dtype(np.longdouble).itemsize, np.uint8)
        mask[:_X87_BYTES] = 255
        return np.tile(mask if dtype.isnative else mask[::-1], dtype.itemsize // len(mask))
    return None
