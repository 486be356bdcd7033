"""Registered functions. One travels as its name, and decoding calls only a constructor."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any, NamedTuple

from tensorpost.errors import UsageError
from tensorpost.registry.binding import checked_names
from tensorpost.registry.names import label_of, owner_class


class NamedFunction(NamedTuple):
    """A function with its name, and then its aliases."""

    function: object
    names: tuple[str, ...]
    trusted: bool = False


class Constructor:
    """Stands for the function of a reduction, and travels as that function's name with `()`.

    It is not callable, so a message that puts it elsewhere gains nothing.
    """

    __slots__ = ("cls", "function", "trusted")

    def __init__(self, function: Any, cls: type | None = None, trusted: bool = False) -> None:
        self.function, self.trusted = function, trusted
        self.cls = cls  # on the sender, the class whose reduction names it


def is_function(target: object) -> bool:
    """Whether it is a function, a ufunc, or a wrapper that keeps a function's name."""
    if isinstance(target, type) or not callable(target):
        return False
    return isinstance(getattr(target, "__name__", None), str)


def named_function(
    function: object, name: str | None, aliases: Iterable[str] | None, trusted: bool = False
) -> NamedFunction:
    """Check the names under which a function is to be registered."""
    if name is None and needs_name(function):
        raise UsageError(
            f"{label_of(function)} has no name of its own; register it alone, with name="
        )
    name, aliases = checked_names(function, name, aliases or ())
    if any(text.startswith("tensorpost.") for text in (name, *aliases)):
        raise UsageError(f"{name} belongs to the format; pass another name=")
    return NamedFunction(function, (name, *aliases), trusted)


def needs_name(function: object) -> bool:
    """Whether other functions may have the same default name."""
    is_lambda = getattr(function, "__name__", None) == "<lambda>"
    return is_lambda or (is_bound_method(function) and owner_class(function) is None)


def is_bound_method(function: object) -> bool:
    """A compiled function has a `__self__` too, which is its module or a capsule."""
    if not isinstance(function, (MethodType, BuiltinMethodType)):
        return False
    owner = function.__self__
    is_home = isinstance(owner, ModuleType) or type(owner).__name__.startswith(_HOLDERS)
    return owner is not None and not is_home


_HOLDERS = ("PyCapsule", "pybind11_")


def function_of(method: Any) -> object:
    """Return the function of a bound method, as its class holds it."""
    if isinstance(method, MethodType):
        return method.__func__
    return getattr(type(method.__self__), method.__name__, None)


def _key(function: Any) -> Hashable:
    # Each look-up of a class method makes a new object.
    owner = owner_class(function)
    return id(function) if owner is None else (id(owner), function.__name__)


class FunctionTable:
    """Some functions of a registry. A table never changes, so readers need no lock."""

    def __init__(self, functions: Iterable[NamedFunction] = ()) -> None:
        self.entries = {_key(entry.function): entry for entry in functions}
        self.by_name = {name: entry for entry in self.entries.values() for name in entry.names}

    def entry_of(self, function: object) -> NamedFunction | None:
        """Return the registration of this function, if it has one."""
        return self.entries.get(_key(function))

    def extended(self, added: list[NamedFunction], replace: bool) -> FunctionTable:
        """Return a table with these functions too. Raises UsageError if a name is taken."""
        if not added:
            return self
        table, new_ones = FunctionTable(self.entries.values()), set()
        for new in added:
            rivals = [table.entry_of(new.function), *map(table.by_name.get, new.names)]
            for key, old in {_key(old.function): old for old in rivals if old is not None}.items():
                is_same = key == _key(new.function)
                # The same definition takes over when it is run again, as in a notebook.
                repeats = old.names == new.names and (
                    label_of(old.function) == label_of(new.function)
                )
                is_twin = not is_same and (needs_name(new.function) or key in new_ones)
                if not replace and (is_twin or not repeats):
                    raise UsageError(
                        f"{label_of(old.function)} is already registered as {old.names[0]!r}; "
                        "pass another name=, or replace=True to replace it"
                    )
                if is_same and old.trusted and not replace:
                    new = old
                del table.entries[key]
                for name in old.names:
                    table.by_name.pop(name, None)
            new_ones.add(_key(new.function))
            table.entries[_key(new.function)] = new
            table.by_name.update(dict.fromkeys(new.names, new))
        return table
