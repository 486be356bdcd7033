"""`memoryview`. It arrives in C order, over memory of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorpost.codecs.parts import content_of, joined, vector
from tensorpost.codecs.simple import check, exactly, fallback, list_of
from tensorpost.errors import EncodeError

_FORMATS = frozenset("cbB?hHiIlLqQnNfdP")  # what `memoryview.cast` takes in every Python


def _decompose(view: memoryview) -> Any:
    if view.format not in _FORMATS or (view.ndim > 1 and not view.nbytes):
        raise EncodeError(
            "a view of this format or shape cannot be rebuilt; send numpy.asarray(view)"
        )
    flat = view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()
    # Bytes arrive read-only and hashable, and an array arrives writable.
    data = joined([flat]) if view.readonly else np.frombuffer(flat, np.uint8)
    return {
        "format": view.format,
        "shape": list(view.shape or ()),
        "readonly": view.readonly,
        "data": data,
    }


def _recompose(data: Any) -> Any:
    code: Any = exactly(str, data["format"])
    shape, readonly = list_of(int, data["shape"]), exactly(bool, data["readonly"])
    check(code in _FORMATS, "its format is unknown")
    flat = memoryview(content_of(data["data"]) if readonly else vector(data["data"], "u1").data)
    view = flat.cast(code) if len(shape) == 1 else flat.cast(code, shape)
    check(list(view.shape or ()) == shape, "its bytes do not fill its shape")
    return view.toreadonly() if readonly else view


DECOMPOSERS = [fallback("builtins", memoryview, _decompose, _recompose)]
