"""Subclasses of `numpy.ndarray` and `torch.Tensor`.

The data is `({"data": the plain array}, {"state": ...})`, so the array travels like any other.
The libraries' own reductions are not used, since they copy the data and name private functions.
A subclass that extends such a reduction still decides what its state is.
"""

from __future__ import annotations

import copy
import sys
from typing import Any

import numpy as np

from tensorpost.errors import DecodeError, EncodeError, show_type
from tensorpost.registry import reduced
from tensorpost.registry.attributes import Items, stays_behind
from tensorpost.registry.derived import Data, Derived, extra_of
from tensorpost.registry.hooks import REDUCE, STATE, hidden_state_in, hook_owner
from tensorpost.registry.names import label_of, library_of
from tensorpost.registry.shapes import ANY, Int, ListOf, Loaded, Maybe, shape_of
from tensorpost.wire.budget import copied
from tensorpost.wire.specs import is_shape

_LIBRARIES = ("numpy", "torch")
_ARRAY_STATE = 5  # the number of items in the state of a plain array
_COUNT = Int(0, (1 << 62) - 1)
_TENSOR = "__tensor__"
_BLANK_ARGUMENTS = ("(0,)", "'b'", "b'b'")


class ArraySubclassDecomposer(Derived):
    """Hides the library's hooks from the `Restorer`, as they deal in the array's own data."""

    def __init__(self, cls: type, trusted: bool, base: type) -> None:
        super().__init__(cls, trusted)
        self.reads_items = True
        restorer = self.restorer
        restorer.hidden = hidden_state_in(cls, base)
        restorer.gets_state, restorer.sets_state = (_is_own(cls, name) for name in STATE)
        restorer.reduces = any(_is_own(cls, name) for name in REDUCE)
        self._reducing = copy.copy(restorer)  # for a reduction that is not the library's

    def decompose(self, value: Any) -> Any:
        restorer = self.restorer
        restorer.check_visible(EncodeError)
        if not restorer.reduces:
            return self._with_array(value, None)
        reduction = reduced.reduction_of(value)
        function = reduction[0] if type(reduction) is tuple else self.cls
        if function is not self.cls and self._extends_reduction(reduction):
            return self._with_array(value, reduction)
        making, (items, extra) = reduced.take_apart(self._reducing, value, reduction)
        self._check_reduced(items, extra, EncodeError)
        return items, {**(extra or {}), "making": list(making)}

    def recompose(self, data: Any) -> object:
        self.restorer.check_visible(DecodeError)
        extra = extra_of(data)
        if "making" not in extra:
            return self._from_array(data[0], extra)
        making = extra["making"]
        if not self.restorer.reduces or type(making) is not list or len(making) != 3:
            raise DecodeError("its constructor's arguments have the wrong form")
        self._check_reduced(data[0], extra, DecodeError)
        value = reduced.make(self._reducing, *making)
        reduced.fill(self._reducing, value, data)
        return value

    def _extends_reduction(self, reduction: tuple[Any, ...]) -> bool:
        """Whether it is the library's own reduction, perhaps with more state."""
        return library_of(reduction[0]) in _LIBRARIES

    def _check_reduced(self, items: object, extra: Items | None, error: type[Exception]) -> None:
        """Raise `error` for the data of a reduction that the class must not be given."""

    def _with_array(self, value: Any, reduction: tuple[Any, ...] | None) -> Data:
        raise NotImplementedError

    def _from_array(self, items: object, extra: Items) -> object:
        raise NotImplementedError


def _is_own(cls: type, name: str) -> bool:
    owner = hook_owner(cls, name)
    return owner is not None and library_of(owner) not in _LIBRARIES


def _array_in(items: object, cls: type) -> Any:
    if type(items) is not dict or type(items.get("data")) is not cls:
        raise DecodeError(f"its data is not a {show_type(cls)}; leave out arrays=")
    return items["data"]


def _data(array: object, state: object, extra: Items) -> Data:
    return {"data": array}, {**extra, **({} if state is None else {"state": state})} or None


