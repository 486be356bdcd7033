"""The decomposers that every registry starts with, loaded a family at a time when first met.

A family is the top-level module of a type, and the first word of its wire name.
The list of families is closed: a message can choose among them, but cannot add to them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tensorpost.registry.binding import Binding, bind
from tensorpost.registry.decomposer import Decomposer

Loader = Callable[[], Iterable[Decomposer[Any]]]

# The format has nodes of its own for these, so no decomposer is asked.
CORE_TYPES = frozenset(
    {type(None), bool, int, float, str, bytes, bytearray, list, tuple, dict, set, frozenset, type}
)

_loaders: dict[str, Loader] = {}
_families: dict[str, dict[Any, Binding]] = {}


def provide(family: str, loader: Loader) -> None:
    _loaders[family] = loader


def find(key: type | str) -> Binding | None:
    """By exact type or by name. Raises ImportError if the family's library is missing."""
    family = (key if isinstance(key, str) else str(key.__module__)).partition(".")[0]
    if family not in _families:
        if family not in _loaders:
            return None
        bindings = [bind(decomposer) for decomposer in _loaders[family]()]
        found = {key: b for b in bindings for key in (b.cls, b.name, *b.aliases)}
        _families.setdefault(family, found)  # of two threads, the first wins
    return _families[family].get(key)
