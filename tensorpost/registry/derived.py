"""The decomposers that dataclasses, enums and named tuples get for free."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType
from typing import Any, NamedTuple

from tensorpost.errors import DecodeError, EncodeError, brief, show_type
from tensorpost.registry.attributes import is_dunder, owner_of, slots_of
from tensorpost.registry.decomposer import Decomposer
from tensorpost.wire.scans import copied

_new_object = object.__new__


class Derived(Decomposer[Any]):
    """A decomposer that `register` makes for one class, and that takes no subclasses."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls

    def supported_type(self) -> type:
        cls: type = self.cls
        return cls

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Derived) and (type(other), other.cls) == (type(self), self.cls)

    def __hash__(self) -> int:
        return hash(self.cls)

    def _check_fields(self, sent: Any, known: Any) -> None:
        if type(sent) is not dict:
            raise DecodeError("its fields are not a dict")
        for name in sent:
            if name not in known:
                raise DecodeError(
                    f"the message has a field {brief(name)} that {show_type(self.cls)} "
                    "lacks here; add the field, or drop it in an upgrade"
                )

    def _missing(self, name: str) -> DecodeError:
        return DecodeError(
            f"the message lacks the field {name!r} of {show_type(self.cls)}; "
            "give it a default, or fill it in an upgrade"
        )


class Field(NamedTuple):
    """A declared field. `default` makes its default from the instance that is being filled."""

    default: Callable[[Any], Any] | None
    required: bool


class RecordDecomposer(Derived):
    """For a class that declares its fields. Its data is `(fields, other attributes or None)`.

    Fields are restored as they were: `__init__` and `__post_init__` do not run again.
    """

    container = True
    ignored: tuple[str, ...] = ("__orig_class__",)

    def __init__(self, cls: Any, fields: dict[str, Field]) -> None:
        super().__init__(cls)
        self.fields = fields
        self._slots = slots_of(cls)

    def decompose(self, value: Any) -> Any:
        items = {name: getattr(value, name) for name in self.fields if hasattr(value, name)}
        extra = {}
        for name in [*getattr(value, "__dict__", ()), *self._filled_slots(value)]:
            if name in self.fields or name in self.ignored:
                continue
            if isinstance(getattr(self.cls, name, None), functools.cached_property):
                continue
            if not self._may_set(name):
                raise EncodeError(f"its attribute {name!r} hides a method; write a Decomposer")
            extra[name] = getattr(value, name)
        return items, extra or None

    def _filled_slots(self, value: Any) -> Iterator[str]:
        for name, slot in self._slots.items():
            try:
                slot.__get__(value)
            except AttributeError:
                continue
            yield name

    def _may_set(self, name: str) -> bool:
        """A message may add data to an instance, but may not replace its behaviour."""
        member = getattr(self.cls, name, None)
        return not (is_dunder(name) or callable(member) or isinstance(member, property))

    def create(self, *arguments: Any) -> Any:
        if arguments:
            raise DecodeError("it takes no constructor arguments here")
        return object.__new__(self.cls)

    def fill(self, value: Any, data: Any) -> None:
        items, extra = data
        self._check_fields(items, self.fields)
        for name, field in self.fields.items():
            if name in items:
                self._set(value, name, items[name])
            elif field.default is not None:
                self._set(value, name, field.default(value))
            elif field.required:
                raise self._missing(name)
        if extra is not None and type(extra) is not dict:
            raise DecodeError("its attributes are not a dict")
        copied(extra)
        for name, item in (extra or {}).items():
            if type(name) is not str or not self._may_set(name):
                raise DecodeError(f"the attribute {brief(name)} would hide a method")
            object.__setattr__(value, name, item)

    def _set(self, value: Any, name: str, item: Any) -> None:
        object.__setattr__(value, name, item)

    def recompose(self, data: Any) -> Any:
        value = self.create()
        self.fill(value, data)
        return value


def declared_field(default: Any, factory: Any, missing: Any, required: bool = True) -> Field:
    """From a library's default and default factory, either of which may be its `missing`."""
    if default is not missing:
        return Field(lambda _: default, required)
    return Field(None if factory is missing else lambda _: factory(), required)


class DataclassDecomposer(RecordDecomposer):
    def __init__(self, cls: Any) -> None:
        fields = {
            f.name: declared_field(f.default, f.default_factory, dataclasses.MISSING, f.init)
            for f in dataclasses.fields(cls)
        }
        super().__init__(cls, fields)
        self._names = list(fields)
        members = [vars(owner)[name] for name in fields if (owner := owner_of(cls, name))]
        self._stores_dict = (
            cls.__dictoffset__ != 0
            and not self._slots
            and cls.__getattribute__ is object.__getattribute__
            and not any(hasattr(type(member), "__set__") for member in members)
        )
        self._sets_plainly = cls.__setattr__ is object.__setattr__

    # Usually an instance's `__dict__` holds just its fields, and so is its data as it stands.

    def decompose(self, value: Any) -> Any:
        if self._stores_dict and _has_keys(items := value.__dict__, self._names):
            return items, None
        return RecordDecomposer.decompose(self, value)

    def recompose(self, data: Any) -> Any:
        items, extra = data
        if not (self._stores_dict and extra is None and _has_keys(items, self._names)):
            return RecordDecomposer.recompose(self, data)
        value = _new_object(self.cls)
        if self._sets_plainly:
            _set_all(value, self._names, items)  # spares Python making its `__dict__`
        else:
            value.__dict__.update(items)
        return value


def _set_all(value: Any, names: list[str], items: dict[str, Any]) -> None:
    for name in names:
        setattr(value, name, items[name])


def _has_keys(items: Any, names: list[str]) -> bool:
    if type(items) is not dict or len(items) != len(names):
        return False
    keys: dict[Any, Any] = items
    position = 0
    for key in keys:
        if key != names[position]:
            return False
        position += 1  # noqa: SIM113 - with enumerate, the compiled loop would make an iterator
    return True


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
            raise DecodeError(f"{show_type(self.cls)} has no member {brief(data)} here; add it")
        return self.cls[data]


def derive_value_type(cls: type) -> Derived | None:
    """For an enum, a named tuple or a dataclass: their shared values travel as copies."""
    if issubclass(cls, enum.Enum):
        return EnumDecomposer(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return NamedTupleDecomposer(cls)
    if dataclasses.is_dataclass(cls) and has_no_builtin_base(cls):
        return DataclassDecomposer(cls)
    return None


def has_no_builtin_base(cls: type) -> bool:
    """A base such as dict or Exception has state that no field shows."""
    news = [vars(base).get("__new__") for base in cls.__mro__[:-1]]
    return not any(isinstance(new, BuiltinFunctionType) for new in news)
