"""Classes that declare their fields: dataclasses, named tuples and enums.

Fields are restored as they were, so `__init__` and `__post_init__` do not run again. A field that
the message lacks gets its default, which lets a class gain fields without a new version.
"""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import enum
from collections.abc import Callable, Collection
from itertools import repeat
from typing import Any, NamedTuple

from tensorpost.buffers.cursor import fields_by_position
from tensorpost.errors import DecodeError, EncodeError, brief, show_type
from tensorpost.registry import reduced
from tensorpost.registry.attributes import Items, owner_of
from tensorpost.registry.decomposer import Constructed
from tensorpost.registry.derived import Data, Derived, extra_of, has_no_extras, transposed
from tensorpost.registry.hooks import NEW_ARGUMENTS, REDUCE, STATE, has_own_hooks, hook_owner
from tensorpost.registry.restorer import Restorer
from tensorpost.wire.columns import (
    Column,
    Columns,
    all_are,
    attribute_column,
    fields_of,
    new_instances,
    rows_of,
    set_attribute_column,
)

_new_object = object.__new__
# This key in the extra marks data that is a reduction. No attribute can have its name.
_REDUCED = "__class__"


class Field(NamedTuple):
    """A declared field. `default` makes its default from the instance that is being filled."""

    default: Callable[[object], object] | None
    required: bool


def check_fields(cls: type, sent: object, known: Collection[str]) -> Items:
    """Return a message's fields, if the class has all of them."""
    if type(sent) is not dict:
        raise DecodeError("its fields are not a dict")
    for name in sent:
        if type(name) is not str or name not in known:
            raise DecodeError(
                f"the message has a field {brief(name)} that {show_type(cls)} "
                "lacks here; add the field, or drop it in an upgrade"
            )
    return sent


def missing_field(cls: type, name: str) -> DecodeError:
    """Word the error for a field that has neither a value nor a default."""
    return DecodeError(
        f"the message lacks the field {name!r} of {show_type(cls)}; "
        "give it a default, or fill it in an upgrade"
    )


def as_reduction(restorer: Restorer, value: object) -> Data:
    """Return pickle's record of a value that lacks a field, so that no reader supplies one."""
    _, (items, extra) = reduced.take_apart(restorer, value, reduced.reduction_of(value))
    return items, {**(extra or {}), _REDUCED: True}


def is_reduction(data: Data) -> bool:
    """Whether a record's data is pickle's record of it, and not its fields."""
    return type(data[1]) is dict and data[1].get(_REDUCED) is True


