"""Exact numbers, UUIDs, paths and the standard random generator."""

from __future__ import annotations

import pathlib
import random
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

from tensorpost.codecs.simple import Simple, check, exactly, list_of
from tensorpost.errors import EncodeError

_FRACTION_BITS = 1 << 16  # building a Fraction takes a gcd, in quadratic time


def _fraction_terms(value: Fraction) -> list[int]:
    terms = [int(value.numerator), int(value.denominator)]
    if any(term.bit_length() > _FRACTION_BITS for term in terms):
        raise EncodeError(f"a Fraction's terms may have {_FRACTION_BITS} bits; send them as ints")
    return terms


def _fraction(data: Any) -> Fraction:
    numerator, denominator = list_of(int, data)
    check(max(numerator.bit_length(), denominator.bit_length()) <= _FRACTION_BITS, "it is too long")
    return Fraction(numerator, denominator)


def _path(cls: type) -> Simple:
    return Simple(cls, f"pathlib.{cls.__name__}", str, lambda text: cls(exactly(str, text)))


def _random(state: Any) -> random.Random:
    generator = random.Random(0)
    generator.setstate(exactly(tuple, state))
    return generator


_PATHS = pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.PosixPath, pathlib.WindowsPath

DECOMPOSERS = [
    # The exponent's case follows the thread's decimal context, and equal values need equal bytes.
    Simple(
        Decimal, "decimal.Decimal", lambda v: str(v).upper(), lambda d: Decimal(exactly(str, d))
    ),
    Simple(Fraction, "fractions.Fraction", _fraction_terms, _fraction),
    Simple(UUID, "uuid.UUID", lambda value: value.bytes, lambda d: UUID(bytes=exactly(bytes, d))),
    Simple(random.Random, "random.Random", random.Random.getstate, _random, identity=True),
    *map(_path, _PATHS),
]
