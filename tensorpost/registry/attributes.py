"""Reading and writing an instance's attributes without running its class's code.

A message may add data to an instance, but may not replace its behaviour. An entry in `__dict__`
wins over a method of the same name, so every name that a message supplies is checked first.
"""

from __future__ import annotations

import functools
import types
from typing import Any

from tensorpost.errors import DecodeError, EncodeError, printable
from tensorpost.wire.scans import copied

_METHODS = (
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    classmethod,
    staticmethod,
    functools.partialmethod,
    functools.singledispatchmethod,
)
_MOST_SAFE_NAMES = 1024
_LONGEST_SAFE_NAME = 256


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def owner_of(cls: type, name: str) -> type | None:
    """The class from which instances of `cls` get `name`."""
    return next((base for base in cls.__mro__ if name in vars(base)), None)


def slots_of(cls: type) -> dict[str, Any]:
    """The descriptors of the `__slots__` of `cls` and its bases, by their mangled names."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and member.__objclass__ is base
    }


def without_hint(items: dict[str, Any]) -> dict[str, Any]:
    """`Box[int]()` leaves that alias on the instance. It is a type hint, and no state."""
    if "__orig_class__" not in items:
        return items
    return {name: item for name, item in items.items() if name != "__orig_class__"}


class Attributes:
    """The `__dict__` and the slots of the instances of one class, seen as one dict."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.slots = slots_of(cls)
        self.has_dict = cls.__dictoffset__ != 0
        self.safe_names: set[str] = set()  # those found harmless whatever their value

    def read(self, value: Any) -> dict[str, Any]:
        """This may be the instance's own `__dict__`. Raises EncodeError if `write` would fail."""
        items = without_hint(self.dict_of(value))
        if self.slots:
            items = dict(items)
            for name, slot in self.slots.items():
                try:
                    items[name] = slot.__get__(value)
                except AttributeError:  # never assigned
                    continue
        self.check_sent(items)
        return items

    def write(self, value: Any, items: Any) -> None:
        """Store `items` as they are: no `__setattr__` or property runs."""
        self.check_received(items)
        stored = self.dict_of(value)
        for name, item in items.items():
            if name in self.slots:
                self.slots[name].__set__(value, item)
            elif self.has_dict:
                stored[name] = item
            else:
                raise DecodeError(
                    f"the message has an attribute {printable(repr(name))} that has no slot here; "
                    "add the slot, or drop it in an upgrade"
                )

    def dict_of(self, value: Any) -> Any:
        return object.__getattribute__(value, "__dict__") if self.has_dict else {}

    def check_sent(self, items: dict[Any, Any]) -> None:
        for name, item in items.items():
            if not self.may_set(name, item):
                raise EncodeError(
                    f"its attribute {printable(repr(name))} hides a method or is no plain name; "
                    "delete that attribute, or register a tensorpost.Decomposer for the class"
                )

    def check_received(self, items: Any) -> None:
        if type(items) is not dict:
            raise DecodeError("its attributes are not a dict")
        copied(items)
        for name, item in items.items():
            if type(name) is not str:
                raise DecodeError("the name of one of its attributes is not a string")
            if not self.may_set(name, item):
                raise DecodeError(f"the attribute {printable(name)!r} would hide a method")

    def may_set(self, name: Any, item: Any) -> bool:
        if type(name) is not str:
            return False
        if name in self.safe_names or name in self.slots:
            return True
        owner = owner_of(self.cls, name)
        member = None if owner is None else vars(owner)[name]
        is_behaviour = callable(member) or hasattr(type(member), "__get__")
        if is_dunder(name):
            # Libraries look for protocols on the instance: `__array_interface__` names memory.
            return not is_behaviour and type(item) in (str, int, float, type(None))
        if isinstance(member, _METHODS):
            return False
        if isinstance(member, type):  # a default, such as `dtype = numpy.float32`
            return isinstance(item, type) or not callable(item)
        if is_behaviour:  # such as a cached property
            return not callable(item)
        if len(self.safe_names) < _MOST_SAFE_NAMES and len(name) <= _LONGEST_SAFE_NAME:
            self.safe_names.add(name)
        return True