class NumpySubclassDecomposer(ArraySubclassDecomposer):
    """The value is a view of the plain array, so its `__array_finalize__` runs."""

    def __init__(self, cls: type, trusted: bool = False) -> None:
        super().__init__(cls, trusted, np.ndarray)
        # Without a `__getstate__`, a `__setstate__` expects numpy's state with additions.
        self._extends_state = self.restorer.sets_state and not self.restorer.gets_state
        self.restorer.sets_state &= self.restorer.gets_state

    def _blank(self) -> object:
        """Make the empty array that numpy's reduction starts with."""
        if issubclass(self.cls, np.ma.MaskedArray):
            return self.cls.__new__(self.cls, np.empty(0, "b"), mask=np.empty(0, bool), dtype="b")
        return np.ndarray.__new__(self.cls, (0,), "b")

    def _starts_blank(self, reduction: tuple[Any, ...]) -> bool:
        """Whether the reduction's function does no more than `_blank`, so that none is needed."""
        function, arguments = reduction[:2]
        if label_of(function).endswith("._reconstruct") and library_of(function) == "numpy":
            return True
        if not all(isinstance(part, type) or repr(part) in _BLANK_ARGUMENTS for part in arguments):
            return False
        theirs, ours = function(*arguments), self._blank()
        return (
            type(theirs) is self.cls
            and getattr(theirs, "__dict__", {}).keys() == getattr(ours, "__dict__", {}).keys()
            and getattr(theirs, "_baseclass", None) is getattr(ours, "_baseclass", None)
        )

    def _extends_reduction(self, reduction: tuple[Any, ...]) -> bool:
        if super()._extends_reduction(reduction):
            return True
        has_array = len(reduction) == 3 and _around_array(reduction[2]) is not None
        return has_array and self._extends_state and self._starts_blank(reduction)

    def _check_reduced(self, items: object, extra: Items | None, error: type[Exception]) -> None:
        # Its `__setstate__` may pass a part of the state to numpy's, which trusts that part.
        if not self._extends_state:
            return
        state = (extra or {}).get("state", items)
        for part in [state, *_parts_of(state)]:
            if type(part) is not dict and any(isinstance(i, np.dtype) for i in _parts_of(part)):
                raise error("its state holds numpy's own; register a tensorpost.Decomposer for it")

    def _with_array(self, value: Any, reduction: tuple[Any, ...] | None) -> Data:
        array, restorer = np.ndarray.view(value, np.ndarray), self.restorer
        if reduction and self._extends_state and self._starts_blank(reduction):
            state = reduction[2]
            restorer.check_for_setstate(value, state)
            if (extra := _around_array(state)) is not None:
                return {"data": array}, extra
        return _data(array, restorer.state_of(value), {})

    def _from_array(self, items: object, extra: Items) -> object:
        array, restorer = _array_in(items, np.ndarray), self.restorer
        if not self._extends_state or extra.keys().isdisjoint(("after", "around")):
            value = restorer.run(array.view, self.cls)
            restorer.set_state(value, extra.get("state"))
            if self._extends_state and not restorer.reduces:
                restorer.offer_state(value, reduced.reduction_of(value)[2])
            return value
        # numpy's part of the state is made here, as its compiled code would trust a message's.
        own = array.__reduce__()[2]
        lists: Any = extra.get("around", [[], extra.get("after")])
        _TWO_LISTS.check(lists)
        state = (*own, *lists[1]) if "after" in extra else (*lists[0], own, *lists[1])
        value = restorer.run(self._blank)
        restorer.call_setstate(value, state)
        restorer.finish(value)
        return value


_TWO_LISTS = shape_of([ListOf(ANY), ListOf(ANY)])


def _parts_of(part: Any) -> list[object]:
    if not issubclass(type(part), (tuple, list, dict)):
        return []
    copied(part)
    return list(dict.values(part) if issubclass(type(part), dict) else part)


def _around_array(state: object) -> Items | None:
    """Return what a state has besides that of a plain array, or None if it lacks that."""
    parts = state if type(state) is tuple else ()
    if _is_array_state(parts[:_ARRAY_STATE]):
        return {"after": list(parts[_ARRAY_STATE:])}
    for at, part in enumerate(parts):
        if _is_array_state(part):
            return {"around": [list(parts[:at]), list(parts[at + 1 :])]}
    return None


def _is_array_state(part: object) -> bool:
    return type(part) is tuple and len(part) == _ARRAY_STATE and isinstance(part[2], np.dtype)


