"""`DataFrame` and `Series`.

A frame travels as pandas holds it: in blocks, each an array and the positions of its columns. So
a wide frame is one array in the table, and neither side copies it.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from pandas._libs.internals import BlockPlacement
from pandas.core.generic import NDFrame
from pandas.core.internals.blocks import Block, ensure_block_shape, new_block
from pandas.core.internals.managers import BlockManager, SingleBlockManager

from tensorpost.codecs.codec import Codec, check
from tensorpost.codecs.pandas_arrays import VALUES, Values, plain, values_from
from tensorpost.codecs.pandas_dtypes import INDEX
from tensorpost.codecs.pandas_scalars import PANDAS
from tensorpost.registry.shapes import ANY, ListOf

_COMMON = {"index": INDEX, "attrs": dict, "allows_duplicate_labels": bool}
_ADVICE = "send value.to_dict()"

# Shallow copies of a frame share memory, which arrives tied, and yet a write to one must not show
# in another. pandas copies a block before a write if another block refers to its memory, so every
# block that arrives is told that this one does.
_OTHER_READER = new_block(np.empty(0), BlockPlacement(slice(0, 0)), ndim=1)

Attrs = dict[object, object]


def _check_block(data: Values, shape: tuple[int, ...]) -> None:
    values = values_from(data)
    if type(values) is np.ndarray:
        # pandas keeps these in arrays of its own, and its code for blocks counts on that.
        check(values.dtype.kind not in "mMU", "a dtype is not valid")
    found = values.shape
    check(found == shape or (1, *found) == shape, "a block does not fit its axes")


def _block(data: Values, positions: BlockPlacement, ndim: int) -> Block:
    block = new_block(ensure_block_shape(values_from(data), ndim), positions, ndim=ndim)
    block.refs.add_reference(_OTHER_READER)
    return block


def _holding(cls: type[NDFrame], manager: object, attrs: Attrs, duplicates: bool) -> NDFrame:
    value = object.__new__(cls)
    NDFrame.__init__(value, manager)
    object.__setattr__(value, "_attrs", attrs)
    value._flags._allows_duplicate_labels = duplicates  # the setter would hash every label
    return value


def _series_data(series: pd.Series) -> object:
    return {
        "values": plain(series._values),
        "name": series._name,
        "index": series.index,
        "attrs": series._attrs,
        "allows_duplicate_labels": series._flags.allows_duplicate_labels,
    }


def _check_series(values: Values, index: pd.Index, **_: object) -> None:
    _check_block(values, (len(index),))


def _series(
    values: Values, name: object, index: pd.Index, attrs: Attrs, allows_duplicate_labels: bool
) -> pd.Series:
    manager = SingleBlockManager(_block(values, BlockPlacement(slice(0, len(index))), 1), index)
    series = _holding(pd.Series, manager, attrs, allows_duplicate_labels)
    object.__setattr__(series, "_name", name)  # the setter would hash it
    return series


def _frame_data(frame: pd.DataFrame) -> object:
    blocks, (columns, index) = frame._mgr.blocks, frame._mgr.axes
    return {
        "columns": columns,
        "positions": [block.mgr_locs.as_array.tolist() for block in blocks],
        "blocks": [plain(block.values) for block in blocks],
        "index": index,
        "attrs": frame._attrs,
        "allows_duplicate_labels": frame._flags.allows_duplicate_labels,
    }


def _check_frame(
    columns: pd.Index,
    positions: list[list[int]],
    blocks: list[Values],
    index: pd.Index,
    **_: object,
) -> None:
    taken = sorted([position for part in positions for position in part])
    is_whole = len(taken) == len(columns) and taken == list(range(len(taken)))
    check(is_whole and len(blocks) == len(positions), "its blocks do not hold each column once")
    rows = len(index)
    for values, part in zip(blocks, positions, strict=True):
        _check_block(values, (len(part), rows))


def _frame(
    columns: pd.Index,
    positions: list[list[int]],
    blocks: list[Values],
    index: pd.Index,
    attrs: Attrs,
    allows_duplicate_labels: bool,
) -> pd.DataFrame:
    built = [
        _block(values, BlockPlacement(np.array(part, np.intp)), 2)
        for values, part in zip(blocks, positions, strict=True)
    ]
    manager = BlockManager(tuple(built), [columns, index], verify_integrity=False)
    return _holding(pd.DataFrame, manager, attrs, allows_duplicate_labels)


DECOMPOSERS = [
    Codec(
        PANDAS,
        pd.Series,
        {"values": VALUES, "name": ANY, **_COMMON},
        _series_data,
        _series,
        check=_check_series,
        advice=_ADVICE,
    ),
    Codec(
        PANDAS,
        pd.DataFrame,
        {"columns": INDEX, "positions": ListOf(ListOf(int)), "blocks": ListOf(VALUES), **_COMMON},
        _frame_data,
        _frame,
        check=_check_frame,
        advice=_ADVICE,
    ),
]
