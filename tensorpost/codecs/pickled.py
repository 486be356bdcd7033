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

    def persistent_id(self, value: Any) -> int | None:
        cls = type(value)
        if cls in self._tensor_types or (cls is np.ndarray and not value.dtype.hasobject):
            if id(value) not in self._positions:
                self._positions[id(value)] = len(self.arrays)
                self.arrays.append(value)
            return self._positions[id(value)]
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: bytes, arrays: list[Any]) -> None:
        super().__init__(io.BytesIO(stream))
        self._arrays = arrays

    def persistent_load(self, position: Any) -> Any:
        return self._arrays[position]


def _decompose(value: Any) -> Any:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return [file.getvalue(), pickler.arrays]


BINDING = bind(Simple(object, PICKLE, _decompose, lambda data: _Unpickler(*data).load()))
