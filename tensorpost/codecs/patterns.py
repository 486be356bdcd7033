"""Compiled regular expressions. The receiver compiles the text again, and matches nothing."""

from __future__ import annotations

import re
from functools import lru_cache

from tensorpost.codecs.codec import Codec, check
from tensorpost.registry.shapes import OneOf
from tensorpost.wire.budget import spend

_MAX_LENGTH = 1 << 16
_FLAGS = int(re.A | re.I | re.L | re.M | re.S | re.U | re.X)  # not DEBUG, which prints
_WIDE = r"\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|[^\x00-\xff]"
# Whatever may be a range that ends beyond Latin-1. Its start is known only if that is wide too.
_WIDE_RANGE = re.compile(rf"(?:({_WIDE})-|-)(?=\\?({_WIDE}|\\N))")
_BASIC_PLANE = 1 << 16


def _code_point(written: str, unknown: int) -> int:
    if len(written) == 1:
        return ord(written)
    return int(written[2:], 16) if len(written) > 2 else unknown


@lru_cache(64)
def _compile_cost(text: str | bytes) -> int:
    """Estimate the work of compiling a pattern, which its length alone does not show.

    Python fills a table of the whole basic plane for a set of characters, one member of each range
    at a time, and it factors common prefixes out of alternatives in quadratic time.
    """
    cost = 512 * len(text) + len(text) ** 2 // 256
    if isinstance(text, str):
        cost += 4096 * text.count("[")
        for first, last in _WIDE_RANGE.findall(text):
            stop = min(_code_point(last, _BASIC_PLANE), _BASIC_PLANE)
            cost += 4096 + 16 * max(0, stop - _code_point(first, 0))
    return cost


def _check(text: str | bytes, flags: int) -> None:
    check(len(text) <= _MAX_LENGTH, f"it is longer than {_MAX_LENGTH:,}")
    check(not flags & ~_FLAGS, "it has a flag for debugging")
    spend(_compile_cost(text))


DECOMPOSERS = [
    Codec(
        "tensorpost.re",
        re.Pattern,
        [OneOf(str, bytes), int],
        lambda pattern: [pattern.pattern, pattern.flags],
        re.compile,
        check=_check,
        advice="send its .pattern",
    )
]
