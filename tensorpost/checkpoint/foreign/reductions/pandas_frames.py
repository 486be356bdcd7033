"""pandas' pickled frames, series, indexes and arrays, from release 1.0 on."""

from __future__ import annotations

from tensorpost.checkpoint.foreign.nodes import Reduction, Typed, typed
from tensorpost.checkpoint.foreign.records import (
    Call,
    Name,
    exactly,
    fields,
    integers,
    sequence,
    spend,
)
from tensorpost.checkpoint.foreign.reductions.arrow import chunked, chunked_text
from tensorpost.checkpoint.foreign.reductions.numpy_arrays import (
    array_dtype,
    dtype_part,
    number,
    objects,
    read_array,
    ticks,
)
from tensorpost.checkpoint.foreign.reductions.pandas_values import pandas

_NUMPY_ARRAYS = "numpy._reconstruct", "numpy._frombuffer"
_TIME_ARRAYS = {"M": "DatetimeArray", "m": "TimedeltaArray"}
_BEFORE_2 = "Int64Index", "UInt64Index", "Float64Index"


def _class(call: Call) -> str:
    return str(call.key).removeprefix("pandas.")


def _backing(call: Call) -> tuple[object, object, dict[str, object]]:
    """The dtype, the numpy array and the attributes of an array that wraps one of numpy's."""
    if type(call.state) is not tuple:  # before pandas 1.3
        state = fields(call.state)
        values = next(state[key] for key in ("_ndarray", "_data", "_codes") if key in state)
        return state["_dtype"] if "_dtype" in state else dtype_part(values), values, state
    dtype, values, *attributes = sequence(call.state)
    return dtype, values, fields(attributes[0] if attributes else None)


def _times(call: Call) -> object:
    dtype, values, _ = _backing(call)
    return pandas(_class(call), {"dtype": dtype, "ticks": ticks(values)})


def _categorical(call: Call) -> object:
    dtype, codes, _ = _backing(call)
    return pandas("Categorical", {"dtype": dtype, "codes": codes})


def _strings(call: Call) -> object:
    dtype, values, _ = _backing(call)
    items = [item if type(item) is str else None for item in objects(values)]
    return pandas("StringArray", {"dtype": dtype, "items": items})


def _arrow_backed(call: Call) -> object:
    state = fields(call.state)
    data = state["_pa_array"] if "_pa_array" in state else state["_data"]
    if _class(call) == "ArrowExtensionArray":
        return pandas("ArrowExtensionArray", {"dtype": state["_dtype"], "chunks": chunked(data)})
    return pandas("ArrowStringArray", {"dtype": state["_dtype"], "chunks": chunked_text(data)})


def _masked(call: Call) -> object:
    state = fields(call.state)
    return pandas(_class(call), {"data": state["_data"], "mask": state["_mask"]})


def _intervals(call: Call) -> object:
    state = fields(call.state[0] if type(call.state) is tuple else call.state)  # Cython's, or not
    ends = {"left": _values(state["_left"]), "right": _values(state["_right"])}
    return pandas("IntervalArray", {"dtype": state["_dtype"], **ends})


def _sparse(call: Call) -> object:
    state = fields(call.state)
    length, starts, *lengths = exactly(Call, state["_sparse_index"]).arguments
    parts = {"dtype": state["_dtype"], "length": length, "values": state["_sparse_values"]}
    return pandas("SparseArray", {**parts, "starts": starts, "lengths": (*lengths, None)[0]})


def _values(part: object) -> object:
    """A column's values. Older releases kept times without a zone in plain numpy arrays."""
    if exactly(Call, part).key in _NUMPY_ARRAYS and (kind := array_dtype(part).kind) in "Mm":
        return pandas(_TIME_ARRAYS[kind], {"dtype": dtype_part(part), "ticks": ticks(part)})
    return part


def _index_state(part: object) -> tuple[str, dict[str, object]]:
    cls, state = exactly(Call, part).arguments
    return exactly(Name, cls).key.removeprefix("pandas."), fields(state)


