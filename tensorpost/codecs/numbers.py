"""`Decimal` and `Fraction`."""

from __future__ import annotations

from decimal import Decimal
from fractions import Fraction

from tensorpost.codecs.codec import Codec, check
from tensorpost.registry.shapes import BigInt
from tensorpost.wire.budget import spend

_TERM = BigInt(1 << 16)


def _decimal_text(value: Decimal) -> str:
    # The exponent's case follows the thread's decimal context, and equal values need equal bytes.
    return str(value).upper()


def _check_terms(numerator: int, denominator: int) -> None:
    check(denominator, "its denominator is zero")
    # Building a Fraction takes a gcd, in quadratic time.
    if cost := numerator.bit_length() * denominator.bit_length() >> 9:
        spend(cost)


DECOMPOSERS = [
    Codec("decimal", Decimal, str, _decimal_text, Decimal, by_value=True),
    Codec(
        "fractions",
        Fraction,
        [_TERM, _TERM],
        lambda value: [int(value.numerator), int(value.denominator)],
        Fraction,
        check=_check_terms,
        advice="take its terms and send them as ints",
        by_value=True,
    ),
]
