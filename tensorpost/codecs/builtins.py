"""The builtins that the format has no node for."""

from __future__ import annotations

from types import EllipsisType
from typing import Any

from tensorpost.codecs.simple import Simple, exactly, list_of
from tensorpost.errors import EncodeError

_RANGE_BITS = 4096  # building a range divides its bounds, in quadratic time


def _range_bounds(value: range) -> list[int]:
    bounds = [value.start, value.stop, value.step]
    if any(bound.bit_length() > _RANGE_BITS for bound in bounds):
        raise EncodeError(
            f"a range's bounds may have {_RANGE_BITS} bits at most; send them as ints"
        )
    return bounds


def _range(data: Any) -> range:
    if any(bound.bit_length() > _RANGE_BITS for bound in list_of(int, data)):
        raise ValueError
    return range(*data)


DECOMPOSERS = [
    Simple(
        complex,
        "builtins.complex",
        lambda z: [z.real, z.imag],
        lambda d: complex(*list_of(float, d)),
    ),
    Simple(range, "builtins.range", _range_bounds, _range),
    Simple(
        slice,
        "builtins.slice",
        lambda s: [s.start, s.stop, s.step],
        lambda d: slice(*exactly(list, d)),
    ),
    Simple(EllipsisType, "builtins.ellipsis", lambda _: None, lambda _: ...),
]
