"""numpy's pickled arrays and scalars. An array's bytes stay in the file until they are wanted."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tensorpost.checkpoint.foreign.files import MemoryFile, whole
from tensorpost.checkpoint.foreign.nodes import FileArray, Reduction, container, typed
from tensorpost.checkpoint.foreign.records import (
    Call,
    Name,
    content,
    exactly,
    extent_of,
    fields,
    integers,
    sequence,
    shape_of,
    spend,
)
from tensorpost.checkpoint.foreign.reductions.cells import cell
from tensorpost.checkpoint.foreign.reductions.numpy_dtypes import STRINGS, description, dtype_of
from tensorpost.wire.dtypes import Dtype, describe
from tensorpost.wire.specs import Order, Shape, make_spec

_PLAIN_CLASSES = ("numpy.ndarray", "numpy.memmap")  # a map's file is not there any more
_VIEWED_CLASSES = ("numpy.matrix", "numpy.recarray")
_SCALARS_WITH_A_DTYPE = "gGMmV"


def _parts(part: object) -> tuple[Shape, object, Order, object]:
    """The shape, the dtype, the order of the axes and the data, in any protocol's spelling."""
    match part:
        case Call("numpy._frombuffer", (data, dtype, sizes, "K", axes)):
            # The sizes are those of the memory, and `axes` says where each axis went.
            stored, places = shape_of(sizes), integers(axes)
            if sorted(places) != list(range(len(stored))):
                raise ValueError("its axes are not a permutation")
            order = tuple(places.index(axis) for axis in range(len(stored)))
            return tuple(stored[place] for place in places), dtype, order, data
        case Call("numpy._frombuffer", (data, dtype, sizes, "C" | "F" as letter)):
            is_fortran: object = letter == "F"
        case Call("numpy._reconstruct", _, (*version, sizes, dtype, is_fortran, data)) if (
            len(version) < 2
        ):
            pass
        case _:
            raise ValueError("it is no array, or its class pickles a state of its own")
    shape = shape_of(sizes)
    is_reversed = is_fortran and len(shape) > 1
    return shape, dtype, tuple(reversed(range(len(shape)))) if is_reversed else None, data


def _over(data: object, dtype: Dtype, shape: Shape, order: Order) -> FileArray:
    spec, extent = make_spec("numpy", describe(dtype), shape, order), extent_of(data)
    if extent.size != spec.nbytes:
        raise ValueError("its data does not fill its shape")
    strides = tuple(stride * spec.itemsize for stride in spec.strides())
    return FileArray("numpy", spec.dtype, shape, strides, extent)


def file_array(part: object) -> FileArray:
    """A pickled array of plain data."""
    shape, dtype, order, data = _parts(part)
    return _over(data, dtype_of(dtype), shape, order)


def dtype_part(part: object) -> object:
    """The record of an array's dtype."""
    return _parts(part)[1]


def array_dtype(part: object) -> Dtype:
    return dtype_of(dtype_part(part))


def ticks(part: object) -> FileArray:
    """An array of times, as the integers that it stores."""
    array = file_array(part)
    if array_dtype(part).kind not in "Mmi" or not array_dtype(part).isnative:
        raise ValueError("its values are not times")
    return replace(array, dtype="int64")


def objects(part: object) -> list[object]:
    """The items of an array of objects, in C order."""
    return list(sequence(_parts(part)[3]))


def in_memory(array: NDArray[np.generic]) -> FileArray:
    """An array that the translation has computed."""
    return _over(whole(MemoryFile(array.tobytes())), array.dtype, array.shape, None)


def read_array(part: object) -> NDArray[np.generic]:
    """The values of a small array of plain data."""
    array = file_array(part)
    return np.ndarray(array.shape, array_dtype(part), content(array.storage), 0, array.strides)


def number(part: object) -> object:
    """A Python number in place of one of numpy's. Anything else is returned as it is."""
    match part:
        case Call("numpy.scalar", (dtype, data)) if dtype_of(dtype).kind in "biufc":
            return np.frombuffer(content(data), dtype_of(dtype)).item()
        case Call("builtins.complex", (float(real), float(imaginary))):
            return complex(real, imaginary)
    return part


