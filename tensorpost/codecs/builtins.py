"""The builtins that the format has no node for."""

from __future__ import annotations

from tensorpost.codecs.codec import Codec, Fields, constant
from tensorpost.registry.shapes import ANY, BigInt

_BOUND = BigInt(4096)  # building a range divides its bounds, in quadratic time
_BOUNDS = Fields("start", "stop", "step")

DECOMPOSERS = [
    Codec("builtins", complex, [float, float], Fields("real", "imag"), complex, by_value=True),
    Codec("builtins", range, [_BOUND] * 3, _BOUNDS, range, advice="send a range's bounds as ints"),
    Codec("builtins", slice, [ANY] * 3, _BOUNDS, slice),
    constant("builtins", ...),
]
