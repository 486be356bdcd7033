"""`memoryview`. It arrives in C order, over memory of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorpost.codecs.codec import Codec, check
from tensorpost.codecs.parts import ARRAY, BLOB, blob_of, content_of, vector
from tensorpost.errors import EncodeError
from tensorpost.registry.shapes import Choice, Int, ListOf, OneOf

_FORMATS = frozenset("cbB?hHiIlLqQnNfdP")  # what `memoryview.cast` takes in every Python
_SHAPE = {
    "format": Choice(*_FORMATS),
    "shape": ListOf(Int(0), 64),
    "readonly": bool,
    "data": OneOf(BLOB, ARRAY),
}


def _decompose(view: memoryview) -> object:
    if view.format not in _FORMATS or (view.ndim > 1 and not view.nbytes):
        raise EncodeError(
            "a view of this format or shape cannot be rebuilt; send numpy.asarray(view)"
        )
    flat = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
    # Bytes arrive read-only and hashable, and an array arrives writable.
    data = blob_of(flat) if view.readonly else np.frombuffer(flat, np.uint8)
    shape = list(view.shape or ())
    return {"format": view.format, "shape": shape, "readonly": view.readonly, "data": data}


def _recompose(format: Any, shape: list[int], readonly: bool, data: Any) -> memoryview:
    (BLOB if readonly else ARRAY).check(data)
    flat = memoryview(content_of(data) if readonly else vector(data, "u1").data)
    view: memoryview = flat.cast(format) if len(shape) == 1 else flat.cast(format, shape)
    check(list(view.shape or ()) == shape, "its bytes do not fill its shape")
    return view.toreadonly() if readonly else view


DECOMPOSERS = [Codec("tensorpost.builtins", memoryview, _SHAPE, _decompose, _recompose)]
