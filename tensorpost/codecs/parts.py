"""The large parts of a value: runs of bytes, and arrays that `arrays=` may have converted."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.memory import Bytes
from tensorpost.codecs.simple import check, exactly
from tensorpost.wire.scans import charge, once

Array = np.ndarray[Any, Any]

_SHORT = 4096  # shorter runs go in the tree


def blob(size: int, read: Callable[[int, int], Bytes]) -> bytes | Buffer:
    """A run of bytes that is read a chunk at a time, if it is long."""
    return bytes(read(0, size)) if size < _SHORT else Buffer(size, read)


def joined(pieces: Sequence[Any]) -> bytes | Buffer:
    """A `blob` of bytes-like pieces, which are not copied into one."""
    views = [memoryview(piece).cast("B") for piece in pieces if len(piece)]
    starts = list(accumulate(map(len, views), initial=0))

    def read(offset: int, n: int) -> Bytes:
        found = []
        index = bisect_right(starts, offset) - 1
        while n:
            skip = offset - starts[index]
            found.append(views[index][skip : skip + n])
            offset, n, index = offset + len(found[-1]), n - len(found[-1]), index + 1
        return found[0] if len(found) == 1 else b"".join(found)

    return blob(starts[-1], read)


def content_of(data: Any) -> Bytes:
    """The bytes of a `blob` that has arrived, counted as read."""
    charge(data if isinstance(data, Buffer) else exactly(bytes, data))
    return data.read(0, data.size) if isinstance(data, Buffer) else data


def as_numpy(data: Any) -> Array:
    """A part that was sent as a numpy array, whatever `arrays=` made of it."""
    if type(data) is not np.ndarray and hasattr(data, "data_ptr"):
        tensor = data
        data = tensor.numpy() if tensor.is_cpu else once("to host", [tensor], tensor.cpu).numpy()
    return exactly(np.ndarray, data)


def vector(data: Any, *dtypes: str) -> Array:
    """A part that must have one axis, and one of these dtypes."""
    array = as_numpy(data)
    check(array.ndim == 1 and array.dtype in dtypes, "an array has the wrong shape or dtype")
    return array


def bounds_of(array: Array) -> tuple[int, int]:
    """The least and the greatest of some integers, or `(0, -1)` if there are none."""
    if not array.size:
        return 0, -1
    return once("bounds", [array], lambda: (int(array.min()), int(array.max())))
