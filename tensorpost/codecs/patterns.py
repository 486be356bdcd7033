"""Compiled regular expressions. The receiver compiles the text again, and matches nothing."""

from __future__ import annotations

import re
from typing import Any

from tensorpost.codecs.simple import check, checked_by_sender, exactly, one_of, small_fallback
from tensorpost.wire.scans import once

_MAX_LENGTH = 1 << 16  # compiling can take time in the square of the length
_FLAGS = int(re.A | re.I | re.L | re.M | re.S | re.U | re.X)  # not DEBUG, which prints


def _check(text: Any, flags: Any) -> None:
    check(len(one_of((str, bytes), text)) <= _MAX_LENGTH, f"it is longer than {_MAX_LENGTH:,}")
    check(not exactly(int, flags) & ~_FLAGS, "it has a flag for debugging")


def _decompose(pattern: re.Pattern[Any]) -> Any:
    with checked_by_sender("send its .pattern"):
        _check(pattern.pattern, pattern.flags)
    return [pattern.pattern, pattern.flags]


def _recompose(data: Any) -> Any:
    text, flags = exactly(list, data)
    _check(text, flags)
    return once(("compile", flags), [text], lambda: re.compile(text, flags))


DECOMPOSERS = [small_fallback("re", re.Pattern, _decompose, _recompose)]
