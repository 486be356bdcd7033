"""Bound methods, which travel as their registered function and their object."""

from __future__ import annotations

import enum
from collections.abc import Callable
from types import MethodDescriptorType, MethodType
from typing import Any

from tensorpost.errors import DecodeError, UnknownTypeError, brief, printable
from tensorpost.registry.attributes import owner_of
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.functions import function_of, is_function
from tensorpost.registry.names import label_of
from tensorpost.registry.shapes import ANY, shape_of

METHOD = "tensorpost.method"


class MethodDecomposer(Decomposer[Any]):
    """Its data is `[function, object]`. Another tool's pickle gives a name for the function."""

    name = METHOD
    _shape = shape_of([ANY, ANY])

    def __init__(self, name_of: Callable[[object], str | None]) -> None:
        self._name_of = name_of

    def supported_type(self) -> type:
        return MethodType

    def decompose(self, value: MethodType) -> list[object]:
        return [function_of(value), value.__self__]

    def recompose(self, data: list[Any]) -> object:
        function, owner = data
        if type(function) is str:
            return self._look_up(owner, function)
        if type(function) is MethodDescriptorType:
            return function.__get__(owner)
        if not callable(function) or self._name_of(function) is None or not is_function(function):
            raise DecodeError("its function is not a registered one")
        return MethodType(function, owner)

    def _look_up(self, owner: Any, name: str) -> object:
        """Do what `getattr` does in a pickle, but only for what is registered."""
        is_class = issubclass(type(owner), type)
        if is_class and issubclass(owner, enum.Enum) and name in owner.__members__:
            return owner[name]
        cls = owner if is_class else type(owner)
        home = owner_of(cls, name)
        member = None if home is None else vars(home)[name]
        function = member.__func__ if isinstance(member, (classmethod, staticmethod)) else member
        if is_class and isinstance(member, type):  # before protocol 4, a class inside another
            found, kind = member, "class"
        elif is_function(function):
            found, kind = vars(home)[name].__get__(None if is_class else owner, cls), "method"
        else:
            raise DecodeError(f"it asks for the attribute {brief(name)}, which is not a method")
        if self._name_of(function) is None and self._name_of(found) is None:
            label = label_of(function)
            raise UnknownTypeError(
                f"the {kind} {printable(label)!r} is not registered here", missing=[label]
            )
        return found
