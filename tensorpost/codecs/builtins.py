"""The builtins that the format has no node for."""

from __future__ import annotations

from tensorpost.codecs.codec import Codec, constant
from tensorpost.registry.shapes import ANY, BigInt

_BOUND = BigInt(4096)  # building a range divides its bounds, in quadratic time


def _bounds(value: range | slice) -> list[object]:
    return [value.start, value.stop, value.step]


DECOMPOSERS = [
    Codec("builtins", complex, [float, float], lambda z: [z.real, z.imag], complex, by_value=True),
    Codec("builtins", range, [_BOUND] * 3, _bounds, range, advice="send a range's bounds as ints"),
    Codec("builtins", slice, [ANY] * 3, _bounds, slice),
    constant("builtins", ...),
]
