"""The large parts of a value: runs of bytes, and arrays that `arrays=` may have made tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, TypeVar, Union

import numpy as np

from tensorpost.arrays.numpy_memory import Array
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.memory import Bytes
from tensorpost.codecs.codec import check
from tensorpost.registry.shapes import Int, ListOf, Loaded, OneOf
from tensorpost.wire.budget import once, reserve

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

Blob = bytes | Buffer
Part = Union[Array, "torch.Tensor"]

BLOB = OneOf(bytes, Buffer)
ARRAY = OneOf(np.ndarray, Loaded("torch", "Tensor"))
SIZES = ListOf(Int(0, (1 << 63) - 1), 64)  # the shape of an array

_SHORT = 4096  # shorter runs of bytes go in the tree, and shorter arrays are not worth a memo


def blob(size: int, read: Callable[[int, int], Bytes]) -> Blob:
    """Return a run of bytes that is read a chunk at a time, if it is long."""
    return bytes(read(0, size)) if size < _SHORT else Buffer(size, read)


def blob_of(view: memoryview) -> Blob:
    """Return a `blob` of a flat view of bytes, which is not copied if it is long."""
    if len(view) < _SHORT:
        return view.tobytes()
    return Buffer(len(view), lambda offset, n: view[offset : offset + n])


def content_of(data: Blob) -> Bytes:
    """Return the bytes of a `blob`, and charge for a copy of them."""
    if isinstance(data, bytes):  # the check of its shape has charged for it
        return data
    reserve(data.size)
    return data.read(0, data.size)


def as_numpy(part: Part) -> Array:
    """Return a part that was sent as a numpy array, whatever `arrays=` has made of it."""
    if isinstance(part, np.ndarray):
        return part
    return (part if part.is_cpu else once("to host", [part], part.cpu)).numpy()


def vector(part: Part, *dtypes: str) -> Array:
    """Return a part that must have one axis, and one of these dtypes."""
    array = as_numpy(part)
    check(array.ndim == 1 and array.dtype in dtypes, "an array has the wrong shape or dtype")
    return array


def scanned(question: Hashable, arrays: Sequence[Array], scan: Callable[..., T]) -> T:
    """Return `scan(*arrays)`. Long arrays are read once, however often a message names them."""
    for array in arrays:
        if array.nbytes >= _SHORT:
            return once(question, arrays, lambda: scan(*arrays))
    return scan(*arrays)


def bounds_of(array: Array) -> tuple[int, int]:
    """Return the least and the greatest of a vector of integers, or `(0, -1)` if it is empty."""
    return scanned("bounds", (array,), _bounds) if len(array) else (0, -1)


def _bounds(array: Array) -> tuple[int, int]:
    # On a short array, `min` and `max` take five times as long.
    return array.item(array.argmin()), array.item(array.argmax())
