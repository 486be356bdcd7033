"""numpy's arrays, with those that hold objects or strings, and its array subclasses."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorpost.arrays.numpy_memory import Array, ArrayLeaf
from tensorpost.codecs.simple import Simple, check, exactly, list_of
from tensorpost.errors import EncodeError
from tensorpost.registry.decomposer import Decomposer
from tensorpost.wire.dtypes import Dtype
from tensorpost.wire.scans import copied, follow
from tensorpost.wire.specs import is_shape


class ArrayDecomposer(Decomposer[Array]):
    """Plain data goes to the table. Objects and variable-width strings go item by item."""

    name = "numpy.ndarray"
    exact = stores_data = True

    def supported_type(self) -> type[Array]:
        return np.ndarray

    def decompose(self, value: Array) -> Any:
        if not value.dtype.hasobject:
            return ArrayLeaf(value)
        if not _is_compact(value.dtype):
            raise EncodeError(
                "its records are empty or mostly gaps; use numpy.lib.recfunctions.repack_fields"
            )
        fortran = bool(value.flags.f_contiguous and not value.flags.c_contiguous)
        items = _items(value.T if fortran else value)
        return {"dtype": value.dtype, "shape": list(value.shape), "fortran": fortran, "flat": items}

    def recompose(self, data: Any) -> Array:
        follow([data["dtype"], data["shape"]])
        dtype, shape, items = data["dtype"], list_of(int, data["shape"]), data["flat"]
        check(isinstance(dtype, np.dtype) and dtype.hasobject, "its dtype holds no objects")
        check(dtype.subdtype is None and _is_compact(dtype), "its dtype is impossible")
        check(is_shape(shape), "its shape is impossible")
        _check_items(dtype, math.prod(shape), items)
        fortran = exactly(bool, data["fortran"])
        array = np.zeros(shape, dtype, "F" if fortran else "C")
        _fill((array.T if fortran else array).reshape(-1), items)
        return array


def _is_compact(dtype: Dtype) -> bool:
    """Whether memory stays in proportion to the items that a message really holds."""
    return 0 < dtype.itemsize <= 16 * _payload(dtype)


def _payload(dtype: Dtype) -> int:
    if dtype.subdtype is not None:
        return math.prod(dtype.shape) * _payload(dtype.base)
    if dtype.names is not None and dtype.hasobject:
        return sum(_payload(dtype[name]) for name in dtype.names)
    return dtype.itemsize


def _items(array: Array) -> Any:
    if not array.dtype.hasobject:
        leaf = ArrayLeaf(array, None)
        return bytes(leaf.view(0, leaf.size))
    if array.dtype.names is not None:
        return [_items(array[name]) for name in array.dtype.names]
    return list(array.flat)


def _check_items(dtype: Dtype, count: int, items: Any) -> None:
    count *= math.prod(dtype.shape)
    dtype = dtype.base
    copied(items)
    if not dtype.hasobject:
        check(len(exactly(bytes, items)) == count * dtype.itemsize, "a field has the wrong size")
    elif dtype.names is None:
        check(len(exactly(list, items)) == count, "its items do not fill its shape")
        if dtype.kind == "T":
            missing = type(getattr(dtype, "na_object", ""))
            check(all(type(item) in (str, missing) for item in items), "an item is not a string")
            copied(*items)
    else:
        for name, field in zip(dtype.names, exactly(list, items), strict=True):
            _check_items(dtype[name], count, field)


def _fill(array: Array, items: Any) -> None:
    if not array.dtype.hasobject:
        if items:
            array[...] = np.frombuffer(items, array.dtype).reshape(array.shape)
    elif array.dtype.names is not None:
        for name, field in zip(array.dtype.names, items, strict=True):
            _fill(array[name], field)
    elif array.dtype.kind == "O":
        array[...] = np.fromiter(items, object, len(items)).reshape(array.shape)
    else:
        array[...] = np.array(items, array.dtype).reshape(array.shape)


def _viewed(cls: type[Array], name: str) -> Simple:
    return Simple(cls, name, np.asarray, lambda data: exactly(np.ndarray, data).view(cls))


def _masked_parts(value: Any) -> Any:
    mask = np.ma.getmask(value)
    fill = value._fill_value  # reading `fill_value` would store a default on the caller's array
    if fill is None and value.dtype.names is not None:
        fill = value.view().fill_value
    return {
        "data": value.data,
        "mask": None if mask is np.ma.nomask else np.asarray(mask),
        "fill_value": None if fill is None else np.asarray(fill)[()],
        "hard": bool(value.hardmask),
    }


def _masked(parts: Any) -> Any:
    data, mask, fill = parts["data"], parts["mask"], parts["fill_value"]
    check(type(data) in (np.ndarray, np.matrix, np.recarray), "its data is not an array")
    if data.dtype.names is not None:
        # numpy would make these itself, at whatever size the dtype declares.
        check(mask is not None and fill is not None, "its records lack a mask or a fill value")
        check(isinstance(fill, np.void), "its fill value is not a record")
        check(fill.itemsize * 64 >= data.itemsize, "its fill value is too small")
    if mask is not None:
        check(exactly(np.ndarray, mask).shape == data.shape, "its mask has another shape")
        check(mask.dtype == np.ma.make_mask_descr(data.dtype), "its mask is not boolean")
    masked: Any = np.ma.MaskedArray
    value = masked(data, np.ma.nomask if mask is None else mask, hard_mask=bool(parts["hard"]))
    if fill is not None:
        # Given to the constructor, numpy's own defaults would be cast: 999999 to an int8, say.
        value._fill_value = _fill_value(fill, data)
    return value


def _fill_value(fill: Any, data: Array) -> Array:
    if data.dtype.kind in "OT":
        holder = np.empty((), object)
        holder[()] = fill
        return holder if data.dtype.kind == "O" else np.asarray(exactly(str, fill), data.dtype)
    check(isinstance(fill, np.generic), "its fill value is not a scalar")
    if data.dtype.kind in "SU" and fill.itemsize <= data.itemsize <= data.nbytes and fill != "N/A":
        return np.array(fill, data.dtype)
    return np.array(fill)


DECOMPOSERS: list[Decomposer[Any]] = [
    ArrayDecomposer(),
    _viewed(np.matrix, "numpy.matrix"),
    _viewed(np.recarray, "numpy.recarray"),
    Simple(np.ma.MaskedArray, "numpy.ma.MaskedArray", _masked_parts, _masked),
    Simple(type(np.ma.masked), "numpy.ma.masked", lambda _: None, lambda _: np.ma.masked),
]
for _decomposer in DECOMPOSERS:
    _decomposer.array_kind = "numpy"
