"""The kinds of argument that every layer takes: switches, keys, flags, progress and timeouts.

The options of `encode` and `decode` themselves are in `engine/options.py`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Protocol

import numpy as np

from tensorpost.errors import UsageError, printable, show_type

if sys.version_info >= (3, 11):
    from typing import Unpack
else:  # pragma: no cover
    from typing_extensions import Unpack

__all__ = ["Unpack"]

DEFAULT_TIMEOUT = 30.0
_MIN_KEY_SIZE = 16


class Flag(Protocol):
    """What `cancel=` takes: a `threading.Event`, or anything like one."""

    def is_set(self) -> bool: ...


Progress = Callable[[int, int], object] | bool | None


class UnknownOptionError(UsageError, TypeError):
    """A keyword argument that the call does not have."""


def wrong_value(name: str, value: object, wanted: str, advice: str = "") -> UsageError:
    """Return the error for an argument that is not what is `wanted`."""
    is_plain = value is None or isinstance(value, (str, int, float))
    found = printable(repr(value), 60) if is_plain else f"a {show_type(type(value))}"
    return UsageError(f"{name} must be {wanted}, not {found}{advice and '; ' + advice}")


def check_switch(name: str, value: object) -> None:
    """Refuse all but a bool. The text "false" from a config file would otherwise count as true."""
    if not isinstance(value, (bool, np.bool_)):
        raise wrong_value(name, value, "True or False")


def check_key(name: str, key: object) -> None:
    """Refuse a key that is too short or is not bytes. The error never shows the key."""
    if not isinstance(key, bytes) or len(key) < _MIN_KEY_SIZE:
        raise UsageError(
            f"{name} must be at least {_MIN_KEY_SIZE} secret bytes, such as secrets.token_bytes(32)"
        )
