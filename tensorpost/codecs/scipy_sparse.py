"""scipy's sparse arrays and matrices. Indices are validated, because its kernels trust them.

A value is rebuilt by giving its parts to an empty one: the constructors would copy the parts,
and change the dtypes of the indices.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from tensorpost.codecs.parts import Array, as_numpy, bounds_of, vector
from tensorpost.codecs.simple import Simple, check, checked_by_sender, exactly, fallback, list_of
from tensorpost.wire.scans import charge, once

_INVALID = "its indices are not valid for its shape"
_Parts = dict[str, Any]


def _indices(data: Any, shape: list[int]) -> Array:
    array = vector(data, "i4", "i8")
    check(max(shape) <= np.iinfo(array.dtype).max, _INVALID)
    return array


def _check_range(indices: Array, extent: int) -> None:
    least, most = bounds_of(indices)
    check(least >= 0 and most < extent, _INVALID)


def _compressed(layout: str, data: _Parts, values: Array, shape: list[int]) -> _Parts:
    indptr, indices = _indices(data["indptr"], shape), _indices(data["indices"], shape)
    rows, columns = shape[::-1] if layout == "csc" else [1, *shape][-2:]
    check(values.ndim == (3 if layout == "bsr" else 1), _INVALID)
    if layout == "bsr":
        height, width = values.shape[1:]
        check(height and width and not rows % height and not columns % width, _INVALID)
        rows, columns = rows // height, columns // width
    check(len(indptr) == rows + 1 and len(indices) == len(values), _INVALID)
    check(indptr[0] == 0 and indptr[-1] <= len(indices), _INVALID)
    check(once("ascending", [indptr], lambda: (indptr[1:] >= indptr[:-1]).all()), _INVALID)
    _check_range(indices, columns)
    return {"data": values, "indices": indices, "indptr": indptr}


def _coordinates(layout: str, data: _Parts, values: Array, shape: list[int]) -> _Parts:
    coords = tuple(_indices(axis, shape) for axis in exactly(list, data["coords"]))
    check(len(coords) == len(shape) and values.ndim == 1, _INVALID)
    for indices, extent in zip(coords, shape, strict=True):
        check(len(indices) == len(values), _INVALID)
        _check_range(indices, extent)
    canonical = exactly(bool, data["has_canonical_format"])
    return {"data": values, "coords": coords, "has_canonical_format": canonical}


def _diagonals(layout: str, data: _Parts, values: Array, shape: list[int]) -> _Parts:
    offsets = _indices(data["offsets"], shape)
    check(values.ndim == 2 and len(values) == len(offsets), _INVALID)
    reach = max(map(abs, bounds_of(offsets))) + max(*shape, values.shape[1])
    check(reach <= np.iinfo(offsets.dtype).max, _INVALID)
    check(once("distinct", [offsets], lambda: len(np.unique(offsets))) == len(offsets), _INVALID)
    return {"data": values, "offsets": offsets}


def _row_lists(layout: str, data: _Parts, values: Array, shape: list[int]) -> _Parts:
    parts = _compressed("csr", data, values, shape)
    charge(*parts.values())
    arrays = parts["data"], parts["indices"], parts["indptr"]
    lists = scipy.sparse.csr_array(arrays, shape=tuple(shape), copy=True).tolil()
    return {"rows": lists.rows, "data": lists.data}


def _keys(layout: str, data: _Parts, values: Array, shape: list[int]) -> _Parts:
    keys = exactly(dict, data["keys"])
    charge(keys)
    check(values.shape == (len(keys),), _INVALID)
    for key in keys:
        position = [key] if len(shape) == 1 else list(exactly(tuple, key))
        check(len(list_of(int, position)) == len(shape), _INVALID)
        check(all(0 <= at < extent for at, extent in zip(position, shape, strict=True)), _INVALID)
    return {"_dict": dict(zip(keys, values, strict=True))}


_ATTRIBUTES = {
    "csr": _compressed,
    "csc": _compressed,
    "bsr": _compressed,
    "coo": _coordinates,
    "dia": _diagonals,
    "lil": _row_lists,
    "dok": _keys,
}


def _parts(value: Any) -> _Parts:
    if value.format == "coo":
        canonical = bool(value.has_canonical_format)
        return {"data": value.data, "coords": list(value.coords), "has_canonical_format": canonical}
    if value.format == "dia":
        return {"data": value.data, "offsets": value.offsets}
    if value.format == "dok":
        # As a dict, so that the format's check for colliding hashes covers them.
        keys = [tuple(map(int, key)) if value.ndim > 1 else int(key) for key in value.keys()]  # noqa: SIM118
        return {"data": np.array(list(value.values()), value.dtype), "keys": dict.fromkeys(keys)}
    value = value.tocsr() if value.format == "lil" else value
    return {"data": value.data, "indices": value.indices, "indptr": value.indptr}


def _decomposer(layout: str, kind: str) -> Simple:
    cls = getattr(scipy.sparse, f"{layout}_{kind}")
    axes = {"coo": range(1, 65), "csr": (1, 2), "dok": (1, 2)}.get(layout, (2,))

    def decompose(value: Any) -> Any:
        data = {"shape": [int(size) for size in value.shape], **_parts(value)}
        with checked_by_sender("send value.toarray()"):
            recompose(data)
        return data

    def recompose(data: Any) -> Any:
        shape, values = list_of(int, data["shape"]), as_numpy(data["data"])
        is_shape = len(shape) in (axes if kind == "array" else (2,))
        check(is_shape and all(0 <= size < 1 << 63 for size in shape), "its shape is impossible")
        is_supported = values.dtype.kind in "biufc" and values.dtype.char != "e"
        check(is_supported and values.dtype.isnative, "scipy does not support its dtype")
        value = cls((1, 1), dtype=values.dtype)
        vars(value).update(_ATTRIBUTES[layout](layout, data, values, shape), _shape=tuple(shape))
        return value

    return fallback("scipy", cls, decompose, recompose)


DECOMPOSERS = [_decomposer(layout, kind) for layout in _ATTRIBUTES for kind in ("array", "matrix")]