def _interval_index(state: dict[str, object]) -> Typed:
    left, right = (exactly(Call, _index_state(state[end])[1]["data"]) for end in ("left", "right"))
    subtype = dtype_part(left) if left.key in _NUMPY_ARRAYS else _backing(left)[0]
    dtype = pandas("IntervalDtype", [subtype, state["closed"]])
    return pandas("IntervalArray", {"dtype": dtype, "left": _values(left), "right": _values(right)})


def _index(call: Call) -> object:
    cls, state = _index_state(call)
    if cls == "RangeIndex":
        bounds = [number(state[key]) for key in ("start", "stop", "step")]
        return pandas(cls, {"range": typed("builtins.range", bounds), "name": state["name"]})
    if cls == "MultiIndex":
        parts = {key: list(sequence(state[key])) for key in ("levels", "codes", "names")}
        return pandas(cls, {**parts, "sortorder": state["sortorder"]})
    frequency = state.get("freq")
    if cls == "IntervalIndex":
        values: object = _interval_index(state)
    else:
        data = exactly(Call, state["data"])
        values = _values(data)
        if frequency is None and _class(data) in _TIME_ARRAYS.values():
            frequency = _backing(data)[2].get("_freq")
    return pandas(
        "Index" if cls in _BEFORE_2 else cls,
        {"values": values, "name": state["name"], "freq": frequency},
    )


def _positions(part: object) -> list[int]:
    """Which columns a block holds."""
    if exactly(Call, part).key != "builtins.slice":
        return integers(read_array(part).tolist())
    start, stop, step = exactly(Call, part).arguments
    positions = range(*integers([start, -1 if stop is None else stop, step]))
    spend(len(positions))
    return list(positions)


def _manager(state: dict[str, object]) -> tuple[list[object], list[tuple[object, object]]]:
    """The axes, and each block's values and positions."""
    manager = exactly(Call, state["_mgr"] if "_mgr" in state else state["_data"])
    if manager.state is None:
        blocks, axes = manager.arguments
        pairs = [exactly(Call, block).arguments[:2] for block in sequence(blocks)]
        return list(sequence(axes)), [(values, positions) for values, positions in pairs]
    parts = fields(fields(sequence(manager.state)[3])["0.14.1"])
    described = map(fields, sequence(parts["blocks"]))
    return list(sequence(parts["axes"])), [(b["values"], b["mgr_locs"]) for b in described]


def _common(state: dict[str, object], index: object) -> dict[str, object]:
    duplicates = fields(state.get("_flags")).get("allows_duplicate_labels", True)
    return {"index": index, "attrs": state.get("attrs", {}), "allows_duplicate_labels": duplicates}


def _series(call: Call) -> object:
    state = fields(call.state)
    (index,), ((values, _),) = _manager(state)
    name = state["_name"] if "_name" in state else state["name"]
    return pandas("Series", {"values": _values(values), "name": name, **_common(state, index)})


def _frame(call: Call) -> object:
    state = fields(call.state)
    (columns, index), blocks = _manager(state)
    parts = {
        "columns": columns,
        "positions": [_positions(positions) for _, positions in blocks],
        "blocks": [_values(values) for values, _ in blocks],
    }
    return pandas("DataFrame", {**parts, **_common(state, index)})


def _numpy_backed(call: Call) -> object:
    return pandas("NumpyExtensionArray", _backing(call)[1])


_BY_CLASS: dict[str, Reduction] = {
    "DataFrame": _frame,
    "Series": _series,
    "Categorical": _categorical,
    "IntervalArray": _intervals,
    "SparseArray": _sparse,
    **dict.fromkeys(("StringArray", "StringArrayNumpySemantics"), _strings),
    **dict.fromkeys(("NumpyExtensionArray", "PandasArray"), _numpy_backed),
    **dict.fromkeys(("DatetimeArray", "TimedeltaArray", "PeriodArray"), _times),
    **dict.fromkeys(("IntegerArray", "FloatingArray", "BooleanArray"), _masked),
    **dict.fromkeys(
        ("ArrowExtensionArray", "ArrowStringArray", "ArrowStringArrayNumpySemantics"), _arrow_backed
    ),
    **{f"_new_{kind}Index": _index for kind in ("", "Datetime", "Timedelta", "Interval")},
}
REDUCTIONS = {f"pandas.{name}": reduction for name, reduction in _BY_CLASS.items()}
