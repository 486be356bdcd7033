"""Reads and writes an instance's attributes without running its class's code.

A message may add data to an instance, but may not replace its behaviour. An entry in `__dict__`
wins over a method of the same name, so each name is checked first, by one rule on both sides.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from types import BuiltinFunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType

from tensorpost.errors import DecodeError, EncodeError, brief
from tensorpost.wire.budget import copied

Items = dict[str, object]
Slot = MemberDescriptorType | GetSetDescriptorType

# Python gives these a meaning of its own, and libraries take the interfaces for memory addresses.
_RESERVED = re.compile(r"__(class|dict|weakref|array_struct|\w*array_interface)__")
# Other special names hold protocols that libraries call, such as `__deepcopy__`. These do not.
_MAY_BE_CALLABLE = frozenset({"__wrapped__", "__origin__"})
# A descriptor with such a name computes a value. Any other may stand for a method.
_COMPUTES_VALUE = re.compile("cache|lazy|memo|property|reify", re.IGNORECASE)
_GRADIENTS = ("main_grad",)  # Megatron's and Transformer Engine's `.grad`
_BOOKKEEPING = ("_dynamo_", "_has_dynamo_", "_specialize_on")
_MOST_SAFE_NAMES = 1024
_LONGEST_SAFE_NAME = 256


def owner_of(cls: type, name: str) -> type | None:
    """Return the class from which instances of `cls` get `name`."""
    for base in cls.__mro__:
        if name in vars(base):
            return base
    return None


def slots_of(cls: type) -> dict[str, Slot]:
    """Return the descriptors of the `__slots__` of `cls` and its bases, by their mangled names."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType and member.__objclass__ is base
    }


def stays_behind(name: object) -> bool:
    """Whether a tensor's attribute of this name is a gradient or torch's own bookkeeping."""
    return type(name) is str and (name in _GRADIENTS or name.startswith(_BOOKKEEPING))


class Attributes:
    """The `__dict__` and the slots of the instances of one class, seen as one dict."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.slots = slots_of(cls)
        self.has_dict = cls.__dictoffset__ != 0
        # These names are harmless whatever their value. A field may have a function as its default.
        self.safe_names: set[str] = set(getattr(cls, "__dataclass_fields__", ()))

    def read(self, value: object) -> Items:
        """Return the attributes, perhaps as the instance's own `__dict__`.

        Raises EncodeError if `write` would refuse them.
        """
        items = self.without_idle(value, self.dict_of(value))
        if self.slots:
            items = dict(items)
            for name, slot in self.slots.items():
                try:
                    items[name] = slot.__get__(value)
                except AttributeError:  # it was never assigned
                    continue
        self.check_sent(items)
        return items

    def without_idle(self, value: object, items: Items) -> Items:
        """Drop the attributes that are no state.

        `Box[int]()` leaves that type hint on the instance. Undoing a patch by assignment leaves the
        instance's own method in its `__dict__`, where it changes nothing.
        """
        if self.safe_names.issuperset(items):
            return items
        idle = {"__orig_class__"}
        for name, item in items.items():
            if type(name) is not str and issubclass(type(name), str):
                return self.without_idle(value, _with_plain_names(items))
            is_own = type(item) is MethodType and item.__self__ is value and type(name) is str
            if is_own and getattr(item, "__func__", None) is getattr(self.cls, name, None):
                idle.add(name)
        if idle.isdisjoint(items):
            return items
        return {name: item for name, item in items.items() if name not in idle}

    def write(self, value: object, items: object) -> None:
        """Store `items` as they are, so that no `__setattr__` or property runs."""
        stored = self.dict_of(value)
        for name, item in self.check_received(items).items():
            if name in self.slots:
                self.slots[name].__set__(value, item)
            elif self.has_dict:
                stored[name] = item
            else:
                raise DecodeError(
                    f"the message has an attribute {brief(name)} that has no slot here; "
                    "add the slot, or drop it in an upgrade"
                )

    def dict_of(self, value: object) -> Items:
        """Return the instance's own `__dict__`, or an empty dict if it has none."""
        stored: Items = object.__getattribute__(value, "__dict__") if self.has_dict else {}
        return stored

    def check_sent(self, items: Mapping[str, object]) -> None:
        """Raise EncodeError for an attribute that a receiver would refuse."""
        copied(items)  # as the receiver will
        for name, item in items.items():
            if not self.may_set(name, item):
                raise EncodeError(
                    f"its attribute {brief(name)} hides a method or has a reserved name, which a "
                    "message may not do; register a tensorpost.Decomposer that sets it again"
                )

    def check_received(self, items: object) -> Items:
        """Return a message's attributes, or raise DecodeError."""
        if type(items) is not dict:
            raise DecodeError("its attributes are not a dict")
        copied(items)
        for name, item in items.items():
            if type(name) is not str:
                if issubclass(type(name), str):
                    return self.check_received(_with_plain_names(items))
                raise DecodeError("the name of one of its attributes is not a string")
            if not self.may_set(name, item):
                raise DecodeError(f"the attribute {brief(name)} would hide a method")
        return items

    def is_assignable(self, name: str) -> bool:
        """Whether `object.__setattr__` may store any value under this name, and runs no code."""
        if name in self.slots:
            return getattr(self.cls, name) is self.slots[name]
        owner = owner_of(self.cls, name)
        is_property = owner is not None and hasattr(type(vars(owner)[name]), "__set__")
        return self.has_dict and not is_property and self.may_set(name, len)

    def may_set(self, name: object, item: object) -> bool:
        """Whether a message may give an instance this attribute."""
        if type(name) is not str:
            return False
        if name in self.safe_names or name in self.slots:
            return True
        if name.startswith("__") and name.endswith("__"):
            is_data = not callable(item) or name in _MAY_BE_CALLABLE
            return is_data and not _RESERVED.fullmatch(name)
        owner = owner_of(self.cls, name)
        member = None if owner is None else vars(owner)[name]
        if isinstance(member, type):  # a default, such as `dtype = numpy.float32`
            return issubclass(type(item), type) or not callable(item)
        if _is_method(member):
            return not callable(item)
        if len(self.safe_names) < _MOST_SAFE_NAMES and len(name) <= _LONGEST_SAFE_NAME:
            self.safe_names.add(name)
        return True


def _with_plain_names(items: Items) -> Items:
    """`setattr` also takes a `numpy.str_` or a member of a `StrEnum` as a name, and keeps it."""
    return {
        str.__str__(name) if issubclass(type(name), str) else name: item
        for name, item in items.items()
    }


def _is_method(member: object) -> bool:
    """Whether a class's member is, or may stand for, a method that `__dict__` can hide."""
    kind = type(member)
    if hasattr(kind, "__set__"):  # it wins over the instance's `__dict__`
        return False
    if hasattr(kind, "__get__"):
        return callable(member) or not _COMPUTES_VALUE.search(kind.__name__)
    # Any other callable object is a default, such as a loss or a link.
    return isinstance(member, (BuiltinFunctionType, MethodType, partial))
