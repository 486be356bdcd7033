"""Targets that take the new value as a whole, because their arrays must not be written in place.

A pandas frame or a scipy matrix may share its arrays with values that the caller never named, so it
is pointed at new ones. A tensor that wraps other tensors has state beside them.
"""

from __future__ import annotations

import sys
from typing import Any

from tensorpost.arrays.libraries import is_tensor
from tensorpost.errors import DecodeError, show_error, show_type


def can_take(target: Any) -> bool:
    """Whether the target can be changed to another value. A pandas index, for one, cannot."""
    if is_tensor(target):
        return not target.is_meta
    return hasattr(type(target), "_update_inplace") or hasattr(type(target), "tocoo")


def take(target: Any, value: Any, may_cast: bool) -> None:
    """Make `target` equal to `value`, which is of its type unless both are tensors."""
    if is_tensor(target):
        _copy_tensor(target, value, may_cast)
    elif hasattr(type(target), "_update_inplace"):  # as pandas' own `inplace=True` does
        target._update_inplace(value.copy(deep=False))
    else:
        vars(target).clear()  # it remembers whether its indices are sorted
        vars(target).update(vars(value))


def _copy_tensor(target: Any, value: Any, may_cast: bool) -> None:
    if not is_tensor(value) or value.shape != target.shape:
        raise DecodeError(f"a {show_type(type(target))} in into= has another shape than was sent")
    if value.dtype != target.dtype and not may_cast:
        raise DecodeError(f"the message has {value.dtype}, and the target {target.dtype}")
    try:
        with sys.modules["torch"].no_grad():
            names, settings = target.__tensor_flatten__()
            if type(value) is not type(target) or value.__tensor_flatten__() != (names, settings):
                target.copy_(value)  # only the class knows how to take other settings
                return
            for name in names:
                getattr(target, name).copy_(getattr(value, name))
    except Exception as error:
        raise DecodeError(
            f"a {show_type(type(target))} in into= did not take its value: {show_error(error)}; "
            "put ... in its place to get a new one"
        ) from error
