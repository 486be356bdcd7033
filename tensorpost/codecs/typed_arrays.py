"""`array.array`."""

from __future__ import annotations

from array import array

from tensorpost.codecs.codec import Codec, check
from tensorpost.codecs.parts import BLOB, Blob, blob, content_of


def _decompose(value: array[int]) -> object:
    def read(offset: int, n: int) -> bytes:
        # A view that outlived this call would stop the caller's array from growing.
        with memoryview(value) as view:
            return view.cast("B")[offset : offset + n].tobytes()

    itemsize = value.itemsize
    return [value.typecode, itemsize, blob(len(value) * itemsize, read)]


def _recompose(typecode: str, itemsize: int, content: Blob) -> array[int]:
    value = array(typecode)
    check(value.itemsize == itemsize, "its items have another size here; send a numpy array")
    value.frombytes(content_of(content))
    return value


DECOMPOSERS = [Codec("tensorpost.array", array, [str, int, BLOB], _decompose, _recompose)]
