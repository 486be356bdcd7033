"""pandas' extension arrays, rebuilt over the arrays that arrived.

Codes and sparse positions are validated, because pandas' compiled code trusts them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
from pandas._libs.sparse import BlockIndex, IntIndex
from pandas.api.extensions import ExtensionArray, ExtensionDtype
from pandas.arrays import (
    ArrowExtensionArray,
    ArrowStringArray,
    DatetimeArray,
    IntervalArray,
    PeriodArray,
    SparseArray,
    StringArray,
    TimedeltaArray,
)
from pandas.core.dtypes.cast import coerce_indexer_dtype

from tensorpost.arrays.numpy_memory import Array
from tensorpost.codecs.codec import Codec, check
from tensorpost.codecs.numpy_arrays import DTYPE
from tensorpost.codecs.pandas_scalars import PANDAS, VERSION
from tensorpost.codecs.parts import ARRAY, Part, as_numpy, bounds_of, scanned, vector
from tensorpost.registry.shapes import Instance, Int, ListOf, Loaded, OneOf
from tensorpost.wire.budget import once

if TYPE_CHECKING:
    from pyarrow import ChunkedArray

# What a column or an index holds. An extension array may be of a class that the user registered.
VALUES = OneOf(np.ndarray, Instance(ExtensionArray), ARRAY)
Values: TypeAlias = Array | ExtensionArray

_CHUNKS = Loaded("pyarrow", "ChunkedArray")
_INVALID = "its positions are not valid for its length"
_TIME_DTYPES = {np.dtype(f"{kind}8[{unit}]") for kind in "Mm" for unit in ("s", "ms", "us", "ns")}
_ARROW_TEXT = "large_string" if VERSION >= (2, 2) else "string"
_NumpyArray = pd.arrays.NumpyExtensionArray if VERSION >= (2, 1) else pd.arrays.PandasArray


def plain(values: Values) -> Values:
    """Return what travels for a column's values: a memory map, for one, is like any other array."""
    return np.asarray(values) if isinstance(values, np.ndarray) else values


def values_from(data: Part | ExtensionArray) -> Values:
    """Return a numpy array or an extension array, whatever `arrays=` has made of it."""
    return data if isinstance(data, (np.ndarray, ExtensionArray)) else as_numpy(data)


def check_codes(codes: Part, labels: pd.Index) -> None:
    """Refuse codes that are neither positions in `labels` nor -1."""
    least, most = bounds_of(vector(codes, "i1", "i2", "i4", "i8"))
    check(least >= -1 and most < len(labels), "a code is out of range")


def codes_from(part: Part, labels: pd.Index) -> Array:
    """Return checked codes in the dtype that pandas keeps them in."""
    codes = as_numpy(part)
    dtype = coerce_indexer_dtype(codes[:0], labels).dtype
    return codes if codes.dtype == dtype else once(dtype, [codes], lambda: codes.astype(dtype))


def _check_categorical(dtype: pd.CategoricalDtype, codes: Part) -> None:
    check(dtype.categories is not None, "it has no categories")
    check_codes(codes, dtype.categories)


def _categorical(dtype: pd.CategoricalDtype, codes: Part) -> pd.Categorical:
    return pd.Categorical._simple_new(codes_from(codes, dtype.categories), dtype)


def _masked_data(array: ExtensionArray) -> object:
    """A cell that is set to NA keeps its old number under the mask, so those are zeroed."""
    data, mask = np.asarray(array._data), np.asarray(array._mask)
    if np.count_nonzero(mask) and np.count_nonzero(data[mask]):
        data = data.copy(order="K")
        data[mask] = 0
    return {"data": data, "mask": mask}


def _masked(cls: type[ExtensionArray]) -> Codec[ExtensionArray]:
    def recompose(data: Part, mask: Part) -> ExtensionArray:
        return cls(as_numpy(data), as_numpy(mask))

    shape = {"data": ARRAY, "mask": ARRAY}
    return Codec(PANDAS, cls, shape, _masked_data, recompose, check=recompose)


