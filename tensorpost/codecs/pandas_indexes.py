"""pandas' indexes. A name can be any object, so it is set without the setter, which hashes it."""

from __future__ import annotations

import numpy as np
import pandas as pd

from tensorpost.arrays.numpy_memory import Array
from tensorpost.codecs.codec import Codec, check
from tensorpost.codecs.pandas_arrays import (
    VALUES,
    Values,
    check_codes,
    codes_from,
    plain,
    values_from,
)
from tensorpost.codecs.pandas_dtypes import INDEX
from tensorpost.codecs.pandas_scalars import OFFSET, PANDAS
from tensorpost.codecs.parts import ARRAY, Part
from tensorpost.registry.shapes import ANY, ListOf, OneOf
from tensorpost.wire.budget import spend

# Each of these arrays has a class of index to itself, and `pd.Index` holds all others.
_HOLDERS = {
    pd.Categorical: pd.CategoricalIndex,
    pd.arrays.IntervalArray: pd.IntervalIndex,
    pd.arrays.DatetimeArray: pd.DatetimeIndex,
    pd.arrays.TimedeltaArray: pd.TimedeltaIndex,
    pd.arrays.PeriodArray: pd.PeriodIndex,
}
_LEVEL_COST = 4096  # pandas makes a view of each level


def _flat(cls: type[pd.Index]) -> Codec[pd.Index]:
    has_freq = cls in (pd.DatetimeIndex, pd.TimedeltaIndex)  # a period's is in its dtype

    def decompose(index: pd.Index) -> object:
        freq = index.freq if has_freq else None
        return {"values": plain(index._data), "name": index._name, "freq": freq}

    def check_data(values: Values, name: object, freq: object) -> None:
        values = values_from(values)
        check(values.ndim == 1, "its values have more than one axis")
        is_time = type(values) is np.ndarray and values.dtype.kind in "mM"
        is_own = _HOLDERS.get(type(values), pd.Index) is cls and not is_time
        check(is_own, "its values belong in another kind of index")

    def recompose(values: Values, name: object, freq: object) -> pd.Index:
        if not has_freq:
            return cls._simple_new(values_from(values), name)
        index = cls._simple_new(values.view(), name)  # a view, as it may take the frequency
        # The setter would generate the whole range again, a step at a time for some offsets.
        holder = index if hasattr(index, "_freq") else index._data
        holder._freq = freq
        return index

    shape = {"values": VALUES, "name": ANY, "freq": OneOf(None, OFFSET) if has_freq else None}
    return Codec(
        PANDAS, cls, shape, decompose, recompose, check=check_data, advice="send index.tolist()"
    )


def _used(level: pd.Index, codes: Array) -> tuple[pd.Index, Array]:
    """Drop the labels that no row has: a slice of a `MultiIndex` keeps all of its parent's."""
    if isinstance(level, pd.RangeIndex):
        return level, codes
    is_used = np.zeros(len(level) + 1, bool)  # the last place is for the code -1
    is_used[codes] = True
    if np.count_nonzero(is_used[:-1]) == len(level):
        return level, codes
    new_codes = np.cumsum(is_used) - 1
    new_codes[-1] = -1
    level = level[is_used[:-1]]
    return level, codes_from(new_codes[codes], level)


def _multi_data(index: pd.MultiIndex) -> object:
    pairs = list(map(_used, index._levels, map(np.asarray, index.codes)))
    return {
        "levels": [level for level, _ in pairs],
        "codes": [codes for _, codes in pairs],
        "names": list(index._names),
        "sortorder": index.sortorder,
    }


def _check_multi(
    levels: list[pd.Index], codes: list[Part], names: list[object], sortorder: int | None
) -> None:
    spend(_LEVEL_COST * len(levels))
    check(len(levels) == len(codes) == len(names), "its levels, codes and names differ in number")
    for level, part in zip(levels, codes, strict=True):
        check(not isinstance(level, pd.MultiIndex), "a level has levels")
        check_codes(part, level)
    check(len({len(part) for part in codes}) == 1, "its levels have different lengths")


def _multi(
    levels: list[pd.Index], codes: list[Part], names: list[object], sortorder: int | None
) -> pd.MultiIndex:
    # Older pandas makes the codes themselves read-only, and a tied array must stay writable.
    views = [codes_from(part, level).view() for part, level in zip(codes, levels, strict=True)]
    index = pd.MultiIndex(levels, views, sortorder, verify_integrity=False)
    index._names = list(names)
    index._reset_cache()
    return index


DECOMPOSERS = [
    *map(_flat, (pd.Index, *_HOLDERS.values())),
    Codec(
        PANDAS,
        pd.RangeIndex,
        {"range": range, "name": ANY},
        lambda index: {"range": index._range, "name": index._name},
        lambda range, name: pd.RangeIndex._simple_new(range, name),
    ),
    Codec(
        PANDAS,
        pd.MultiIndex,
        {
            "levels": ListOf(INDEX),
            "codes": ListOf(ARRAY),
            "names": ListOf(ANY),
            "sortorder": OneOf(None, int),
        },
        _multi_data,
        _multi,
        check=_check_multi,
        advice="send index.to_flat_index()",
    ),
]
