"""Subclasses of `numpy.ndarray` and `torch.Tensor`.

The data is `({"data": the plain array}, {"state": ...})`, so the array travels like any other.
Their reductions are not used: they copy the data, and name their library's private functions.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tensorpost.errors import DecodeError, EncodeError, show_type
from tensorpost.registry.instances import StateDecomposer, extra_of, hidden_state_in, hook_owner


class _ArraySubclass(StateDecomposer):
    def __init__(self, cls: Any, base: type) -> None:
        super().__init__(cls)
        self.reads_items = True
        self._hidden = hidden_state_in(cls, base)
        # The libraries' own hooks, and those that extend a reduction, deal in the array's data.
        owners = [hook_owner(cls, name) for name in ("__getstate__", "__setstate__")]
        self.gets_state, self.sets_state = (
            owner is not None and owner.__module__.split(".")[0] not in ("numpy", "torch")
            for owner in owners
        )
        if not self.gets_state and issubclass(cls, np.ndarray):
            self.sets_state = False

    def _check_visible(self, error: type[Exception]) -> None:
        if self._hidden:
            raise error(
                f"it keeps hidden state in {show_type(self._hidden)}, which would be lost; "
                "register a tensorpost.Decomposer for it"
            )

    def _array_in(self, data: Any, cls: type) -> Any:
        self._check_visible(DecodeError)
        if type(data[0]) is not dict or type(data[0].get("data")) is not cls:
            raise DecodeError(f"its data is not a {show_type(cls)}; leave out arrays=")
        return data[0]["data"]


class NumpySubclassDecomposer(_ArraySubclass):
    """The value is a view of the plain array, so its `__array_finalize__` runs."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, np.ndarray)

    def decompose(self, value: Any) -> Any:
        self._check_visible(EncodeError)
        array = np.ndarray.view(value, np.ndarray)
        return self._pack(self._state_of(value), {"data": array}, {})

    def recompose(self, data: Any) -> Any:
        value = self._array_in(data, np.ndarray).view(self.cls)
        self._restore(value, extra_of(data).get("state"))
        return value


class TensorSubclassDecomposer(_ArraySubclass):
    """For a subclass that holds its own data, which a wrapper such as a DTensor does not."""

    def __init__(self, cls: Any) -> None:
        self._torch = torch = sys.modules["torch"]
        super().__init__(cls, torch.Tensor)
        self._is_wrapper = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__

    def _check_visible(self, error: type[Exception]) -> None:
        if self._is_wrapper:
            raise error(
                "it defines __torch_dispatch__, so its data may lie elsewhere; "
                "register a tensorpost.Decomposer for it"
            )
        super()._check_visible(error)

    def decompose(self, value: Any) -> Any:
        self._check_visible(EncodeError)
        torch = self._torch
        with torch._C.DisableTorchFunctionSubclass():
            tensor, requires_grad = torch.Tensor.detach(value), value.requires_grad
        extra = {"requires_grad": True} if requires_grad else {}
        return self._pack(self._state_of(value), {"data": tensor}, extra)

    def recompose(self, data: Any) -> Any:
        torch, extra = self._torch, extra_of(data)
        tensor = self._array_in(data, torch.Tensor)
        with torch.inference_mode(False):
            value = torch.Tensor._make_subclass(self.cls, tensor, extra.get("requires_grad", False))
        self._restore(value, extra.get("state"))
        return value
