"""numpy as an array backend."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorpost.arrays.backend import ArrayBackend
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.numpy_memory import Array, ArrayLeaf, allocate, copied, empty
from tensorpost.buffers.access import ByteWriter
from tensorpost.wire.specs import ArraySpec


class NumpyBackend(ArrayBackend[Array]):
    """numpy's own arrays, which need no conversion."""

    name = "numpy"

    def supported_type(self) -> type[Array]:
        return np.ndarray

    def to_numpy(self, array: Array) -> Array:
        return array

    def from_numpy(self, array: Array, device: Any) -> Array:
        return array

    def _leaf(self, array: Array) -> Leaf:
        return ArrayLeaf(array)

    def _allocate(self, spec: ArraySpec, device: Any) -> ByteWriter:
        return allocate(spec)

    def _empty(self, spec: ArraySpec) -> tuple[Array, int]:
        return empty(spec)

    def _copied(self, spec: ArraySpec, data: memoryview, start: int) -> Any:
        return copied(spec, data, start)


BACKEND = NumpyBackend()
