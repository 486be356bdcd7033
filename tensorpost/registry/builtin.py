"""The decomposers that every registry starts with, loaded a family at a time when first met.

A user's decomposer for the same type wins over a built-in one. The built-in one still reads its own
name, so stored messages stay readable, unless the user takes that name with `replace=True`.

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


class _Family:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._loaded: list[dict[type | str, Binding]] = []

    def bindings(self) -> dict[type | str, Binding]:
        if not self._loaded:  # a lock held across imports could deadlock, so the first result wins
            bound = [bind(decomposer, built_in=True) for decomposer in self._loader()]
            self._loaded.append({key: binding for binding in bound for key in binding.known_as()})
        return self._loaded[0]


_by_name: dict[str, list[_Family]] = {}
_by_module: dict[str, list[_Family]] = {}


def provide_family(names: Iterable[str], modules: Iterable[str], loader: Loader) -> None:
    """Declare a family, whose names start with one of `names` and whose types are defined in or
    below one of `modules`. If several families could hold a type, they are loaded in this order.
    """
    family = _Family(loader)
    for table, prefixes in (_by_name, names), (_by_module, modules):
        for prefix in prefixes:
            table.setdefault(prefix, []).append(family)


def find(key: type | str) -> Binding | None:
    """Return the built-in binding of an exact type or a name.

    Raises ImportError if the family's library is missing.
    """
    table, text = (_by_name, key) if isinstance(key, str) else (_by_module, str(key.__module__))
    words = text.split(".", 6)
    for length in range(1, len(words) + 1):
        for family in table.get(".".join(words[:length]), ()):
            found = family.bindings().get(key)
            if found is not None:
                return found
    return None


def find_if_installed(key: type | str) -> Binding | None:
    """Do as `find` does, but return None if the library is missing."""
    try:
        return find(key)
    except ImportError:
        return None
