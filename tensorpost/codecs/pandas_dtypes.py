"""pandas' own dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from tensorpost.codecs.pandas_scalars import offset_from, unit_of, zone_data, zone_from
from tensorpost.codecs.simple import (
    Simple,
    check,
    checked_by_sender,
    exactly,
    fallback,
    one_of,
    small_fallback,
)
from tensorpost.wire.scans import once

_NULLABLE = [f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)]
_NULLABLE += ["Float32", "Float64", "Boolean"]
_MAX_RANGE = 1 << 20  # hashing a dtype lists its categories, and a range of any length is short


def check_unique(labels: Any) -> None:
    """For categories and for the levels of a `MultiIndex`."""
    check(isinstance(labels, pd.Index), "its labels are not an index")

    if not isinstance(labels, pd.RangeIndex):
        # A `MultiIndex` would build all its tuples to show its values.
        parts = labels.codes if isinstance(labels, pd.MultiIndex) else [labels._values]
        # Sparse values, and Arrow's nulls, can be far longer than their bytes.
        is_stored = len(labels) <= _MAX_RANGE or len(labels) <= 8 * parts[0].nbytes
        check(is_stored, "its labels are mostly gaps")
        check(once("unique", parts, lambda: labels.is_unique), "its labels repeat")


def _check_categories(categories: Any) -> None:
    if categories is not None:
        is_long_range = isinstance(categories, pd.RangeIndex) and len(categories) > _MAX_RANGE
        check(not is_long_range, f"its categories are a range of more than {_MAX_RANGE:,}")
        check_unique(categories)


def _categorical_data(dtype: Any) -> Any:
    with checked_by_sender("make its categories a plain Index"):
        _check_categories(dtype.categories)
    return [dtype.categories, dtype.ordered]


def _categorical(data: Any) -> Any:
    categories, ordered = exactly(list, data)
    _check_categories(categories)
    return pd.CategoricalDtype._from_fastpath(categories, one_of((bool, type(None)), ordered))


def _zoned(data: Any) -> Any:
    unit, zone = exactly(list, data)
    return pd.DatetimeTZDtype(unit_of(unit), zone_from(zone))


def _interval(data: Any) -> Any:
    subtype, closed = exactly(list, data)
    is_dtype = isinstance(subtype, (np.dtype, pd.api.extensions.ExtensionDtype))
    check(subtype is None or is_dtype, "its subtype is no dtype")
    return pd.IntervalDtype(subtype, one_of((str, type(None)), closed))


def _sparse(data: Any) -> Any:
    subtype, fill = exactly(list, data)
    check(isinstance(subtype, np.dtype) and pd.api.types.is_scalar(fill), "its parts are not valid")
    return pd.SparseDtype(subtype, fill)


def _string(data: Any) -> Any:
    storage, is_nan = exactly(list, data)
    missing = {"na_value": np.nan} if exactly(bool, is_nan) else {}
    return pd.StringDtype(exactly(str, storage), **missing)


def _arrow(data: Any) -> Any:
    check(type(data).__module__ == "pyarrow.lib", "its type is not pyarrow's")
    return pd.ArrowDtype(data)


def _nullable(name: str) -> Simple:
    cls = getattr(pd, f"{name}Dtype")
    return small_fallback("pandas", cls, lambda _: None, lambda _: cls())


DECOMPOSERS = [
    fallback("pandas", pd.CategoricalDtype, _categorical_data, _categorical),
    small_fallback("pandas", pd.DatetimeTZDtype, lambda d: [d.unit, zone_data(d.tz)], _zoned),
    small_fallback(
        "pandas", pd.PeriodDtype, lambda d: d.freq, lambda f: pd.PeriodDtype(offset_from(f))
    ),
    small_fallback("pandas", pd.IntervalDtype, lambda d: [d.subtype, d.closed], _interval),
    small_fallback("pandas", pd.SparseDtype, lambda d: [d.subtype, d.fill_value], _sparse),
    small_fallback(
        "pandas", pd.StringDtype, lambda d: [d.storage, d.na_value is not pd.NA], _string
    ),
    small_fallback("pandas", pd.ArrowDtype, lambda d: d.pyarrow_dtype, _arrow),
    *map(_nullable, _NULLABLE),
]
