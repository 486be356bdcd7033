"""pandas' indexes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from tensorpost.codecs.pandas_arrays import codes_from, values_from
from tensorpost.codecs.pandas_dtypes import check_unique
from tensorpost.codecs.pandas_scalars import offset_from
from tensorpost.codecs.simple import Simple, check, exactly, fallback, one_of
from tensorpost.wire.scans import charge


def _flat(cls: Any) -> Simple:
    has_freq = cls in (pd.DatetimeIndex, pd.TimedeltaIndex)  # a period's is in its dtype

    def decompose(index: Any) -> Any:
        freq = index.freq if has_freq else None
        return {"values": index._values, "name": index.name, "freq": freq}

    def recompose(data: Any) -> Any:
        values = values_from(data["values"])
        check(values.ndim == 1, "its values have more than one axis")
        check(values.dtype.type is not np.str_, "its dtype is not valid")  # pandas would copy it
        values = values.view() if has_freq else values  # which may take the frequency
        index = pd.Index(values, values.dtype, copy=False, name=data["name"], tupleize_cols=False)
        exactly(cls, index)
        if has_freq and data["freq"] is not None:
            # The setter would generate the whole range again, a step at a time for some offsets.
            holder = index if hasattr(index, "_freq") else index._data
            holder._freq = offset_from(data["freq"])
        return index

    return fallback("pandas", cls, decompose, recompose)


def _range_data(index: Any) -> Any:
    return {"range": range(index.start, index.stop, index.step), "name": index.name}


def _range(data: Any) -> Any:
    return pd.RangeIndex(exactly(range, data["range"]), name=data["name"])


def _multi_data(index: Any) -> Any:
    names = list(index.names)
    levels, codes = list(index._levels), list(index.codes)
    return {"levels": levels, "codes": codes, "names": names, "sortorder": index.sortorder}


def _multi(data: Any) -> Any:
    levels, codes, names = (exactly(list, data[key]) for key in ("levels", "codes", "names"))
    charge(levels)
    for level in levels:
        check(not isinstance(level, pd.MultiIndex), "a level has levels")
        check_unique(level)
    codes = [codes_from(part, level) for part, level in zip(codes, levels, strict=True)]
    check(len({len(part) for part in codes}) == 1, "its levels have different lengths")
    sortorder = one_of((int, type(None)), data["sortorder"])
    return pd.MultiIndex(levels, codes, sortorder, names, verify_integrity=False)


DECOMPOSERS = [
    *map(_flat, (pd.Index, pd.CategoricalIndex, pd.IntervalIndex)),
    *map(_flat, (pd.DatetimeIndex, pd.TimedeltaIndex, pd.PeriodIndex)),
    fallback("pandas", pd.RangeIndex, _range_data, _range),
    fallback("pandas", pd.MultiIndex, _multi_data, _multi),
]
