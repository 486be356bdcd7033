"""numpy's scalars and dtype objects."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from tensorpost.codecs.codec import Codec, check
from tensorpost.codecs.numpy_arrays import ARRAYS, DTYPE
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.shapes import Maybe, Nested, OneOf, shape_of
from tensorpost.wire.columns import Column, all_are, rows_of
from tensorpost.wire.dtypes import NUMPY_SIZES, Dtype, describe, meaningful_bytes, to_numpy

_SCALAR: Any = np.int8().__reduce__()[0]  # how numpy itself makes a scalar from its bytes


@lru_cache(16)
def _padding_mask(dtype: Dtype) -> int | None:
    """Return an int whose bits are clear where an element has padding, which may hold anything."""
    mask = meaningful_bytes(dtype)
    return None if mask is None else int.from_bytes(mask.tobytes(), "little")


class FixedScalar(Decomposer[np.generic]):
    """The codec of a scalar whose type says all about its dtype. Its data is its bytes."""

    exact = _by_value = True
    _shape = shape_of(bytes)

    def __init__(self, cls: type[np.generic], name: str) -> None:
        self.name, self._cls, self._dtype = name, cls, np.dtype(cls)
        self._size = self._dtype.itemsize

    def supported_type(self) -> type[np.generic]:
        return self._cls

    def decompose(self, value: np.generic) -> bytes:
        return np.asarray(value).tobytes()

    def recompose(self, data: bytes) -> np.generic:
        check(len(data) == self._size, "it has the wrong size")
        value: np.generic = _SCALAR(self._dtype, data)
        return value

    def _decompose_many(self, values: list[np.generic]) -> list[Column]:
        # As opaque elements, which `tolist` gives as bytes with their trailing zeros.
        return [np.array(values, self._dtype).view(f"V{self._size}").tolist()]

    def _recompose_many(self, columns: list[Column]) -> list[np.generic] | None:
        rows = rows_of(columns[0])
        if not all_are(rows, bytes) or set(map(len, rows)) != {self._size}:
            return None
        return list(np.frombuffer(b"".join(rows), self._dtype))


def _described_scalar(name: str) -> Codec[np.generic]:
    """A scalar that needs its dtype beside its bytes: a unit, fields, or a machine's format."""
    cls = getattr(np, name)

    def decompose(value: np.generic) -> object:
        array = np.asarray(value)
        if array.dtype.hasobject:
            return ARRAYS.decompose(array)
        raw, mask = array.tobytes(), _padding_mask(array.dtype)
        if mask is not None:
            raw = (int.from_bytes(raw, "little") & mask).to_bytes(len(raw), "little")
        return [value.dtype, raw]

    def recompose(data: tuple[Dtype, bytes] | dict[str, object]) -> Any:
        if isinstance(data, dict):
            array = ARRAYS.recompose(data)
        else:
            dtype, raw = data
            check(not dtype.hasobject and len(raw) == dtype.itemsize, "it has the wrong size")
            array = np.ndarray((), dtype, bytearray(raw))
        value: Any = array[()]
        check(type(value) is cls, "its dtype is that of another type")
        return value

    is_record = name in ("void", "record")  # which can be written to, and so has identity
    shape = OneOf([DTYPE, bytes], ARRAYS._shape)
    return Codec("numpy", cls, shape, decompose, recompose, name=name, by_value=not is_record)


def _dtype_data(dtype: Dtype) -> object:
    if dtype.kind != "T":
        return describe(dtype)
    return {key: getattr(dtype, key) for key in ("coerce", "na_object") if hasattr(dtype, key)}


def _dtype(data: object) -> Dtype:
    if type(data) is not dict:
        return to_numpy(data)
    check(hasattr(np.dtypes, "StringDType"), "StringDType needs numpy 2; upgrade numpy")
    return np.dtypes.StringDType(**data)


_DESCRIPTION = Nested(OneOf(str, int, bool, None))
_STRINGS = {"coerce": bool, "na_object": Maybe(OneOf(None, float, np.float64, str))}
_SIZED = {np.dtype(name).type: name for name in NUMPY_SIZES}
# Two C types can have one size, and then each has a scalar type of its own.
_TWINS = {np.dtype(char).type for char in "ilqILQ"} - set(_SIZED)
_DESCRIBED = "longdouble", "clongdouble", "datetime64", "timedelta64", "void", "record"

DECOMPOSERS = [
    *(FixedScalar(cls, f"numpy.{name}") for cls, name in _SIZED.items()),
    *(FixedScalar(cls, f"numpy.{cls.__name__}") for cls in _TWINS),
    *map(_described_scalar, _DESCRIBED),
    # These go through the base types' methods, which keep trailing NULs.
    Codec("numpy", np.str_, str, str.__str__, np.str_, by_value=True),
    Codec(
        "numpy", np.bytes_, bytes, lambda v: bytes.__getnewargs__(v)[0], np.bytes_, by_value=True
    ),
    Codec(
        "numpy",
        np.dtype,
        OneOf(str, _STRINGS, _DESCRIPTION),
        _dtype_data,
        _dtype,
        advice="a StringDType's na_object must be None, a float or a str, so use one of those",
        subclasses=True,
    ),
]
