"""`DataFrame` and `Series`.

A frame travels as pandas holds it: in blocks, each an array and the positions of its columns. So
a wide frame is one array in the table, and neither side copies it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from pandas._libs.internals import BlockPlacement
from pandas.core.internals.blocks import ensure_block_shape, maybe_coerce_values, new_block
from pandas.core.internals.managers import BlockManager, SingleBlockManager

from tensorpost.codecs.pandas_arrays import values_from
from tensorpost.codecs.simple import check, exactly, fallback, list_of
from tensorpost.wire.scans import charge, follow

# Shallow copies of a frame share memory, which arrives tied, and yet a write to one must not show
# in another. pandas copies a block before a write if another block refers to its memory, so every
# block that arrives is told that this one does.
_OTHER_READER = new_block(np.empty(0), BlockPlacement(slice(0, 0)), ndim=1)


def _block(data: Any, positions: Any, shape: tuple[int, ...]) -> Any:
    values = values_from(data)
    # pandas keeps these in arrays of its own, and would convert them.
    check(type(values) is not np.ndarray or values.dtype.kind not in "mMU", "a dtype is not valid")
    values = ensure_block_shape(maybe_coerce_values(values), len(shape))
    is_column = values.ndim == 1 and shape == (1, len(values))
    check(values.shape == shape or is_column, "a block does not fit its axes")
    block = new_block(values, BlockPlacement(positions), ndim=len(shape))
    block.refs.add_reference(_OTHER_READER)
    return block


def _axis(data: Any) -> Any:
    check(isinstance(data, pd.Index), "an axis is not an index")
    return data.view()  # so that renaming it renames no other frame's


def _common(value: Any) -> dict[str, Any]:
    duplicates = value.flags.allows_duplicate_labels
    return {"index": value.index, "attrs": value.attrs, "allows_duplicate_labels": duplicates}


def _finished(cls: Any, manager: Any, data: Any) -> Any:
    value = cls._from_mgr(manager, manager.axes)
    value._attrs = exactly(dict, data["attrs"])
    # The setter would hash every label.
    value.flags._allows_duplicate_labels = exactly(bool, data["allows_duplicate_labels"])
    return value


def _series_data(series: Any) -> Any:
    return {"values": series._values, "name": series.name, **_common(series)}


def _series(data: Any) -> Any:
    index = _axis(data["index"])
    block = _block(data["values"], slice(0, len(index)), (len(index),))
    series = _finished(pd.Series, SingleBlockManager(block, index), data)
    follow([data["name"]])
    series.name = data["name"]
    return series


def _frame_data(frame: Any) -> Any:
    blocks = frame._mgr.blocks
    return {
        "columns": frame.columns,
        "positions": [block.mgr_locs.as_array.tolist() for block in blocks],
        "blocks": [block.values for block in blocks],
        **_common(frame),
    }


def _frame(data: Any) -> Any:
    index, columns = _axis(data["index"]), _axis(data["columns"])
    charge(exactly(list, data["positions"]), *(exactly(list, part) for part in data["positions"]))
    positions = [list_of(int, part) for part in data["positions"]]
    taken = sorted(position for part in positions for position in part)
    is_whole = len(taken) == len(columns) and taken == list(range(len(taken)))
    check(is_whole, "its blocks do not hold each column once")
    blocks = tuple(
        _block(values, np.array(part, np.intp), (len(part), len(index)))
        for values, part in zip(exactly(list, data["blocks"]), positions, strict=True)
    )
    return _finished(pd.DataFrame, BlockManager(blocks, [columns, index]), data)


DECOMPOSERS = [
    fallback("pandas", pd.Series, _series_data, _series),
    fallback("pandas", pd.DataFrame, _frame_data, _frame),
]
for _decomposer in DECOMPOSERS:  # any number of cells may hold one object
    _decomposer.stores_data = True
