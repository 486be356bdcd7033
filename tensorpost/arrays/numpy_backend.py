"""numpy as an array backend."""

from __future__ import annotations

import numpy as np

from tensorpost.arrays.backend import ArrayBackend
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.numpy_memory import Array, ArrayLeaf, allocate, empty
from tensorpost.buffers.access import ByteWriter
from tensorpost.wire.specs import ArraySpec


class NumpyBackend(ArrayBackend[Array]):
    """numpy's own arrays, which need no conversion."""

    name = "numpy"

    def supported_type(self) -> type[Array]:
        return np.ndarray

    def to_numpy(self, array: Array) -> Array:
        return array

    def from_numpy(self, array: Array, device: object) -> Array:
        return array

    def _leaf(self, array: Array) -> Leaf:
        return ArrayLeaf(array)

    def _allocate(self, spec: ArraySpec, device: object) -> ByteWriter:
        return allocate(spec)

    _empty = staticmethod(empty)  # it runs for each array, and this spares a call in Python


BACKEND = NumpyBackend()
