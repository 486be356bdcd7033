"""pandas' extension arrays, rebuilt over the arrays that arrived.

Codes and sparse positions are validated, because pandas' compiled code trusts them.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from pandas._libs.sparse import BlockIndex, IntIndex
from pandas.core.dtypes.cast import coerce_indexer_dtype

from tensorpost.codecs.pandas_scalars import unit_of
from tensorpost.codecs.parts import Array, as_numpy, bounds_of, vector
from tensorpost.codecs.simple import Simple, check, exactly, fallback
from tensorpost.wire.scans import charge, once

_arrays = pd.arrays
_INVALID = "its positions are not valid for its length"


def values_from(data: Any) -> Any:
    """A part that must be a numpy array or an extension array."""
    if isinstance(data, pd.api.extensions.ExtensionArray):
        return data
    array = as_numpy(data)
    check(array.dtype.kind in "biufcmMOSUVT", "pandas does not support its dtype")
    return array


def codes_from(data: Any, labels: Any) -> Array:
    """Positions in `labels`, or -1, in the dtype that pandas keeps them in."""
    codes = vector(data, "i1", "i2", "i4", "i8")
    least, most = bounds_of(codes)
    check(least >= -1 and most < len(labels), "a code is out of range")
    dtype = coerce_indexer_dtype(codes[:0], labels).dtype
    return codes if codes.dtype == dtype else once(dtype, [codes], lambda: codes.astype(dtype))


def _categorical(data: Any) -> Any:
    dtype = exactly(pd.CategoricalDtype, data["dtype"])
    codes = codes_from(data["codes"], dtype.categories)
    return pd.Categorical.from_codes(codes, dtype=dtype, validate=False)


def _masked(cls: Any) -> Simple:
    return fallback(
        "pandas",
        cls,
        lambda array: {"data": array._data, "mask": array._mask},
        lambda data: cls(as_numpy(data["data"]), as_numpy(data["mask"])),
    )


def _times(cls: Any, kind: str, own_dtype: Any) -> Simple:
    """As int64, which every array library and every file format has."""

    def recompose(data: Any) -> Any:
        ticks, dtype = as_numpy(data["ticks"]), data["dtype"]
        check(ticks.dtype == np.int64 and ticks.ndim in (1, 2), "its ticks are not int64")
        if cls is _arrays.PeriodArray:
            return cls._simple_new(ticks, dtype=exactly(pd.PeriodDtype, dtype))
        if own_dtype and isinstance(dtype, own_dtype):
            plain = dtype.base
        else:
            check(isinstance(dtype, np.dtype), "its dtype is not valid")
            plain = np.dtype(f"{kind}8[{unit_of(np.datetime_data(dtype)[0])}]")
            check(dtype == plain, "its dtype is not valid")
        return cls._simple_new(ticks.view(plain), dtype=dtype)

    return fallback("pandas", cls, lambda a: {"dtype": a.dtype, "ticks": a.asi8}, recompose)


def _intervals(data: Any) -> Any:
    left, right = values_from(data["left"]), values_from(data["right"])
    dtype = exactly(pd.IntervalDtype, data["dtype"])
    check(left.ndim == 1 and left.shape == right.shape, "its ends have different shapes")
    check(left.dtype == right.dtype == dtype.subtype and dtype.closed, "its dtype is not valid")
    check(left.dtype.kind in "iufmM", "its ends are not numbers or times")
    cls = _arrays.IntervalArray
    once("intervals", [left, right], lambda: cls._validate(left, right, dtype))
    return cls._simple_new(left, right, dtype)


def _sparse_data(array: Any) -> Any:
    index = array.sp_index
    is_blocked = array.kind == "block"
    return {
        "dtype": array.dtype,
        "length": len(array),
        "values": array.sp_values,
        "starts": index.blocs if is_blocked else index.indices,
        "lengths": index.blengths if is_blocked else None,
    }


def _sparse(data: Any) -> Any:
    dtype, length = exactly(pd.SparseDtype, data["dtype"]), exactly(int, data["length"])
    values, starts = as_numpy(data["values"]), vector(data["starts"], "i4")
    parts = [starts] if data["lengths"] is None else [starts, vector(data["lengths"], "i4")]
    index = once(("sparse", length), parts, lambda: _sparse_index(length, *parts))
    check(values.shape == (index.npoints,) and values.dtype == dtype.subtype, _INVALID)
    return _arrays.SparseArray._simple_new(values, index, dtype)


def _sparse_index(length: int, starts: Array, lengths: Array | None = None) -> Any:
    check(lengths is None or (lengths.shape == starts.shape and (lengths > 0).all()), _INVALID)
    ends = starts.astype(np.int64) + (1 if lengths is None else lengths)
    check(0 <= length < 1 << 31 and (starts >= 0).all() and (ends <= length).all(), _INVALID)
    check((starts[1:] >= ends[:-1]).all(), _INVALID)
    if lengths is None:
        return IntIndex(length, starts.copy())
    return BlockIndex(length, starts.copy(), lengths.copy())


def _strings(data: Any) -> Any:
    dtype, items = exactly(pd.StringDtype, data["dtype"]), exactly(list, data["items"])
    charge(items)
    check(dtype.storage == "python", "its dtype is not valid")
    check(all(item is None or isinstance(item, str) for item in items), "an item is not a string")
    return pd.array(items, dtype)


def _strings_data(array: Any) -> Any:
    return {"dtype": array.dtype, "items": array.to_numpy(object, na_value=None).tolist()}


def _arrow_backed(cls: Any, dtype_class: type) -> Simple:
    def recompose(data: Any) -> Any:
        dtype, chunks = data["dtype"], data["chunks"]
        exactly(dtype_class, dtype)
        check(type(chunks).__name__ == "ChunkedArray", "its data is not pyarrow's")
        is_string = dtype_class is pd.StringDtype
        check(not is_string or str(chunks.type) == "large_string", "its data is not text")
        array = dtype.__from_arrow__(chunks) if is_string else cls(chunks)
        check(array.dtype == dtype, "its dtype is not valid")
        return exactly(cls, array)

    return fallback("pandas", cls, lambda a: {"dtype": a.dtype, "chunks": a._pa_array}, recompose)


def _classes_for(storage: str) -> set[type]:
    """pandas 2.3 has a class of strings for each kind of missing value, and later ones have one."""
    base = _arrays.StringArray if storage == "python" else _arrays.ArrowStringArray
    return {base, *(cls for cls in base.__subclasses__() if cls.__module__.startswith("pandas."))}


DECOMPOSERS = [
    fallback(
        "pandas", pd.Categorical, lambda a: {"dtype": a.dtype, "codes": a._codes}, _categorical
    ),
    *map(_masked, (_arrays.IntegerArray, _arrays.FloatingArray, _arrays.BooleanArray)),
    _times(_arrays.DatetimeArray, "M", pd.DatetimeTZDtype),
    _times(_arrays.TimedeltaArray, "m", None),
    _times(_arrays.PeriodArray, "", None),
    fallback(
        "pandas",
        _arrays.IntervalArray,
        lambda array: {"dtype": array.dtype, "left": array._left, "right": array._right},
        _intervals,
    ),
    fallback("pandas", _arrays.SparseArray, _sparse_data, _sparse),
    fallback(
        "pandas",
        _arrays.NumpyExtensionArray,
        lambda array: array._ndarray,
        lambda data: _arrays.NumpyExtensionArray(as_numpy(data)),
    ),
    *(fallback("pandas", cls, _strings_data, _strings) for cls in _classes_for("python")),
    *(_arrow_backed(cls, pd.StringDtype) for cls in _classes_for("pyarrow")),
    _arrow_backed(_arrays.ArrowExtensionArray, pd.ArrowDtype),
]