class TensorSubclassDecomposer(ArraySubclassDecomposer):
    """For a subclass that holds its own data."""

    def __init__(self, cls: type, trusted: bool = False) -> None:
        self._torch = sys.modules["torch"]
        super().__init__(cls, trusted, self._torch.Tensor)

    def _with_array(self, value: Any, reduction: tuple[Any, ...] | None) -> Data:
        torch = self._torch
        with torch._C.DisableTorchFunctionSubclass():
            tensor, requires_grad = torch.Tensor.detach(value), value.requires_grad
        extra: Items = {"requires_grad": True} if requires_grad else {}
        return _data(tensor, self._state_of(value, reduction), extra)

    def _state_of(self, value: object, reduction: tuple[Any, ...] | None) -> object:
        if reduction and label_of(reduction[0]).endswith("._rebuild_from_type_v2"):
            state = self.restorer.checked_state(value, reduction[1][3] or None)
        else:
            state = self.restorer.state_of(value)
        if type(state) is dict and not self.restorer.gets_state and any(map(stays_behind, state)):
            return {name: item for name, item in state.items() if not stays_behind(name)} or None
        return state

    def _from_array(self, items: object, extra: Items) -> object:
        torch = self._torch
        tensor = _array_in(items, torch.Tensor)
        with torch.inference_mode(False):
            value = torch.Tensor._make_subclass(
                self.cls, tensor, extra.get("requires_grad") is True
            )
        self.restorer.set_state(value, extra.get("state"))
        return value


class WrapperTensorDecomposer(TensorSubclassDecomposer):
    """For a subclass with a `__torch_dispatch__`, whose data lies in the tensors that it holds.

    Its data is a dict of its attributes, in which `__tensor__` describes the wrapper itself. It is
    exact, since the wrapper's dtype and shape would not follow a change to what it holds.
    """

    container = False
    exact = True
    array_kind = "torch"

    _OUTSIDE = shape_of(
        {
            "dtype": Loaded("torch", "dtype"),
            "shape": ListOf(_COUNT, 64),
            "strides": ListOf(_COUNT, 64),
            "offset": _COUNT,
            "requires_grad": bool,
            "data": Maybe(Loaded("torch", "Tensor")),
            "state": Maybe(ANY),
        }
    )

    def decompose(self, value: Any) -> Items:
        data = super().decompose(value)
        if "making" in data[1]:
            return {_TENSOR: data}
        return {**data[0], _TENSOR: data[1]}

    def _with_array(self, value: Any, reduction: tuple[Any, ...] | None) -> Data:
        torch, state = self._torch, self._state_of(value, reduction)
        with torch._C.DisableTorchFunctionSubclass():
            if value.layout is not torch.strided:
                raise EncodeError("it wraps a sparse layout; register a Decomposer for it")
            outside = {
                "dtype": value.dtype,
                "shape": list(value.shape),
                "strides": list(value.stride()),
                "offset": value.storage_offset(),
                "requires_grad": value.requires_grad,
            }
            if value.data_ptr():  # it only intercepts operations on data of its own
                with torch._C._DisableTorchDispatch():
                    outside["data"] = torch.Tensor.detach(value)
        if type(state) is dict and _TENSOR not in state and set(map(type, state)) == {str}:
            return state, outside
        return {}, {**outside, "state": state}

    def recompose(self, data: object) -> object:
        if type(data) is not dict or _TENSOR not in data:
            raise DecodeError("its data is not that of a tensor that wraps others")
        items = dict(data)
        outside = items.pop(_TENSOR)
        if type(outside) is tuple and len(outside) == 2:
            return super().recompose(outside)
        self._OUTSIDE.check(outside)
        return super().recompose((items, outside))

    def _from_array(self, items: object, extra: Any) -> object:
        self._OUTSIDE.check(extra)
        torch, state = self._torch, items or extra.get("state")
        if "data" in extra:
            return super()._from_array(extra, {**extra, "state": state})
        if not is_shape(extra["shape"]) or len(extra["shape"]) != len(extra["strides"]):
            raise DecodeError("its shape is impossible")
        with torch.inference_mode(False):
            value = torch.Tensor._make_wrapper_subclass(
                self.cls,
                extra["shape"],
                strides=extra["strides"],
                storage_offset=extra["offset"],
                dtype=extra["dtype"],
                device=self._device_in(state, 0) or "cpu",
                requires_grad=extra["requires_grad"],
            )
        self.restorer.set_state(value, state)
        return value

    def _device_in(self, state: object, depth: int) -> object:
        """Return the device of the first tensor in a state. A wrapper lives where its data does."""
        torch = self._torch
        if issubclass(type(state), torch.Tensor):
            with torch._C.DisableTorchFunctionSubclass():
                return torch.Tensor.device.__get__(state)
        if depth == 2 or not (type(state) is dict or type(state) is list or type(state) is tuple):
            return None
        parts = list(state.values() if isinstance(state, dict) else state)[:64]
        return next(filter(None, (self._device_in(part, depth + 1) for part in parts)), None)
