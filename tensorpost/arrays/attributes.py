"""The attributes that a program sets on a tensor, such as `_no_weight_decay`.

They travel with the tensor, apart from gradients and torch's own bookkeeping. One rule says which
names a tensor may have, and both sides apply it.
"""

from __future__ import annotations

import sys
from collections.abc import Collection

from tensorpost.errors import DecodeError, EncodeError, brief
from tensorpost.registry.attributes import stays_behind
from tensorpost.wire.budget import copied

WAY_OUT = "send tensor.detach(), which has no attributes"


def attributes_of(tensor: object, besides: Collection[str] = ()) -> dict[str, object] | None:
    """The attributes that travel, or None. Raises EncodeError if a reader would refuse one."""
    found = {}
    for name, item in vars(tensor).items():
        if stays_behind(name) or name in besides:
            continue
        if not _may_set(type(tensor), name):
            raise EncodeError(f"its attribute {brief(name)} hides one of Tensor's own; {WAY_OUT}")
        found[name] = item
    return found or None


def set_attributes(array: object, attributes: dict[str, object]) -> None:
    """Give a tensor the attributes of a message. What `arrays=` made of one takes none."""
    torch = sys.modules.get("torch")
    if torch is None or not issubclass(type(array), torch.Tensor):
        return
    copied(attributes)
    for name in attributes:
        if not _may_set(type(array), name):
            raise DecodeError(f"the attribute {brief(name)} would hide one of Tensor's own")
    vars(array).update(attributes)


def _may_set(cls: type, name: object) -> bool:
    # Libraries look for protocols, such as `__array_interface__`, on the instance.
    return type(name) is str and not name.startswith("__") and not hasattr(cls, name)