def _times(cls: type[ExtensionArray], kind: str, dtypes: object) -> Codec[ExtensionArray]:
    """Times travel as int64, which every array library and every file format has."""

    def check_data(dtype: ExtensionDtype, ticks: Part) -> None:
        array = as_numpy(ticks)
        check(array.dtype == np.int64 and array.ndim in (1, 2), "its ticks are not int64")
        if isinstance(dtype, np.dtype):
            check(dtype.kind == kind and dtype in _TIME_DTYPES, "its dtype is not valid")

    def recompose(dtype: ExtensionDtype, ticks: Part) -> ExtensionArray:
        array = as_numpy(ticks)
        if cls is not PeriodArray:
            array = array.view(dtype if isinstance(dtype, np.dtype) else f"M8[{dtype.unit}]")
        return cls._simple_new(array, dtype=dtype)

    return Codec(
        PANDAS,
        cls,
        {"dtype": dtypes, "ticks": ARRAY},
        lambda array: {"dtype": array.dtype, "ticks": np.asarray(array.asi8)},
        recompose,
        check=check_data,
        advice="send value.to_numpy()",
    )


def _intervals_data(array: IntervalArray) -> object:
    return {"dtype": array.dtype, "left": plain(array._left), "right": plain(array._right)}


def _check_intervals(dtype: pd.IntervalDtype, left: Values, right: Values) -> None:
    left, right = values_from(left), values_from(right)
    kinds = "iuf" if isinstance(left, np.ndarray) else "iufmM"
    check(left.dtype.kind in kinds, "its ends are not numbers or times")
    check(left.dtype == right.dtype and dtype.closed, "its dtype is not valid")
    check(left.ndim == 1 and left.shape == right.shape, "its ends have different shapes")
    # The tree that pandas searches intervals with needs each left end to come first.
    is_ordered = once("intervals", (left, right), lambda: _are_ordered(left, right))
    check(is_ordered, "an interval ends before it starts, or has only one end")


def _are_ordered(left: Values, right: Values) -> bool:
    is_missing = pd.isna(left)
    return not (is_missing != pd.isna(right)).any() and not (left > right)[~is_missing].any()


def _intervals(dtype: pd.IntervalDtype, left: Values, right: Values) -> IntervalArray:
    return IntervalArray._simple_new(values_from(left), values_from(right), dtype)


def _sparse_data(array: SparseArray) -> object:
    index, is_blocked = array.sp_index, array.kind == "block"
    return {
        "dtype": array.dtype,
        "length": len(array),
        "values": plain(array.sp_values),
        "starts": index.blocs if is_blocked else index.indices,
        "lengths": index.blengths if is_blocked else None,
    }


def _sparse(
    dtype: pd.SparseDtype, length: int, values: Part, starts: Part, lengths: Part | None
) -> SparseArray:
    parts = [vector(part, "i4") for part in (starts, lengths) if part is not None]
    index = scanned(("sparse", length), parts, lambda *arrays: _sparse_index(length, *arrays))
    check(as_numpy(values).shape == (index.npoints,), _INVALID)
    return SparseArray._simple_new(as_numpy(values), index, dtype)


def _sparse_index(
    length: int, starts: Array, lengths: Array | None = None
) -> IntIndex | BlockIndex:
    check(lengths is None or (lengths.shape == starts.shape and (lengths > 0).all()), _INVALID)
    if len(starts):
        ends = starts.astype(np.int64) + (1 if lengths is None else lengths)
        check(starts.item(0) >= 0 and ends.item(-1) <= length, _INVALID)
        check(not np.count_nonzero(starts[1:] < ends[:-1]), _INVALID)
    if lengths is None:
        return IntIndex(length, starts.copy(), check_integrity=False)
    return BlockIndex(length, starts.copy(), lengths.copy())


