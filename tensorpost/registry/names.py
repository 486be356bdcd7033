"""Dotted names: the default name of a class or a function, and the way back from a name.

Only `register` resolves a name, and it may import to do so. Decoding never calls `resolve`.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import weakref
from types import BuiltinFunctionType, MethodType, ModuleType

from tensorpost.errors import UsageError, printable, show_error

CALLED = "()"  # after a name, this says that decoding may call it: it names a constructor
LOCAL = "<locals>"

# The targets that errors have named and that no import reaches, so that their advice still runs.
_unreachable: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()


def owner_class(function: object) -> type | None:
    """Return the class of a class method such as `Model.from_bytes`, or None."""
    is_method = isinstance(function, (MethodType, BuiltinFunctionType))
    owner = getattr(function, "__self__", None) if is_method else None
    return owner if isinstance(owner, type) else None


def label_of(target: object) -> str:
    """Return the default name of a class or a function."""
    name = str(getattr(target, "__name__", type(target).__name__))
    if (owner := owner_class(target)) is not None:
        return f"{label_of(owner)}.{name}"
    # A ufunc may have no module, and torch's functions are qualified by a private class.
    home = getattr(target, "__objclass__", type(target))
    module = getattr(target, "__module__", None) or home.__module__
    if not isinstance(target, BuiltinFunctionType):
        name = getattr(target, "__qualname__", name)
    # multiprocessing's spawn runs the main script under another name.
    return f"{'__main__' if module == '__mp_main__' else module}.{name}"


def library_of(target: object) -> str:
    """Return the top-level package of a class or a function."""
    return label_of(target).partition(".")[0]


def resolve(name: str) -> object:
    """Import what a dotted name stands for. Raises UsageError if there is no such thing."""
    shown, words = printable(repr(name)), name.split(".")
    if LOCAL in words:
        if name not in _unreachable:
            raise UsageError(
                f"{shown} was made by a function, so no import reaches it; "
                "pass the class or the function itself to register"
            )
        return _unreachable[name]
    # Importing a package's `__main__` would run it as a program.
    if not all(word.isidentifier() for word in words) or "__main__" in words[1:]:
        raise UsageError(f"{shown} is not a dotted name such as 'myapp.models.Net'")
    problem = f"there is no module {words[0]!r}"
    for length in range(max(len(words) - 1, 1), 0, -1):
        path = ".".join(words[:length])
        try:
            found: object = importlib.import_module(path)
            for word in words[length:]:
                found = _member(found, word)
        except AttributeError as error:
            problem = str(error)
        except ImportError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # it exists, and lacks something else
                raise UsageError(f"cannot import {shown}: {show_error(error)}") from error
        else:
            return found
    raise UsageError(
        f"cannot find {shown}: {printable(problem)}; install its package, or if it has moved, "
        "register it under its new name with this one in aliases="
    )


def _member(parent: object, word: str) -> object:
    if isinstance(parent, ModuleType) and not hasattr(parent, word):
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(f"{parent.__name__}.{word}")
    return getattr(parent, word)


def spell(target: object) -> str | None:
    """Return a name that `resolve` turns into this class or function, or None."""
    label = label_of(target)
    found = label if _is_at(label, target) else _search(target, label)
    if found is None:
        module, _, last = label.rpartition(".")
        found = label if LOCAL in label else f"{module}.{LOCAL}.{last}"
        try:
            _unreachable[found] = target
        except TypeError:  # it takes no weak reference
            return None
    return found


def is_importable(target: object) -> bool:
    """Whether its default name leads to it."""
    return _is_at(label_of(target), target)


def _is_at(name: str, target: object) -> bool:
    words = name.split(".")
    for length in range(len(words) - 1, 0, -1):
        found: object = sys.modules.get(".".join(words[:length]))
        try:
            for word in words[length:]:
                found = getattr(found, word)
        except Exception:  # a lazy module imports here, and may fail in any way
            continue
        if found is target or getattr(found, "__func__", None) is target:
            return True
        if owner_class(found) is not None and owner_class(target) is not None:
            return found == target  # each look-up of a class method makes a new object
    return False


def _search(target: object, label: str) -> str | None:
    """Look for a target that is kept under another name than its own."""
    home = getattr(target, "__module__", None)
    if isinstance(home, str) and home in sys.modules and home not in ("__main__", "__mp_main__"):
        for key, item in list(vars(sys.modules[home]).items()):
            if item is target:
                return f"{home}.{key}"
            if type(item) is target:  # a decorator has made a class for this one object
                return f"{home}.{key}.__class__"
    last = label.rpartition(".")[2]
    holders = [
        name
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and vars(module).get(last) is target and "__" not in name
    ]
    return f"{min(holders, key=lambda name: (len(name), name))}.{last}" if holders else None
