"""The standard library's random generator."""

from __future__ import annotations

import random

from tensorpost.codecs.codec import Codec
from tensorpost.registry.shapes import OneOf, TupleOf


def _recompose(version: int, words: tuple[int, ...], next_gauss: float | None) -> random.Random:
    generator = random.Random(0)
    generator.setstate((version, words, next_gauss))
    return generator


_STATE = int, TupleOf(int, 625), OneOf(None, float)
DECOMPOSERS = [Codec("random", random.Random, _STATE, random.Random.getstate, _recompose)]
