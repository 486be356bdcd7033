"""The decomposers that dataclasses, enums and named tuples get for free."""

from __future__ import annotations

import dataclasses
import enum
import functools
from typing import Any

from tensorpost.errors import DecodeError, EncodeError, UsageError, printable, show_type
from tensorpost.registry.decomposer import Decomposer


class Derived(Decomposer[Any]):
    def __init__(self, cls: Any) -> None:
        self.cls = cls

    def supported_type(self) -> type:
        cls: type = self.cls
        return cls

    def _check_fields(self, sent: Any, known: Any) -> None:
        if type(sent) is not dict:
            raise DecodeError("its fields are not a dict")
        for name in sent:
            if name not in known:
                raise DecodeError(
                    f"the message has a field {printable(repr(name))} that {show_type(self.cls)} "
                    "lacks here; add the field, or drop it in an upgrade"
                )

    def _missing(self, name: str) -> DecodeError:
        return DecodeError(
            f"the message lacks the field {name!r} of {show_type(self.cls)}; "
            "give it a default, or fill it in an upgrade"
        )


class DataclassDecomposer(Derived):
    """Restores fields as they were: `__init__` and `__post_init__` do not run again."""

    container = True

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.fields = {field.name: field for field in dataclasses.fields(cls)}

    def decompose(self, value: Any) -> Any:
        items = {name: getattr(value, name) for name in self.fields if hasattr(value, name)}
        extra = {}
        for name in self._attributes(value):
            if name in self.fields or name == "__orig_class__":
                continue
            if isinstance(getattr(self.cls, name, None), functools.cached_property):
                continue
            if not self._may_set(name):
                raise EncodeError(f"its attribute {name!r} hides a method; write a Decomposer")
            extra[name] = getattr(value, name)
        return items, extra or None

    def _attributes(self, value: Any) -> list[str]:
        slots = [
            name
            for base in self.cls.__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if type(member).__name__ == "member_descriptor" and hasattr(value, name)
        ]
        return [*getattr(value, "__dict__", ()), *slots]

    def _may_set(self, name: str) -> bool:
        """A message may add data to an instance, but may not replace its behaviour."""
        member = getattr(self.cls, name, None)
        is_dunder = name.startswith("__") and name.endswith("__")
        return not (is_dunder or callable(member) or isinstance(member, property))

    def recompose(self, data: Any) -> Any:
        items, extra = data
        self._check_fields(items, self.fields)
        value = object.__new__(self.cls)
        for name, field in self.fields.items():
            if name in items:
                item = items[name]
            elif field.default is not dataclasses.MISSING:
                item = field.default
            elif field.default_factory is not dataclasses.MISSING:
                item = field.default_factory()
            elif field.init:
                raise self._missing(name)
            else:
                continue
            object.__setattr__(value, name, item)
        for name, item in (extra or {}).items():
            if not self._may_set(name):
                raise DecodeError(f"the attribute {printable(name)!r} would hide a method")
            object.__setattr__(value, name, item)
        return value


class NamedTupleDecomposer(Derived):
    container = True

    def decompose(self, value: Any) -> Any:
        if getattr(value, "__dict__", None):
            raise EncodeError("it has attributes beside its fields; write a Decomposer for it")
        return dict(zip(self.cls._fields, value, strict=True)), None

    def recompose(self, data: Any) -> Any:
        self._check_fields(data[0], self.cls._fields)
        items = {**self.cls._field_defaults, **data[0]}
        for name in self.cls._fields:
            if name not in items:
                raise self._missing(name)
        return tuple.__new__(self.cls, [items[name] for name in self.cls._fields])


class EnumDecomposer(Derived):
    def decompose(self, value: Any) -> Any:
        if isinstance(value, enum.Flag):
            return value.value
        if self.cls.__members__.get(value.name) is not value:
            raise EncodeError("it is not one of its enum's members; write a Decomposer for it")
        return value.name

    def recompose(self, data: Any) -> Any:
        if issubclass(self.cls, enum.Flag):
            return self.cls(data)
        if data not in self.cls.__members__:
            raise DecodeError(
                f"{show_type(self.cls)} has no member {printable(repr(data), 60)} here; add it"
            )
        return self.cls[data]


def derive(cls: type) -> Derived:
    if issubclass(cls, enum.Enum):
        return EnumDecomposer(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return NamedTupleDecomposer(cls)
    # A base such as dict or Exception has state that no field shows.
    if dataclasses.is_dataclass(cls) and all(_is_plain(base) for base in cls.__mro__[:-1]):
        return DataclassDecomposer(cls)
    raise UsageError(
        f"{show_type(cls)} is not a plain dataclass, an Enum or a NamedTuple; "
        f"register a subclass of tensorpost.Decomposer[{cls.__name__}] for it, "
        "or put @register above @dataclass"
    )


def _is_plain(base: type) -> bool:
    return type(vars(base).get("__new__")).__name__ != "builtin_function_or_method"


def is_derivable(cls: type) -> bool:
    try:
        derive(cls)
    except UsageError:
        return False
    return True
