"""pandas' own dtypes."""

from __future__ import annotations

import datetime as dt
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd

from tensorpost.codecs.codec import Codec, check
from tensorpost.codecs.numpy_arrays import DTYPE
from tensorpost.codecs.pandas_scalars import (
    ANY_ZONE,
    CLOSED,
    NUMBER,
    OFFSET,
    PANDAS,
    UNIT,
    VERSION,
    zone_data,
    zone_from,
)
from tensorpost.registry.shapes import Choice, Instance, Loaded, OneOf
from tensorpost.wire.budget import follow, reserve, spend
from tensorpost.wire.dtypes import Dtype

INDEX = Instance(pd.Index)

_MAX_RANGE = 1 << 21
_NULLABLE = [f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)]
_NULLABLE += ["Float32", "Float64", "Boolean"]
_SCALAR = OneOf(
    *(None, bool, NUMBER, complex, str, bytes, Decimal, Fraction, type(pd.NA), type(pd.NaT)),
    *(dt.date, dt.time, dt.datetime, dt.timedelta, pd.Timestamp, pd.Timedelta, pd.Period),
    *(pd.Interval, *{np.dtype(code).type for code in "?FDGSUMm"}),
)


def _charge_hashing(labels: pd.Index) -> None:
    """Pay for hashing a dtype, as a set's member or a key is, which reads all of its categories."""
    spend(8 * len(labels))
    if isinstance(labels, pd.MultiIndex):
        for level in labels._levels:
            _charge_hashing(level)
    elif isinstance(labels, pd.RangeIndex):
        check(len(labels) <= _MAX_RANGE, f"its categories are a range of more than {_MAX_RANGE:,}")
        reserve(8 * len(labels))  # pandas lists the range, and keeps the list
    elif labels.dtype == object:
        follow([labels._values])
    else:
        spend(labels._values.nbytes)


def _check_categories(categories: pd.Index | None, ordered: bool | None) -> None:
    if categories is not None:
        _charge_hashing(categories)


def _interval(subtype: Dtype | None, closed: str | None) -> pd.IntervalDtype:
    dtype = object.__new__(pd.IntervalDtype)  # the constructor would keep it in a cache for good
    dtype._subtype, dtype._closed = subtype, closed
    return dtype


def _sparse(subtype: Dtype, fill_value: object) -> pd.SparseDtype:
    dtype = object.__new__(pd.SparseDtype)  # the constructor refuses some that operations make
    dtype._dtype, dtype._fill_value = subtype, fill_value
    return dtype


def _string(storage: str, is_nan: bool) -> pd.StringDtype:
    if not is_nan:
        return pd.StringDtype(storage)
    storage = storage.removesuffix("_numpy")  # as pandas 2.1 and 2.2 call it
    if VERSION >= (2, 3):
        return pd.StringDtype(storage, np.nan)
    check(
        VERSION >= (2, 1) and storage == "pyarrow", 'the dtype "str" needs pandas 2.3; upgrade it'
    )
    return pd.StringDtype("pyarrow_numpy")


def _nullable(name: str) -> Codec[pd.api.extensions.ExtensionDtype]:
    cls = getattr(pd, f"{name}Dtype")
    return Codec(PANDAS, cls, None, lambda _: None, lambda _: cls())


DECOMPOSERS = [
    Codec(
        PANDAS,
        pd.CategoricalDtype,
        [OneOf(INDEX, None), OneOf(bool, None)],
        lambda dtype: [dtype.categories, None if dtype.ordered is None else bool(dtype.ordered)],
        pd.CategoricalDtype._from_fastpath,
        check=_check_categories,
        advice="make its categories a plain Index",
    ),
    Codec(
        PANDAS,
        pd.DatetimeTZDtype,
        [UNIT, ANY_ZONE],
        lambda dtype: [dtype.unit, zone_data(dtype.tz)],
        lambda unit, zone: pd.DatetimeTZDtype(unit, zone_from(zone)),
    ),
    Codec(PANDAS, pd.PeriodDtype, OFFSET, lambda dtype: dtype.freq, pd.PeriodDtype),
    Codec(
        PANDAS,
        pd.IntervalDtype,
        [OneOf(None, DTYPE, Instance(pd.api.extensions.ExtensionDtype)), OneOf(CLOSED, None)],
        lambda dtype: [dtype.subtype, dtype.closed],
        _interval,
    ),
    Codec(
        PANDAS,
        pd.SparseDtype,
        [DTYPE, _SCALAR],
        lambda dtype: [dtype.subtype, dtype.fill_value],
        _sparse,
        advice="make it dense, or give it a plain fill_value",
    ),
    Codec(
        PANDAS,
        pd.StringDtype,
        [Choice("python", "pyarrow", "pyarrow_numpy"), bool],
        lambda dtype: [dtype.storage, dtype.na_value is not pd.NA],
        _string,
    ),
    Codec(
        PANDAS,
        pd.ArrowDtype,
        Loaded("pyarrow", "DataType", subclasses=True),
        lambda dtype: dtype.pyarrow_dtype,
        pd.ArrowDtype,
    ),
    *map(_nullable, _NULLABLE),
]
