"""scipy's pickled sparse arrays and matrices. Their codec validates the indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from tensorpost.checkpoint.foreign.nodes import FileArray, Pairs, Reduction, typed
from tensorpost.checkpoint.foreign.records import Call, exactly, fields, pairs_of, sequence
from tensorpost.checkpoint.foreign.reductions.numpy_arrays import in_memory, number, objects
from tensorpost.checkpoint.foreign.reductions.numpy_dtypes import dtype_of

_Parts = dict[str, object]

# What scipy keeps or has kept on an instance. Any other attribute is the user's.
_OWN = {"_shape", "dtype", "data", "indices", "indptr", "coords", "row", "col", "offsets", "rows"}
_OWN |= {"_dict", "format", "has_canonical_format", "_has_canonical_format", "_has_sorted_indices"}
_OWN |= {"_cs_matrix__has_sorted_indices"}


def _index(part: object) -> int:
    return exactly(int, number(part))


def _values(items: Sequence[object], state: _Parts) -> FileArray:
    numbers, dtype = list(map(number, items)), dtype_of(state["dtype"])
    if dtype.kind not in "biufc" or not all(isinstance(n, int | float | complex) for n in numbers):
        raise ValueError("its values are not numbers")
    return in_memory(np.array(numbers, dtype))


def _compressed(state: _Parts, _: Call) -> _Parts:
    return {name: state[name] for name in ("data", "indices", "indptr")}


def _coordinates(state: _Parts, _: Call) -> _Parts:
    coords = list(sequence(state["coords"])) if "coords" in state else [state["row"], state["col"]]
    canonical = number(state.get("has_canonical_format")) is True
    return {"data": state["data"], "coords": coords, "has_canonical_format": canonical}


def _row_lists(state: _Parts, _: Call) -> _Parts:
    rows = [sequence(row) for row in objects(state["rows"])]
    return {
        "data": _values([item for row in objects(state["data"]) for item in sequence(row)], state),
        "indices": in_memory(np.array([_index(i) for row in rows for i in row], np.int64)),
        "indptr": in_memory(np.array([0, *accumulate(map(len, rows))], np.int64)),
    }


def _keys(state: _Parts, call: Call) -> _Parts:
    """Before scipy 1.12 the matrix was a dict itself."""
    held = state["_dict"] if "_dict" in state else call.arguments[0] if call.arguments else None
    pairs = sequence(call.pairs) if held is None else pairs_of(held)
    keys = [tuple(map(_index, sequence(k))) if type(k) is tuple else _index(k) for k in pairs[::2]]
    flat: list[object] = [half for key in keys for half in (key, None)]
    return {"data": _values(pairs[1::2], state), "keys": Pairs(flat)}


_LAYOUTS: dict[str, Callable[[_Parts, Call], _Parts]] = {
    "csr": _compressed,
    "csc": _compressed,
    "bsr": _compressed,
    "coo": _coordinates,
    "dia": lambda state, _: {"data": state["data"], "offsets": state["offsets"]},
    "lil": _row_lists,
    "dok": _keys,
}


def _sparse(layout: str, kind: str, call: Call) -> object:
    state = fields(call.state)
    shape = [_index(size) for size in sequence(state["_shape"])]
    parts = _LAYOUTS[layout](state, call)
    if attributes := {name: item for name, item in state.items() if name not in _OWN}:
        parts["attributes"] = attributes
    return typed(f"tensorpost.scipy.{layout}_{kind}", {"shape": shape, **parts})


REDUCTIONS: dict[str, Reduction] = {
    f"scipy.sparse.{layout}_{kind}": partial(_sparse, layout, kind)
    for layout in _LAYOUTS
    for kind in ("array", "matrix")
}
