"""Registered functions. One travels as its name, and is only ever a value."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorpost.errors import UsageError
from tensorpost.registry.binding import checked_names, label_of


class NamedFunction(NamedTuple):
    """A function with its name, and then its aliases."""

    function: Any
    names: tuple[str, ...]


def is_function(target: Any) -> bool:
    """Python's and compiled functions, ufuncs, and wrappers that keep a function's name."""
    if isinstance(target, type) or not callable(target):
        return False
    return isinstance(getattr(target, "__name__", None), str)


def named_function(function: Any, name: str | None, aliases: Sequence[str] | None) -> NamedFunction:
    if name is None and needs_name(function):
        raise UsageError(
            f"{label_of(function)} has no name of its own; register it alone, with name="
        )
    name, aliases = checked_names(function, name, aliases or ())
    if any(text.startswith("tensorpost.") for text in (name, *aliases)):
        raise UsageError(f"{name} belongs to the format; pass another name=")
    return NamedFunction(function, (name, *aliases))


def needs_name(function: Any) -> bool:
    return function.__name__ == "<lambda>" or is_bound_method(function)


def is_bound_method(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    return owner is not None and type(owner).__name__ not in ("module", "PyCapsule")


class FunctionTable:
    """The functions of a registry. A table never changes, so readers need no lock."""

    def __init__(self, functions: Iterable[NamedFunction] = ()) -> None:
        self.by_id = {id(entry.function): entry for entry in functions}
        self.by_name = {name: entry for entry in self.by_id.values() for name in entry.names}

    def extended(self, added: list[NamedFunction], replace: bool) -> FunctionTable:
        table = self
        for new in added:
            rivals = [table.by_id.get(id(new.function)), *map(table.by_name.get, new.names)]
            dropped = {id(old.function): old for old in rivals if old is not None}
            for old in dropped.values():
                # The same definition, run again as in a notebook, takes over.
                repeats = old.names == new.names and (
                    label_of(old.function) == label_of(new.function)
                )
                is_twin = old.function is not new.function and (
                    needs_name(new.function) or any(old is entry for entry in added)
                )
                if not replace and (is_twin or not repeats):
                    raise UsageError(
                        f"{label_of(old.function)} is already registered as {old.names[0]!r}; "
                        "pass another name=, or replace=True to replace it"
                    )
            kept = [entry for key, entry in table.by_id.items() if key not in dropped]
            table = FunctionTable([*kept, new])
        return table
