"""cloudpickle, for what has no decomposer. The arrays inside still go through the table."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any

import cloudpickle
import numpy as np

from tensorpost.codecs.simple import Simple
from tensorpost.registry.binding import bind
from tensorpost.wire.table import PICKLE


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        torch = sys.modules.get("torch")
        self._tensor_types = (torch.Tensor, torch.nn.Parameter) if torch else ()
        self._positions: dict[int, int] = {}
        self.arrays: list[Any] = []

    def persistent_id(self, value: Any) -> Any:
        """The array's position, and at its first mention the attributes that it was given."""
        cls = type(value)
        if cls not in self._tensor_types and (cls is not np.ndarray or value.dtype.hasobject):
            return None
        if id(value) in self._positions:
            return self._positions[id(value)], None
        self._positions[id(value)] = len(self.arrays)
        self.arrays.append(value)
        return len(self.arrays) - 1, getattr(value, "__dict__", None) or None


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: bytes, arrays: list[Any]) -> None:
        super().__init__(io.BytesIO(stream))
        self._arrays = arrays

    def persistent_load(self, pid: Any) -> Any:
        position, attributes = pid
        if attributes:
            vars(self._arrays[position]).update(attributes)
        return self._arrays[position]


def _decompose(value: Any) -> Any:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return [file.getvalue(), pickler.arrays]


BINDING = bind(Simple(object, PICKLE, _decompose, lambda data: _Unpickler(*data).load()))
