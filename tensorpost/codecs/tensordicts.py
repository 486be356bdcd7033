"""`TensorDict`, its lazy stacks, and the values in them that are not tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
)

from tensorpost.codecs.codec import Codec, check
from tensorpost.codecs.parts import SIZES
from tensorpost.registry.shapes import ANY, DictOf, Instance, ListOf, OneOf
from tensorpost.wire.budget import charge

_STACKS = LazyStackedTensorDict, NonTensorStack
_COLLECTION = OneOf(TensorDict, NonTensorData, *_STACKS)
_SETTINGS = {
    "batch_size": SIZES,
    "names": OneOf(None, ListOf(OneOf(str, None), 64)),
    "has_device": bool,
    "locked": bool,
}

Names = list[str | None] | None


def _settings(value: TensorDictBase) -> dict[str, object]:
    return {
        "batch_size": list(value.batch_size),
        "names": list(value.names) if value._has_names() else None,
        "has_device": value.device is not None,
        "locked": value.is_locked,
    }


def _device(items: Iterable[object], has_device: bool) -> torch.device | None:
    """Return where the tensors arrived, at any depth. A message never chooses the device.

    The library walks nested items too, as often as they are named, so the walk is charged.
    """
    devices, pending = set(), list(items)
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            devices.add(item.device)
        elif isinstance(item, TensorDict):
            charge(item._tensordict)
            pending += item._tensordict.values()
        elif isinstance(item, _STACKS):
            charge(item.tensordicts)
            pending += item.tensordicts
    if not has_device:
        return None
    check(len(devices) <= 1, "its tensors are on several devices")
    return devices.pop() if devices else torch.device("cpu")


def _tensordict(
    items: dict[str, object], batch_size: list[int], names: Names, has_device: bool, locked: bool
) -> TensorDict:
    device = _device(items.values(), has_device)
    value = TensorDict(items, batch_size=batch_size, names=names, device=device)
    return value.lock_() if locked else value


def _non_tensor(
    data: object,
    metadata: dict[object, object] | None,
    batch_size: list[int],
    names: Names,
    has_device: bool,
    locked: bool,
) -> NonTensorData:
    value = NonTensorData(None, batch_size=batch_size, names=names, device=_device((), has_device))
    # The constructor would look into the data, which can be any object.
    value._non_tensordict.update(data=data, _metadata=metadata)
    return value.lock_() if locked else value


def _stack(cls: type[TensorDictBase]) -> Codec[TensorDictBase]:
    def recompose(
        items: list[TensorDictBase],
        stack_dim: int,
        batch_size: list[int],
        names: Names,
        has_device: bool,
        locked: bool,
    ) -> TensorDictBase:
        check(0 <= stack_dim < len(batch_size), "its stack dimension is out of range")
        device, inner = (
            _device(items, has_device),
            batch_size[:stack_dim] + batch_size[stack_dim + 1 :],
        )
        empty = {} if items else {"batch_size": inner, "device": device}
        value = cls(*items, stack_dim=stack_dim, stack_dim_name=names and names[stack_dim], **empty)
        return value.lock_() if locked else value

    return _codec(
        cls,
        {"items": ListOf(_COLLECTION), "stack_dim": int},
        lambda stack: {"items": list(stack.tensordicts), "stack_dim": stack.stack_dim},
        recompose,
    )


def _codec(
    cls: type[TensorDictBase],
    fields: dict[str, object],
    decompose: Callable[[TensorDictBase], dict[str, object]],
    recompose: Callable[..., TensorDictBase],
) -> Codec[TensorDictBase]:
    return Codec(
        "tensorpost.tensordict",
        cls,
        fields | _SETTINGS,
        lambda value: decompose(value) | _settings(value),
        recompose,
        advice="send value.to_dict()",
        exact=cls is NonTensorData,
        array_kind=None if cls is NonTensorData else "torch",
    )


DECOMPOSERS = [
    _codec(
        TensorDict,
        {"items": DictOf(str, OneOf(Instance(torch.Tensor), _COLLECTION))},
        lambda value: {"items": dict(value.items())},
        _tensordict,
    ),
    _codec(
        NonTensorData,
        {"data": ANY, "metadata": OneOf(None, dict)},
        lambda value: {"data": value.data, "metadata": value._metadata},
        _non_tensor,
    ),
    *map(_stack, _STACKS),
]