class RecordDecomposer(Derived):
    """Its data is `(fields, other attributes or None)`, or a reduction if a field is unset."""

    ignored: tuple[str, ...] = ()

    def __init__(self, cls: Any, trusted: bool = False) -> None:
        super().__init__(cls, trusted)
        self.fields = self._declared_fields()
        self.names = list(self.fields)
        attributes = self.restorer.attributes
        attributes.safe_names.update(self.names)
        members = {name: vars(o)[name] for name in self.names if (o := owner_of(cls, name))}
        # Setting such a field runs code of the class.
        self._descriptors = {
            name
            for name, member in members.items()
            if hasattr(type(member), "__set__") and name not in attributes.slots
        }
        self.reads_items = self.restorer.needs_finish
        self._is_plain = not (
            self._descriptors or self.restorer.has_own_new or self.restorer.needs_finish
        )
        # Usually an instance's `__dict__` holds just its fields, and so is its data as it stands.
        self._is_its_dict = (
            self._is_plain
            and not attributes.slots
            and attributes.has_dict
            and cls.__getattribute__ is object.__getattribute__
        )

    def _declared_fields(self) -> dict[str, Field]:
        return {
            field.name: _dataclass_field(field.default, field.default_factory, field.init)
            for field in dataclasses.fields(self.cls)
        }

    def decompose(self, value: object) -> Data:
        if self._is_its_dict and _has_keys(value.__dict__, self.names):
            return value.__dict__, None
        items = {}
        for name, field in self.fields.items():
            try:
                items[name] = object.__getattribute__(value, name)
            except AttributeError:
                if field.required or field.default is not None:
                    return as_reduction(self.restorer, value)
        # What a descriptor stores under its own name may differ from what it shows.
        others = {
            name: item
            for name, item in self.restorer.attributes.read(value).items()
            if (name not in self.fields or name in self._descriptors) and name not in self.ignored
        }
        return items, others or None

    def _decompose_many(self, values: list[object]) -> list[Column] | None:
        attributes, names = self.restorer.attributes, self.names
        if self._is_its_dict:
            items = transposed(attribute_column(values, "__dict__"), tuple(names))
            return None if items is None else [items, [None] * len(values)]
        if attributes.has_dict or not names or attributes.slots.keys() - {*names, *self.ignored}:
            return None
        if hook_owner(self.cls, "__getattribute__", "__getattr__"):
            return None
        fields: list[Column] = [attribute_column(values, name) for name in names]
        return [Columns(dict, fields, tuple(names)), [None] * len(values)]

    def _recompose_many(self, columns: list[Column]) -> list[object] | None:
        names = tuple(self.names)
        fields = fields_of(columns[0], dict, names)
        if fields is None or not (self._is_plain and has_no_extras(columns)):
            return None
        values = new_instances(self.cls, len(fields[0]))
        for name, field in zip(names, fields, strict=True):
            set_attribute_column(values, name, field)
        return values

    def create(self, *arguments: object) -> object:
        if arguments:
            raise DecodeError("it takes no constructor arguments here")
        return _new_object(self.cls) if self._is_plain else self.restorer.new()

    def fill(self, value: object, data: Data) -> None:
        items, others = data
        if self._is_its_dict and others is None and _has_keys(items, self.names):
            value.__dict__.update(items)
            return
        if is_reduction(data):
            reduced.fill(self.restorer, value, data)
            return
        check_fields(self.cls, items, self.fields)
        if self._descriptors:
            self.restorer.run(self._set_fields, value, items)
        else:
            self._set_fields(value, items)
        if others is not None:
            self.restorer.attributes.write(value, others)
        self.restorer.finish(value)

    def _set_fields(self, value: object, items: Items) -> None:
        for name, field in self.fields.items():
            if name in items and name in self._descriptors:
                # Pickle calls no setter, and the attributes that follow have the last word. So this
                # only serves a descriptor that keeps its value elsewhere, and it may fail.
                with contextlib.suppress(Exception):
                    object.__setattr__(value, name, items[name])
            elif name in items:
                object.__setattr__(value, name, items[name])
            elif field.default is not None:
                object.__setattr__(value, name, field.default(value))
            elif field.required:
                raise missing_field(self.cls, name)


def _dataclass_field(default: object, factory: Any, required: bool) -> Field:
    missing = type(dataclasses.MISSING)  # a class that cloudpickle has carried holds copies of it
    if type(default) is not missing:
        return Field(lambda _: default, required)
    return Field(None if type(factory) is missing else lambda _: factory(), required)


def _has_keys(items: object, names: list[str]) -> bool:
    if type(items) is not dict or len(items) != len(names):
        return False
    keys: dict[object, object] = items
    position = 0
    for key in keys:
        if key is not names[position] and (type(key) is not str or key != names[position]):
            return False
        position += 1  # noqa: SIM113 - with enumerate, the compiled loop would make an iterator
    return True


def record_has_hooks(cls: type) -> bool:
    """Named tuples and frozen dataclasses have generated hooks, which only list their fields."""

    def is_generated(_: type, hook: object) -> bool:
        return getattr(hook, "__module__", None) in ("dataclasses", "collections")

    hooks = (*REDUCE, *NEW_ARGUMENTS, *STATE)
    return cls in copyreg.dispatch_table or has_own_hooks(cls, is_generated, hooks)


class HookedRecordDecomposer(reduced.ReduceDecomposer):
    """For a dataclass with pickle hooks of its own. It writes their reduction.

    It also reads plain fields, which a sender writes whose class has no such hooks.
    """

    def __init__(self, cls: Any, trusted: bool = False) -> None:
        super().__init__(cls, trusted)
        self._plain = self._plain_decomposer(cls)(cls, trusted)

    def _plain_decomposer(self, cls: type) -> type[Derived]:
        return RecordDecomposer

    def decompose(self, value: object) -> Data | Constructed:
        data = super().decompose(value)
        if isinstance(data, Constructed):
            return Constructed(data.arguments, data.items, {**(data.extra or {}), _REDUCED: True})
        return data[0], {**(data[1] or {}), _REDUCED: True}

    def create(self, *arguments: object) -> object:
        return super().create(*arguments) if arguments else self._plain.create()

    def fill(self, value: object, data: Data) -> None:
        if is_reduction(data):
            super().fill(value, data)
        elif type(value) is self.cls:
            self._plain.fill(value, data)
        else:
            raise DecodeError("its data has the wrong form")


