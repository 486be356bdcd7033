"""numpy's scalars and dtype objects."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorpost.arrays.numpy_memory import ArrayLeaf
from tensorpost.codecs.numpy_arrays import ArrayDecomposer
from tensorpost.codecs.simple import Simple, check, exactly
from tensorpost.errors import EncodeError
from tensorpost.registry.decomposer import Decomposer
from tensorpost.wire.dtypes import NUMPY_SIZES, Dtype, describe, to_numpy

_MISSING_TYPES = (type(None), float, np.float64, str)
_SCALAR: Any = np.int8().__reduce__()[0]  # how numpy itself makes a scalar from its bytes


class FixedScalar(Decomposer[Any]):
    """A scalar whose type says all about its dtype: its data is its bytes."""

    exact = True

    def __init__(self, cls: Any, name: str) -> None:
        self.name, self._cls, self._dtype = name, cls, np.dtype(cls)
        self._size = self._dtype.itemsize

    def supported_type(self) -> Any:
        return self._cls

    def decompose(self, value: Any) -> bytes:
        data: bytes = np.asarray(value).tobytes()
        return data

    def recompose(self, data: Any) -> Any:
        if type(data) is not bytes or len(data) != self._size:
            check(len(exactly(bytes, data)) == self._size, "it has the wrong size")
        return _SCALAR(self._dtype, data)


def _described_scalar(cls: type, name: str) -> Simple:
    """A scalar that needs its dtype beside its bytes: a unit, fields, or a machine's format."""

    def decompose(value: Any) -> Any:
        array = np.asarray(value)
        if array.dtype.hasobject:
            return ArrayDecomposer().decompose(array)
        return [value.dtype, bytes(ArrayLeaf(array).view(0, value.itemsize))]

    def recompose(data: Any) -> Any:
        if type(data) is dict:
            value = ArrayDecomposer().recompose(data)[()]
        else:
            dtype, raw = exactly(list, data)
            check(isinstance(dtype, np.dtype) and not dtype.hasobject, "its dtype is not plain")
            check(len(exactly(bytes, raw)) == dtype.itemsize, "it has the wrong size")
            value = np.ndarray((), dtype, bytearray(raw))[()]
        return exactly(cls, value)

    return Simple(cls, name, decompose, recompose)


def _dtype_data(dtype: Any) -> Any:
    if dtype.kind != "T":
        return describe(dtype)
    if type(getattr(dtype, "na_object", None)) not in _MISSING_TYPES:
        raise EncodeError(
            "a StringDType's na_object must be None, a float or a str; use one of those"
        )
    return {key: getattr(dtype, key) for key in ("coerce", "na_object") if hasattr(dtype, key)}


def _dtype(data: Any) -> Dtype:
    if type(data) is not dict:
        return to_numpy(data)
    strings = getattr(np.dtypes, "StringDType", None)
    check(strings, "StringDType needs numpy 2; upgrade numpy")
    check(type(data.get("na_object")) in _MISSING_TYPES, "its na_object is of the wrong type")
    dtype: Dtype = strings(**data)  # type: ignore[misc]
    return dtype


_SIZED = {np.dtype(name).type: name for name in NUMPY_SIZES}
# Two C types can have one size, and then each has a scalar type of its own.
_TWINS = {np.dtype(char).type for char in "ilqILQ"} - set(_SIZED)

DECOMPOSERS = [
    *(FixedScalar(cls, f"numpy.{name}") for cls, name in _SIZED.items()),
    *(FixedScalar(cls, f"numpy.{cls.__name__}") for cls in _TWINS),
    *(
        _described_scalar(getattr(np, name), f"numpy.{name}")
        for name in ("longdouble", "clongdouble", "datetime64", "timedelta64", "void", "record")
    ),
    # Through the base types' methods, which keep trailing NULs.
    Simple(np.str_, "numpy.str_", lambda v: "".join(v), lambda d: np.str_(exactly(str, d))),
    Simple(
        np.bytes_, "numpy.bytes_", lambda v: bytes(iter(v)), lambda d: np.bytes_(exactly(bytes, d))
    ),
    Simple(np.dtype, "numpy.dtype", _dtype_data, _dtype, subclasses=True),
]
