"""`TensorDict`, its lazy stacks, and the values in them that are not tensors."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict

from tensorpost.codecs.simple import Simple, check, exactly, fallback, list_of, one_of, wrapper
from tensorpost.errors import EncodeError
from tensorpost.wire.scans import charge

_STACKS = LazyStackedTensorDict, NonTensorStack
_COLLECTIONS = TensorDict, NonTensorData, *_STACKS


def _settings(value: Any) -> dict[str, Any]:
    return {
        "batch_size": list(value.batch_size),
        "names": list(value.names) if value._has_names() else None,
        "has_device": value.device is not None,
        "locked": value.is_locked,
    }


def _arguments(data: Any, items: list[Any]) -> dict[str, Any]:
    """The constructor's. The device is where the tensors arrived, never the message's choice."""
    batch_size, names = list_of(int, data["batch_size"]), data["names"]
    check(len(batch_size) <= 64 and min(batch_size, default=0) >= 0, "its batch size is not valid")
    if names is not None:
        names = [one_of((str, type(None)), name) for name in exactly(list, names)]
    devices = [tensor.device for tensor in _tensors_in(items)] or [torch.device("cpu")]
    device = devices[0] if exactly(bool, data["has_device"]) else None
    check(device is None or len(set(devices)) == 1, "its tensors are on several devices")
    return {"batch_size": batch_size, "names": names, "device": device}


def _tensors_in(items: list[Any]) -> list[torch.Tensor]:
    """At any depth. The library walks them too, as often as they are named, so this is counted."""
    tensors, pending = [], list(items)
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            tensors.append(item)
        elif type(item) is TensorDict:
            charge(item._tensordict)
            pending += item._tensordict.values()
        elif type(item) in _STACKS:
            charge(item.tensordicts)
            pending += item.tensordicts
        else:
            check(type(item) is NonTensorData, "an item is no tensor; leave out arrays=")
    return tensors


def _locked(value: Any, data: Any) -> Any:
    return value.lock_() if exactly(bool, data["locked"]) else value


def _check_items(items: dict[str, Any]) -> dict[str, Any]:
    for key, item in items.items():
        if not isinstance(item, torch.Tensor) and type(item) not in _COLLECTIONS:
            raise EncodeError(f"its item {key!r} is a {type(item).__name__}; send value.to_dict()")
    return items


def _tensordict_data(value: Any) -> Any:
    return {"items": _check_items(dict(value.items())), **_settings(value)}


def _tensordict(data: Any) -> Any:
    items = exactly(dict, data["items"])
    charge(items)
    list_of(str, list(items))
    return _locked(TensorDict(items, **_arguments(data, list(items.values()))), data)


def _non_tensor_data(value: Any) -> Any:
    return {"data": value.data, "metadata": value._metadata, **_settings(value)}


def _non_tensor(data: Any) -> Any:
    check(not isinstance(data["data"], _COLLECTIONS), "its data is a TensorDict")
    metadata = one_of((dict, type(None)), data["metadata"])
    return _locked(NonTensorData(data["data"], _metadata=metadata, **_arguments(data, [])), data)


def _stack(cls: Any) -> Simple:
    def decompose(value: Any) -> Any:
        items = list(_check_items(dict(enumerate(value.tensordicts))).values())  # type: ignore[arg-type]
        return {"items": items, "stack_dim": value.stack_dim, **_settings(value)}

    def recompose(data: Any) -> Any:
        items = [one_of(_COLLECTIONS, item) for item in exactly(list, data["items"])]
        charge(data["items"])
        arguments, axis = _arguments(data, items), exactly(int, data["stack_dim"])
        size, names = arguments["batch_size"], arguments["names"]
        check(0 <= axis < len(size), "its stack dimension is out of range")
        empty = (
            {}
            if items
            else {"batch_size": size[:axis] + size[axis + 1 :], "device": arguments["device"]}
        )
        value = cls(*items, stack_dim=axis, stack_dim_name=names and names[axis], **empty)
        return _locked(value, data)

    return wrapper(fallback("tensordict", cls, decompose, recompose))


DECOMPOSERS = [
    wrapper(fallback("tensordict", TensorDict, _tensordict_data, _tensordict)),
    fallback("tensordict", NonTensorData, _non_tensor_data, _non_tensor),
    *map(_stack, _STACKS),
]