def _column(dtype: Dtype, items: list[object]) -> object:
    """The items of one field, as the codec of arrays with objects takes them."""
    spend(len(items))
    if dtype.subdtype is not None:
        if dtype.hasobject:
            return _column(dtype.base, [item for row in items for item in objects(row)])
        return b"".join(read_array(row).tobytes() for row in items)
    if dtype.names is not None and dtype.hasobject:
        rows = [sequence(row) for row in items]
        names = enumerate(dtype.names)
        return [_column(dtype[name], [row[place] for row in rows]) for place, name in names]
    if dtype.hasobject:
        return items
    spend(len(items) * dtype.itemsize // 64)
    column = np.zeros(len(items), dtype)
    for place, item in enumerate(items):
        column[place] = cell(item, _OF_CELLS)
    return column.tobytes()


def _plain_array(shape: Shape, dtype: object, order: Order, data: object) -> object:
    if not dtype_of(dtype).hasobject:
        return _over(data, dtype_of(dtype), shape, order)
    return typed("numpy.ndarray", _itemized(shape, dtype, order, data))


def _itemized(shape: Shape, dtype: object, order: Order, data: object) -> dict[str, object]:
    """The data that the codec of arrays with objects reads."""
    items = list(sequence(data))
    if len(items) != math.prod(shape):
        raise ValueError("its items do not fill its shape")
    if order is not None:  # pickle lists the items in C order, and the codec as they lie
        items = [items[place] for place in np.arange(len(items)).reshape(shape).T.flat]
    flat = _column(dtype_of(dtype), items)
    return {"dtype": dtype, "shape": list(shape), "fortran": order is not None, "flat": flat}


def _of_class(cls: object, array: object) -> object:
    name = exactly(Name, cls)
    if name.key in _PLAIN_CLASSES:
        return array
    if name.key in _VIEWED_CLASSES:
        return typed(name.key, array)
    return container(name.text, {"data": array}, None)  # a subclass, which must be registered


def _reconstructed(call: Call) -> object:
    """A subclass may add to the five items of numpy's own state."""
    cls, state = call.arguments[0], sequence(call.state)
    if len(state) <= 5 or exactly(Name, cls).key in (*_PLAIN_CLASSES, *_VIEWED_CLASSES):
        return _of_class(cls, _plain_array(*_parts(call)))
    array = _plain_array(*_parts(Call(call.key, (), tuple(state[:5]))))
    return container(exactly(Name, cls).text, {"data": array}, {"after": list(state[5:])})


def _masked(call: Call) -> object:
    cls, base, *_ = call.arguments
    if exactly(Name, cls).key != "numpy.MaskedArray":
        raise ValueError("it is a subclass of MaskedArray")
    _, sizes, dtype, is_fortran, data, mask, fill = sequence(call.state)
    shape, _, order, _ = _parts(Call("numpy._reconstruct", (), (sizes, dtype, is_fortran, data)))
    mask_dtype = np.ma.make_mask_descr(dtype_of(dtype))
    if fill is not None:  # a 0-d array, where the codec takes its scalar
        _, fill_dtype, _, held = _parts(fill)
        if dtype_of(fill_dtype).kind == "O":
            fill = sequence(held)[0]
        else:
            is_itemized = dtype_of(fill_dtype).hasobject
            fill = Call("numpy.scalar", (fill_dtype, fill if is_itemized else held))
    elif mask_dtype.names is not None:  # the codec of masked records wants their default too
        spend(dtype_of(dtype).itemsize)
        fill = np.ma.default_fill_value(dtype_of(dtype))[()]
    parts = {
        "data": _of_class(base, _plain_array(shape, dtype, order, data)),
        "mask": _over(mask, mask_dtype, shape, order),
        "fill_value": fill,
        "hard": False,
    }
    return typed("numpy.ma.MaskedArray", parts)


def _scalar(call: Call) -> object:
    described, data = call.arguments
    dtype = dtype_of(described)
    name = dtype.type.__name__
    if dtype.hasobject:  # a record, which comes as an array with no axes
        return typed(f"numpy.{name}", _itemized(*_parts(data)))
    raw = content(data)
    if dtype.kind == "U":
        return typed("numpy.str_", raw.decode("utf-32-le", "surrogatepass"))
    if dtype.kind == "S":
        return typed("numpy.bytes_", raw)
    if dtype.type.__module__ == "ml_dtypes":
        return typed(f"ml_dtypes.{name}", raw)
    if dtype.char in _SCALARS_WITH_A_DTYPE:
        return typed(f"numpy.{name}", [described, raw])
    return typed(f"numpy.{describe(dtype)}", raw)


def _dtype(call: Call) -> object:
    dtype_of(call)
    return typed("numpy.dtype", description(call))


def _strings(call: Call) -> object:
    coerce, *missing = call.arguments
    return typed(
        "numpy.dtype", dict(zip(("coerce", "na_object"), (bool(coerce), *missing), strict=False))
    )


def _axis_error(call: Call) -> object:
    """It keeps its arguments in slots, which its pickle leaves to `__init__`."""
    axis, ndim, prefix = (*call.arguments, None, None)[:3]
    is_text = ndim is None and prefix is None
    slots = (axis, None, None) if is_text else (prefix, axis, ndim)
    attributes = fields(call.state)
    extra = {
        "args": list(sequence(call.arguments)),
        "fields": dict(zip(("_msg", "axis", "ndim"), slots, strict=True)),
        "notes": attributes.pop("__notes__", None),
        "cause": None,
        "context": None,
        "suppress_context": False,
    }
    return container("tensorpost.numpy.AxisError", attributes, extra)


_OF_CELLS: dict[str, Reduction] = {
    "numpy.scalar": _scalar,
    "numpy.dtype": _dtype,
    **dict.fromkeys(("numpy._reconstruct", "numpy._frombuffer"), lambda c: read_array(c).tolist()),
}
REDUCTIONS: dict[str, Reduction] = {
    "numpy._reconstruct": _reconstructed,
    "numpy._frombuffer": file_array,
    "numpy._mareconstruct": _masked,
    "numpy.MaskedConstant": lambda _: typed("numpy.ma.masked", None),
    "numpy.scalar": _scalar,
    "numpy.dtype": _dtype,
    "numpy.AxisError": _axis_error,
    STRINGS: _strings,
}
