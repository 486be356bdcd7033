"""`array.array`."""

from __future__ import annotations

from array import array
from typing import Any

from tensorpost.codecs.parts import blob, content_of
from tensorpost.codecs.simple import check, exactly, fallback


def _decompose(value: array[Any]) -> Any:
    def read(offset: int, n: int) -> bytes:
        # A view that outlived this call would stop the caller's array from growing.
        with memoryview(value) as view:
            return view.cast("B")[offset : offset + n].tobytes()

    return [value.typecode, value.itemsize, blob(len(value) * value.itemsize, read)]


def _recompose(data: Any) -> array[Any]:
    typecode, itemsize, content = exactly(list, data)
    value = array(exactly(str, typecode))
    check(value.itemsize == itemsize, "its items have another size here; send a numpy array")
    value.frombytes(content_of(content))
    return value


DECOMPOSERS = [fallback("array", array, _decompose, _recompose)]