class NamedTupleDecomposer(Derived):
    """Its data is `(fields, other attributes or None)`, or a reduction if it has hooks."""

    def __init__(self, cls: Any, trusted: bool = False) -> None:
        super().__init__(cls, trusted)
        self.names = list(cls._fields)
        self._has_hooks = record_has_hooks(cls)
        # The `__new__` that `namedtuple` generates has globals of its own.
        self._has_own_new = "_tuple_new" not in getattr(cls.__new__, "__globals__", ["_tuple_new"])
        self.reads_items |= self._has_hooks or self._has_own_new

    def decompose(self, value: tuple[object, ...]) -> Data:
        restorer = self.restorer
        if self._has_hooks:
            making, (items, extra) = reduced.take_apart(
                restorer, value, reduced.reduction_of(value)
            )
            return items, {**(extra or {}), _REDUCED: list(making)}
        others = restorer.attributes.read(value) if restorer.attributes.has_dict else None
        return dict(zip(self.names, tuple.__iter__(value), strict=True)), others or None

    def _decompose_many(self, values: list[tuple[object, ...]]) -> list[Column] | None:
        if self._has_hooks or not self.names:
            return None
        if self.restorer.attributes.has_dict and any(attribute_column(values, "__dict__")):
            return None
        fields = None if hook_owner(self.cls, "__iter__", "__len__") else fields_by_position(values)
        if fields is None:
            return None
        return [Columns(dict, list(fields), tuple(self.names)), [None] * len(values)]

    def _recompose_many(self, columns: list[Column]) -> list[object] | None:
        fields = fields_of(columns[0], dict, tuple(self.names))
        if fields is None or self.reads_items or not has_no_extras(columns):
            return None
        rows = zip(*map(rows_of, fields), strict=True)
        return list(map(tuple.__new__, repeat(self.cls), rows))

    def recompose(self, data: Data) -> object:
        restorer, extra = self.restorer, extra_of(data)
        if self._has_hooks and _REDUCED in extra:
            making = extra[_REDUCED]
            if type(making) is not list or len(making) != len(reduced.PLAIN_NEW):
                raise DecodeError("its constructor's arguments have the wrong form")
            value = reduced.make(restorer, *making)
            reduced.fill(restorer, value, data)
            return value
        items = data[0]
        if not _has_keys(items, self.names):
            items = {**self.cls._field_defaults, **check_fields(self.cls, items, self.names)}
            for name in self.names:
                if name not in items:
                    raise missing_field(self.cls, name)
        row = tuple([items[name] for name in self.names])
        value = restorer.new_tuple(row) if self._has_own_new else tuple.__new__(self.cls, row)
        if extra:
            restorer.attributes.write(value, extra)
        if restorer.needs_finish:
            restorer.finish(value)
        return value


class EnumDecomposer(Derived):
    """Its data is a member's name or a flag's value, or else `[value]`, which `_missing_` takes."""

    container = False

    def __init__(self, cls: Any, trusted: bool = False) -> None:
        super().__init__(cls, trusted)
        self._members = cls._member_map_
        self._is_flag = issubclass(cls, enum.Flag)
        owner = owner_of(cls, "_missing_")
        self._has_own_missing = owner is not None and owner.__module__ != "enum"

    def decompose(self, value: enum.Enum) -> object:
        if self._is_flag:
            return value._value_
        if self._members.get(getattr(value, "_name_", None)) is value:
            return value._name_
        if not self._has_own_missing:
            raise EncodeError("it is not one of its enum's members; write a Decomposer for it")
        return [value._value_]

    def _recompose_many(self, columns: list[Column]) -> list[object] | None:
        if self._is_flag or self.restorer.needs_finish or not all_are(columns[0], str):
            return None
        return list(map(self._members.__getitem__, rows_of(columns[0])))

    def recompose(self, data: Any) -> object:
        if self._is_flag and type(data) is int:
            return self.restorer.run(self.cls, data) if self._has_own_missing else self.cls(data)
        if type(data) is str and data in self._members and not self._is_flag:
            value = self._members[data]
            if self.restorer.needs_finish:
                self.restorer.finish(value)
            return value
        if self._has_own_missing and type(data) is list and len(data) == 1:
            return self.restorer.make("call", (data[0],), {})
        raise DecodeError(f"{show_type(self.cls)} has no member {brief(data)} here; add it")
