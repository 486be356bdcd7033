"""Finds a preset's members in the installed version of a library."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator, Mapping

from tensorpost.registry.functions import is_function


def named_in(patterns: Mapping[str, str]) -> Iterator[tuple[str, object]]:
    """Yield each module's name with those of its globals whose names match its pattern."""
    for name, pattern in patterns.items():
        try:
            module = importlib.import_module(name)
        except ImportError:  # this version of the library does not have it
            continue
        matches = re.compile(pattern).fullmatch
        yield from ((name, item) for key, item in list(vars(module).items()) if matches(key))


def classes_in(patterns: Mapping[str, str]) -> Iterator[type]:
    """Yield the matching classes that these modules, or modules below them, define."""
    for name, item in named_in(patterns):
        # The classes of some compiled modules know only the last word of their module's name.
        homes = f"{name}.", f"{name.rpartition('.')[2]}."
        if isinstance(item, type) and f"{item.__module__}.".startswith(homes):
            yield item


def functions_in(patterns: Mapping[str, str]) -> Iterator[object]:
    """Yield the matching functions of these modules."""
    for _, item in named_in(patterns):
        if is_function(item) and getattr(item, "__name__", "") != "<lambda>":
            yield item


def methods_of(cls: type, pattern: str) -> Iterator[object]:
    """Yield the matching functions that a class defines, which its instances keep as attributes."""
    return (getattr(cls, name) for name in vars(cls) if re.fullmatch(pattern, name))
