"""The decomposers that every registry starts with, loaded a family at a time when first met.

There are two kinds. A *reserved* one is registered from the start, so replacing it takes
`replace=True`; its family is the top-level module of its type, and the first word of its name.
A *fallback* yields to anything that a user registers, for its type or for a base with
`subclasses=True`. It is named `tensorpost.<family>.<Type>`, which no user's name can be, so its
messages stay readable beside the user's own. New built-in decomposers are always fallbacks.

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

_FALLBACK = "tensorpost."

_loaders: dict[str, Loader] = {}
_families: dict[str, dict[Any, Binding]] = {}
_fallback_families: dict[str, str] = {}  # by the module of their types


def provide(family: str, loader: Loader) -> None:
    """Declare a family of reserved decomposers."""
    _loaders[family] = loader


def provide_fallbacks(family: str, modules: Iterable[str], loader: Loader) -> None:
    """Declare a family of fallbacks, for types that are defined in or below `modules`."""
    _loaders[_FALLBACK + family] = loader
    _fallback_families.update(dict.fromkeys(modules, _FALLBACK + family))


def find(key: type | str) -> Binding | None:
    """The reserved binding of an exact type or a name.

    Raises ImportError if the family's library is missing.
    """
    family = (key if isinstance(key, str) else str(key.__module__)).partition(".")[0]
    return _in_family(family, key)


def fallback(key: type | str) -> Binding | None:
    """The fallback for an exact type or a name. Ask only when nothing registered has answered.

    Raises ImportError if the family's library is missing.
    """
    if isinstance(key, str):
        return _in_family(".".join(key.split(".", 2)[:2]), key)
    module = str(key.__module__)
    while module and module not in _fallback_families:
        module = module.rpartition(".")[0]
    return _in_family(_fallback_families[module], key) if module else None


def _in_family(family: str, key: type | str) -> Binding | None:
    if family not in _families:
        if family not in _loaders:
            return None
        bindings = [bind(decomposer, built_in=True) for decomposer in _loaders[family]()]
        found = {key: b for b in bindings for key in (b.cls, b.name, *b.aliases)}
        _families.setdefault(family, found)  # of two threads, the first wins
    return _families[family].get(key)
