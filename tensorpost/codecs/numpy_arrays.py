"""numpy's arrays, with those that hold objects or strings, and its array subclasses."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorpost.arrays.numpy_memory import Array, ArrayLeaf
from tensorpost.codecs.codec import Codec, check, constant
from tensorpost.codecs.parts import SIZES
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.shapes import ANY, Instance, ListOf, OneOf, Shape, shape_of
from tensorpost.wire.budget import reserve, spend
from tensorpost.wire.dtypes import Dtype
from tensorpost.wire.specs import is_shape

DTYPE = Instance(np.dtype)

_OBJECTS, _BYTES = ListOf(ANY), shape_of(bytes)
_Items = list[Any] | bytes


def _is_compact(dtype: Dtype) -> bool:
    """Whether memory stays in proportion to the items that a message really holds."""
    if dtype.names is None:
        return True
    return 0 < dtype.itemsize <= 16 * sum(_payload(dtype[name]) for name in dtype.names)


def _payload(dtype: Dtype) -> int:
    if dtype.subdtype is not None:
        return math.prod(dtype.shape) * _payload(dtype.base)
    if dtype.names is not None and dtype.hasobject:
        return sum(_payload(dtype[name]) for name in dtype.names)
    return dtype.itemsize


def _items(array: Array) -> _Items:
    if not array.dtype.hasobject:
        leaf = ArrayLeaf(array, None)
        return bytes(leaf.view(0, leaf.size))
    if array.dtype.names is not None:
        return [_items(array[name]) for name in array.dtype.names]
    items: list[object] = array.ravel().tolist()
    return items


def _itemized_data(array: Array) -> object:
    fortran = bool(array.flags.f_contiguous and not array.flags.c_contiguous)
    items = _items(array.T if fortran else array)
    return {"dtype": array.dtype, "shape": list(array.shape), "fortran": fortran, "flat": items}


def _check_itemized(dtype: Dtype, shape: list[int], fortran: bool, flat: _Items) -> None:
    # On the writer, `array[["id"]]` still claims to hold the objects of the fields that it lacks.
    check(bool(dtype.hasobject or dtype.names) and not dtype.subdtype, "its dtype holds no objects")
    check(_is_compact(dtype), "its records are empty or mostly gaps")
    check(is_shape(shape), "its shape is impossible")
    _check_items(dtype, math.prod(shape), flat)


def _check_items(dtype: Dtype, count: int, items: Any) -> None:
    """Check the part of the data whose shape follows from the dtype."""
    count *= math.prod(dtype.shape)
    dtype = dtype.base
    is_raw = not (dtype.hasobject or (dtype.names and type(items) is list))
    shape: Shape = _BYTES if is_raw else _OBJECTS
    shape.check(items)
    if is_raw:
        check(len(items) == count * dtype.itemsize, "a field has the wrong size")
    elif dtype.names is not None:
        check(len(items) == len(dtype.names), "its items do not fit its fields")
        spend(1024 * len(items))  # short lists are not charged, and shared ones could multiply
        for name, field in zip(dtype.names, items, strict=True):
            _check_items(dtype[name], count, field)
    else:
        check(len(items) == count, "its items do not fill its shape")
        if dtype.kind == "T":
            ListOf(OneOf(str, type(getattr(dtype, "na_object", "")))).check(items)


def _itemized(dtype: Dtype, shape: list[int], fortran: bool, flat: _Items) -> Array:
    if len(shape) == 1 and dtype.kind == "O":
        return np.fromiter(flat, dtype, len(flat))
    array = np.zeros(shape, dtype, "F" if fortran else "C")
    _fill((array.T if fortran else array).reshape(-1), flat)
    return array


def _fill(array: Array, items: Any) -> None:
    if type(items) is bytes:
        if items:
            array[...] = np.frombuffer(items, array.dtype).reshape(array.shape)
    elif array.dtype.names is not None:
        for name, field in zip(array.dtype.names, items, strict=True):
            _fill(array[name], field)
    elif array.dtype.kind == "O":
        array[...] = np.fromiter(items, object, len(items)).reshape(array.shape)
    else:
        array[...] = np.array(items, array.dtype).reshape(array.shape)


class ArrayDecomposer(Codec[Array]):
    """Plain data goes to the table. Objects and variable-width strings go item by item."""

    _is_array = True

    def __init__(self) -> None:
        super().__init__(
            "numpy",
            np.ndarray,
            {"dtype": DTYPE, "shape": SIZES, "fortran": bool, "flat": list},
            _itemized_data,
            _itemized,
            check=_check_itemized,
            advice="use numpy.lib.recfunctions.repack_fields",
            array_kind="numpy",
        )

    def decompose(self, value: Array) -> object:
        return Codec.decompose(self, value) if value.dtype.hasobject else ArrayLeaf(value)


ARRAYS = ArrayDecomposer()


def _viewed(cls: type[Array]) -> Codec[Array]:
    return Codec("numpy", cls, np.ndarray, np.asarray, lambda a: a.view(cls), array_kind="numpy")


def _masked_data(value: Any) -> object:
    mask = np.ma.getmask(value)
    fill = value._fill_value  # reading `fill_value` would store a default on the caller's array
    if fill is None and value.dtype.names is not None:
        fill = value.view().fill_value
    if mask is not np.ma.nomask and value.dtype.names is not None:
        # The mask of some of the fields has gaps where the others were.
        mask = mask.astype(np.ma.make_mask_descr(value.dtype), copy=False)
    return {
        "data": value.data,
        "mask": None if mask is np.ma.nomask else np.asarray(mask),
        "fill_value": None if fill is None else np.asarray(fill)[()],
        "hard": bool(value.hardmask),
    }


def _check_masked(data: Array, mask: Array | None, fill_value: Any, hard: bool) -> None:
    is_scalar = issubclass(type(fill_value), np.generic)
    if data.dtype.names is not None:
        # numpy would make these itself, at whatever size the dtype declares.
        check(mask is not None and is_scalar, "its records lack a mask or a fill value")
        check(type(fill_value) in (np.void, np.record), "its fill value is not a record")
        check(fill_value.itemsize * 64 >= data.itemsize, "its fill value is too small")
    elif data.dtype.kind != "O" and fill_value is not None:
        is_valid = type(fill_value) is str if data.dtype.kind == "T" else is_scalar
        check(is_valid, "its fill value is not a scalar")
    if mask is not None:
        check(mask.shape == data.shape, "its mask has another shape")
        check(mask.dtype == np.ma.make_mask_descr(data.dtype), "its mask is not boolean")


def _masked(data: Array, mask: Array | None, fill_value: object, hard: bool) -> Array:
    value: Any = np.ma.MaskedArray(data, np.ma.nomask if mask is None else mask, hard_mask=hard)
    if fill_value is not None:
        # Given to the constructor, numpy's own defaults would be cast: 999999 to an int8, say.
        value._fill_value = _fill_value(fill_value, data)
    masked: Array = value
    return masked


def _fill_value(fill: Any, data: Array) -> Array:
    if data.dtype.kind == "O":
        return np.fromiter([fill], object, 1).reshape(())
    fits = data.dtype.kind in "SU" and fill.itemsize <= data.itemsize <= data.nbytes
    holder = np.array(
        fill, data.dtype if data.dtype.kind == "T" or (fits and fill != "N/A") else None
    )
    reserve(holder.nbytes)
    return holder


DECOMPOSERS: list[Decomposer[Any]] = [
    ARRAYS,
    _viewed(np.matrix),
    _viewed(np.recarray),
    Codec(
        "numpy.ma",
        np.ma.MaskedArray,
        {
            "data": OneOf(np.ndarray, np.matrix, np.recarray, np.memmap),
            "mask": OneOf(np.ndarray, None),
            "fill_value": ANY,  # of an array of objects, it can be any object
            "hard": bool,
        },
        _masked_data,
        _masked,
        check=_check_masked,
        advice="send its .data and its .mask",
        array_kind="numpy",
    ),
    constant("numpy.ma", np.ma.masked, "masked"),
]
