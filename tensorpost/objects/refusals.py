"""What to tell the sender of a value that has no decomposer."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorpost.codecs.libraries import is_tensor
from tensorpost.errors import show_type
from tensorpost.registry.binding import label_of
from tensorpost.registry.derived import derive_value_type
from tensorpost.registry.registry import Registry

_OR_PICKLE = "or pass allow_pickle=True on both sides, if they trust each other"


def advice_for(value: Any, registry: Registry) -> str:
    cls = type(value)
    name = show_type(cls)
    if isinstance(value, type):
        return f"the class {show_type(value)} is not registered; register it, {_OR_PICKLE}"
    if any(label_of(known.cls) == label_of(cls) for known in registry._state[0].values()):
        return (
            f"{name} has been defined and registered again since this value was made; "
            "make the value again, or register each class with a name= of its own"
        )
    if derive_value_type(cls) is not None:
        return f"{name} is not registered; call tensorpost.register({cls.__name__}) on both sides"
    if callable(getattr(cls, "state_dict", None)):
        instead = "send its state_dict(), "
    elif is_tensor(value):
        instead = "send value.as_subclass(torch.Tensor), "
    elif isinstance(value, np.ndarray):
        instead = "send numpy.asarray(value), "
    elif isinstance(value, memoryview):
        instead = "send bytes(value), "
    elif callable(value):
        instead = "send a name for it, "
    else:
        bases = [
            base for base in (dict, list, tuple, set, str, int, float) if isinstance(value, base)
        ]
        instead = f"send {bases[0].__name__}(value), " if bases else ""
    return (
        f"{name} is not registered; {instead}register a tensorpost.Decomposer[{cls.__name__}] "
        f"with @tensorpost.register, {_OR_PICKLE}"
    )
