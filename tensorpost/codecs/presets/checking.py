"""The small checks from which safeguards are made. Each raises ValueError with what is wrong."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorpost.registry.hooks import per_class
from tensorpost.wire.budget import charge

Array = np.ndarray[Any, Any]


def need(condition: object, problem: str) -> None:
    """Refuse the state unless the condition holds."""
    if not condition:
        raise ValueError(problem)


def count(what: str, value: object, least: int = 0) -> int:
    """Return a whole number. Another object could claim to equal any number."""
    if not (type(value) is int or isinstance(value, np.integer)) or value < least:
        raise ValueError(f"{what} is not a whole number of at least {least}")
    return int(value)


def array(what: str, value: object, *shape: int | None) -> Array:
    """Return a plain array of this shape, in which None stands for any size."""
    if not (type(value) is np.ndarray or type(value) is np.memmap) or value.ndim != len(shape):
        raise ValueError(f"{what} is not an array with {len(shape)} axes")
    for size, expected in zip(value.shape, shape, strict=True):
        if expected is not None and size != expected:
            raise ValueError(f"{what} has the wrong shape")
    return value


def dense(what: str, *values: object) -> None:
    """Let a library convert only arrays, since a list may share its parts without end."""
    need(all(isinstance(value, np.ndarray) for value in values), f"{what} is not an array")
    charge(*values)


def indices(what: str, value: object, shape: tuple[int | None, ...], low: int, end: int) -> Array:
    """Return an array of this shape whose integers are all from `low` to just below `end`."""
    found = array(what, value, *shape)
    need(found.dtype.kind in "iu", f"{what} does not hold integers")
    charge(found)
    need(not found.size or low <= found.min() <= found.max() < end, f"{what} is out of range")
    return found


def is_a(value: object, library: str, name: str) -> bool:
    """Whether the value is an instance of the library's class of that name."""
    return (library, name) in _ancestry(type(value))


@per_class
def _ancestry(cls: type) -> set[tuple[str, str]]:
    return {(base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__}