def _strings_data(array: StringArray) -> object:
    return {"dtype": array.dtype, "items": array.to_numpy(object, na_value=None).tolist()}


def _strings(dtype: pd.StringDtype, items: list[str | None]) -> StringArray:
    missing = dtype.na_value
    cells = np.fromiter([missing if item is None else item for item in items], object, len(items))
    # An array that was built directly may have a dtype that names the other storage.
    cls = dtype.construct_array_type() if dtype.storage == "python" else StringArray
    return cls._simple_new(cells, dtype)


def _arrow_data(array: ArrowExtensionArray) -> object:
    return {"dtype": array.dtype, "chunks": array.__arrow_array__()}


def _arrow_strings(dtype: pd.StringDtype, chunks: ChunkedArray) -> ArrowStringArray:
    kind = str(chunks.type)
    check(
        kind in ("string", "large_string") and dtype.storage != "python", "it is not Arrow's text"
    )
    if kind != _ARROW_TEXT:
        chunks = chunks.cast(_ARROW_TEXT)
    if VERSION >= (3, 0):
        return ArrowStringArray(chunks, dtype=dtype)
    return dtype.construct_array_type()(chunks)


def _check_arrow(dtype: pd.ArrowDtype, chunks: ChunkedArray) -> None:
    check(dtype.pyarrow_dtype == chunks.type, "its dtype is not valid")


def _string_codecs(base: type[ExtensionArray], *arguments: Any) -> list[Codec[ExtensionArray]]:
    """Some releases of pandas have a subclass for text whose missing value is NaN."""
    name = f"{base.__name__}NumpySemantics"
    classes = [base, *(cls for cls in base.__subclasses__() if cls.__name__ == name)]
    aliases = [name] * (len(classes) == 1)
    return [Codec(PANDAS, cls, *arguments, aliases=aliases) for cls in classes]


DECOMPOSERS = [
    Codec(
        PANDAS,
        pd.Categorical,
        {"dtype": pd.CategoricalDtype, "codes": ARRAY},
        lambda array: {"dtype": array.dtype, "codes": np.asarray(array._codes)},
        _categorical,
        check=_check_categorical,
        advice="send its codes and its categories",
    ),
    *map(_masked, (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)),
    _times(DatetimeArray, "M", OneOf(DTYPE, pd.DatetimeTZDtype)),
    _times(TimedeltaArray, "m", DTYPE),
    _times(PeriodArray, "", pd.PeriodDtype),
    Codec(
        PANDAS,
        IntervalArray,
        {"dtype": pd.IntervalDtype, "left": VALUES, "right": VALUES},
        _intervals_data,
        _intervals,
        check=_check_intervals,
        advice="send its left and its right",
    ),
    Codec(
        PANDAS,
        SparseArray,
        {
            "dtype": pd.SparseDtype,
            "length": Int(0, (1 << 31) - 1),
            "values": ARRAY,
            "starts": ARRAY,
            "lengths": OneOf(None, ARRAY),
        },
        _sparse_data,
        _sparse,
        check=_sparse,
        advice="send value.to_dense()",
    ),
    Codec(
        PANDAS,
        _NumpyArray,
        ARRAY,
        lambda array: np.asarray(array._ndarray),
        lambda data: _NumpyArray(as_numpy(data)),
        name="NumpyExtensionArray",
    ),
    *_string_codecs(
        StringArray,
        {"dtype": pd.StringDtype, "items": ListOf(OneOf(str, None, Instance(str)))},
        _strings_data,
        _strings,
    ),
    *_string_codecs(
        ArrowStringArray, {"dtype": pd.StringDtype, "chunks": _CHUNKS}, _arrow_data, _arrow_strings
    ),
    Codec(
        PANDAS,
        ArrowExtensionArray,
        {"dtype": pd.ArrowDtype, "chunks": _CHUNKS},
        _arrow_data,
        lambda dtype, chunks: ArrowExtensionArray(chunks),
        check=_check_arrow,
    ),
]
