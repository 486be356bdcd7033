"""Finds out which of pickle's hooks a class has, and which built-in type lies beneath it."""

from __future__ import annotations

import copyreg
import functools
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any, TypeVar

from tensorpost.registry.attributes import owner_of, slots_of

T = TypeVar("T")

MAPPINGS = (OrderedDict, defaultdict, dict)
COLLECTIONS = (list, deque, set, bytearray)
# Each gets the plain value out of an instance, whatever its class overrides.
IMMUTABLES: dict[type, Callable[[Any], object]] = {
    tuple: lambda value: tuple(tuple.__iter__(value)),
    frozenset: lambda value: frozenset(frozenset.__iter__(value)),
    int: int.__int__,
    float: float.__float__,
    complex: lambda value: complex(*vars(complex)["__getnewargs__"](value)),
    str: str.__str__,
    bytes: lambda value: bytes.__getnewargs__(value)[0],
}
_BUILTIN_BASES = (*MAPPINGS, *COLLECTIONS, *IMMUTABLES, object)
_POINTER = struct.calcsize("P")

REDUCE = ("__reduce_ex__", "__reduce__")
NEW_ARGUMENTS = ("__getnewargs_ex__", "__getnewargs__")
STATE = ("__getstate__", "__setstate__")


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember a function's results for the classes that it was last asked about."""
    return functools.lru_cache(maxsize=1024)(function)


def builtin_base(cls: type) -> Any:
    """Return the built-in type whose contents the instances of `cls` have, or `object`."""
    return next(base for base in _BUILTIN_BASES if issubclass(cls, base))


def compiled_base(cls: Any) -> Any:
    """Return the nearest class, from `cls` up, whose `__new__` is not written in Python."""
    while type(vars(cls).get("__new__")) is not BuiltinFunctionType:
        cls = cls.__base__
    return cls


def hook_owner(cls: type, *names: str) -> type | None:
    """Return the class that defines one of these methods for `cls`, unless it is a built-in."""
    for name in names:
        owner = owner_of(cls, name)
        if owner is None or owner in _BUILTIN_BASES:
            continue
        if not (issubclass(owner, BaseException) and owner.__module__ == "builtins"):
            return owner
    return None


def reduces(cls: type) -> bool:
    """Whether the class has a `__reduce__` of its own, or an entry in `copyreg`."""
    # A Counter's reduction forgets attributes, and assumes the constructor's signature.
    return cls in copyreg.dispatch_table or hook_owner(cls, *REDUCE) not in (None, Counter)


def has_own_hooks(
    cls: type, is_generated: Callable[[type, object], bool], names: tuple[str, ...]
) -> bool:
    """Whether a class that declares its fields has such hooks, besides its library's."""
    owners = {name: hook_owner(cls, name) for name in names}
    return any(
        owner is not None and not is_generated(owner, vars(owner)[name])
        for name, owner in owners.items()
    )


def hidden_state_in(cls: type, known: type) -> type | None:
    """Return the compiled base of `cls`, below `known`, that keeps state out of Python's sight.

    Such a base makes its instances larger than their slots and their `__dict__` explain.
    """
    hidden = None
    while cls is not known and cls.__base__ is not None and issubclass(cls, known):
        base = cls.__base__
        pointers = sum(slot.__objclass__ is cls for slot in slots_of(cls).values())
        pointers += cls.__weakrefoffset__ > 0 and not base.__weakrefoffset__
        # A dict lies inside the instance, at its end if its size varies, or (from 3.11) before it.
        in_place = cls.__dictoffset__ > 0 or cls.__dictoffset__ == -_POINTER
        pointers += in_place and not base.__dictoffset__
        grown = cls.__basicsize__ - base.__basicsize__ > pointers * _POINTER
        if grown or cls.__itemsize__ != base.__itemsize__:
            hidden = cls
        cls = base
    return hidden
