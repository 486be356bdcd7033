"""scipy's sparse arrays and matrices. Indices are validated, because its kernels trust them.

A value is rebuilt by giving its parts to a bare instance. The constructors would copy the parts,
and change the dtypes of the indices.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate, chain
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy.sparse

from tensorpost.arrays.numpy_memory import Array
from tensorpost.codecs.codec import Codec, check, version_of
from tensorpost.codecs.parts import ARRAY, SIZES, Part, as_numpy, bounds_of, scanned
from tensorpost.errors import DecodeError
from tensorpost.registry.attributes import Attributes
from tensorpost.registry.shapes import ANY, DictOf, ListOf, Maybe, OneOf
from tensorpost.wire.budget import charge, reserve

_VERSION = version_of(scipy, (1, 11))
_INVALID = "its indices are not valid for its shape"
_MOST = {np.dtype(name): int(np.iinfo(name).max) for name in ("i4", "i8")}
_MAX_PRINT = 50  # scipy's default
# What scipy itself keeps on an instance. Any other attribute is the user's.
_OWN = frozenset(
    [
        "_shape",
        "dtype",
        "data",
        "indices",
        "indptr",
        "coords",
        "row",
        "col",
        "offsets",
        "rows",
        "_dict",
        "has_canonical_format",
        "_has_canonical_format",
        "_has_sorted_indices",
    ]
)
# The release that first had arrays of each layout with one axis, and with more than two.
_ONE_AXIS = {"coo": (1, 13), "dok": (1, 13), "csr": (1, 14)}
_MANY_AXES = {"coo": (1, 15)}

Sparse: TypeAlias = scipy.sparse.sparray | scipy.sparse.spmatrix
Fields = dict[str, object]


def _indices(part: Part, shape: list[int]) -> Array:
    array = as_numpy(part)
    check(array.ndim == 1 and max(shape) <= _MOST.get(array.dtype, -1), _INVALID)
    return array


def _check_range(indices: Array, extent: int) -> None:
    least, most = bounds_of(indices)
    check(least >= 0 and most < extent, _INVALID)


def _compressed_parts(value: Sparse) -> Fields:
    data, indices, indptr = value.data, value.indices, value.indptr
    stored = indptr.item(-1)
    if 0 <= stored < len(indices):  # the rest is left over from entries that were removed
        data, indices = data[:stored], indices[:stored]
    return {"data": np.asarray(data), "indices": np.asarray(indices), "indptr": np.asarray(indptr)}


def _descends(indptr: Array) -> int:
    return int(np.count_nonzero(indptr[1:] < indptr[:-1]))


def _check_compressed(
    layout: str, shape: list[int], data: Array, indices: Part, indptr: Part
) -> None:
    starts, positions = _indices(indptr, shape), _indices(indices, shape)
    rows, columns = shape[::-1] if layout == "csc" else [1, *shape][-2:]
    check(data.ndim == (3 if layout == "bsr" else 1), _INVALID)
    if layout == "bsr":
        height, width = data.shape[1:]
        check(height and width and not rows % height and not columns % width, _INVALID)
        rows, columns = rows // height, columns // width
    check(len(starts) == rows + 1 and len(positions) == len(data), _INVALID)
    check(starts.item(0) == 0 and starts.item(-1) <= len(positions), _INVALID)
    check(not scanned("descends", (starts,), _descends), _INVALID)
    _check_range(positions, columns)


def _fill_compressed(value: Sparse, data: Array, indices: Part, indptr: Part) -> None:
    value.data, value.indices, value.indptr = data, as_numpy(indices), as_numpy(indptr)


def _coordinate_parts(value: Sparse) -> Fields:
    coords = value.coords if _VERSION >= (1, 13) else (value.row, value.col)
    return {
        "data": np.asarray(value.data),
        "coords": [np.asarray(axis) for axis in coords],
        "has_canonical_format": bool(value.has_canonical_format),
    }


def _check_coordinates(
    layout: str, shape: list[int], data: Array, coords: list[Part], has_canonical_format: bool
) -> None:
    check(len(coords) == len(shape) and data.ndim == 1, _INVALID)
    for axis, extent in zip(coords, shape, strict=True):
        indices = _indices(axis, shape)
        check(len(indices) == len(data), _INVALID)
        _check_range(indices, extent)


def _fill_coordinates(
    value: Sparse, data: Array, coords: list[Part], has_canonical_format: bool
) -> None:
    value.data, value.has_canonical_format = data, has_canonical_format
    if _VERSION >= (1, 13):
        value.coords = tuple(map(as_numpy, coords))
    else:
        value.row, value.col = map(as_numpy, coords)


def _diagonal_parts(value: Sparse) -> Fields:
    """Zero the ends of the diagonals that lie outside the matrix, as after a `resize`."""
    data = own = np.asarray(value.data)
    height, width = value.shape
    for row, offset in enumerate(value.offsets.tolist()):
        start, stop = max(offset, 0), max(min(height + offset, width), 0)
        is_inside = not start and stop >= data.shape[1]
        if not is_inside and (
            np.count_nonzero(data[row, :start]) or np.count_nonzero(data[row, stop:])
        ):
            data = own.copy() if data is own else data
            data[row, :start] = data[row, stop:] = 0
    return {"data": data, "offsets": np.asarray(value.offsets)}


def _repeats(offsets: Array) -> bool:
    return len(set(offsets.tolist())) < len(offsets)


def _check_diagonals(layout: str, shape: list[int], data: Array, offsets: Part) -> None:
    diagonals = _indices(offsets, shape)
    check(data.ndim == 2 and len(data) == len(diagonals), _INVALID)
    reach = max(map(abs, bounds_of(diagonals))) + max(*shape, data.shape[1])
    check(reach <= _MOST[diagonals.dtype], _INVALID)
    check(not scanned("repeats", (diagonals,), _repeats), _INVALID)


def _fill_diagonals(value: Sparse, data: Array, offsets: Part) -> None:
    value.data, value.offsets = data, as_numpy(offsets)


def _row_list_parts(value: Sparse) -> Fields:
    """Return the parts that `tocsr` would give, which takes five times as long for a small one."""
    rows, cells = value.rows.tolist(), value.data.tolist()
    indptr = list(accumulate(map(len, rows), initial=0))
    dtype = np.int32 if max(*value.shape, indptr[-1]) < 1 << 31 else np.int64
    return {
        "data": np.array(list(chain.from_iterable(cells)), value.dtype),
        "indices": np.array(list(chain.from_iterable(rows)), dtype),
        "indptr": np.array(indptr, dtype),
    }


def _check_row_lists(
    layout: str, shape: list[int], data: Array, indices: Part, indptr: Part
) -> None:
    _check_compressed(layout, shape, data, indices, indptr)
    reserve(128 * len(indptr) + 80 * len(data))  # two lists for a row, and two objects an entry


def _fill_row_lists(value: Sparse, data: Array, indices: Part, indptr: Part) -> None:
    starts = as_numpy(indptr).tolist()
    spans = list(map(slice, starts, starts[1:]))
    value.dtype = data.dtype
    value.rows, value.data = (
        np.fromiter(map(items.__getitem__, spans), object, len(spans))
        for items in (as_numpy(indices).tolist(), data.tolist())
    )


def _key_parts(value: Sparse) -> Fields:
    # The keys travel as those of a dict, so the format's check for colliding hashes covers them.
    is_flat = len(value.shape) == 1
    keys = [int(key) if is_flat else tuple(map(int, key)) for key in value.keys()]  # noqa: SIM118
    return {"data": np.array(list(value.values()), value.dtype), "keys": dict.fromkeys(keys)}


def _check_keys(
    layout: str, shape: list[int], data: Array, keys: dict[int | tuple[int, int], None]
) -> None:
    charge(data)
    check(data.shape == (len(keys),), _INVALID)
    for key in keys:
        if isinstance(key, int):
            check(len(shape) == 1 and 0 <= key < shape[0], _INVALID)
        else:
            check(len(shape) == 2 and 0 <= key[0] < shape[0] and 0 <= key[1] < shape[1], _INVALID)


def _fill_keys(value: Sparse, data: Array, keys: dict[object, None]) -> None:
    value.dtype = data.dtype
    if _VERSION >= (1, 12):
        value._dict = dict(zip(keys, data, strict=True))
    else:
        dict.update(value, zip(keys, data, strict=True))


class _Layout(NamedTuple):
    """The fields that a layout has beside `shape` and `data`, and the functions that take them."""

    fields: Fields
    parts: Callable[[Sparse], Fields]
    check: Callable[..., None]
    fill: Callable[..., None]


_COMPRESSED = _Layout(
    {"indices": ARRAY, "indptr": ARRAY}, _compressed_parts, _check_compressed, _fill_compressed
)
_LAYOUTS = {
    "csr": _COMPRESSED,
    "csc": _COMPRESSED,
    "bsr": _COMPRESSED,
    "coo": _Layout(
        {"coords": ListOf(ARRAY, 64), "has_canonical_format": bool},
        _coordinate_parts,
        _check_coordinates,
        _fill_coordinates,
    ),
    "dia": _Layout({"offsets": ARRAY}, _diagonal_parts, _check_diagonals, _fill_diagonals),
    "lil": _Layout(
        _COMPRESSED.fields,
        _row_list_parts,
        _check_row_lists,
        _fill_row_lists,
    ),
    "dok": _Layout(
        {"keys": DictOf(OneOf((int, int), int), None)}, _key_parts, _check_keys, _fill_keys
    ),
}


def _check_axes(layout: str, kind: str, axes: int) -> None:
    since = (_ONE_AXIS if axes == 1 else _MANY_AXES).get(layout)
    if since is None or not axes or kind != "array":
        raise DecodeError("its shape is impossible")
    check(since <= _VERSION, f"its shape needs scipy {since[0]}.{since[1]}; upgrade scipy")


def _codec(name: str, kind: str) -> Codec[Sparse]:
    cls, layout = getattr(scipy.sparse, f"{name}_{kind}"), _LAYOUTS[name]
    user_attributes = Attributes(cls)

    def decompose(value: Sparse) -> object:
        data = {"shape": [int(size) for size in value.shape], **layout.parts(value)}
        attributes = {key: item for key, item in vars(value).items() if key not in _OWN}
        if attributes.get("maxprint") is _MAX_PRINT:
            del attributes["maxprint"]
        if attributes:
            user_attributes.check_sent(attributes)
            data["attributes"] = attributes
        return data

    def check_data(
        shape: list[int], data: Part, attributes: Fields | None = None, **parts: object
    ) -> None:
        if len(shape) != 2:
            _check_axes(name, kind, len(shape))
        values = as_numpy(data)
        is_supported = values.dtype.kind in "biufc" and values.dtype.char != "e"
        check(is_supported and values.dtype.isnative, "scipy does not support its dtype")
        for key in attributes or ():
            # The class's own attributes, such as `_format`, choose the kernel that reads the parts.
            check(key not in _OWN and not hasattr(cls, key), "an attribute hides one of scipy's")
        layout.check(name, shape, values, **parts)

    def recompose(
        shape: list[int], data: Part, attributes: Fields | None = None, **parts: object
    ) -> Sparse:
        value = cls.__new__(cls)
        value._shape, value.maxprint = tuple(shape), _MAX_PRINT
        layout.fill(value, as_numpy(data), **parts)
        if attributes:
            user_attributes.write(value, attributes)
        return value

    return Codec(
        "tensorpost.scipy",
        cls,
        {"shape": SIZES, "data": ARRAY, **layout.fields, "attributes": Maybe(DictOf(str, ANY))},
        decompose,
        recompose,
        check=check_data,
        advice="send value.toarray()",
    )


DECOMPOSERS = [_codec(name, kind) for name in _LAYOUTS for kind in ("array", "matrix")]
