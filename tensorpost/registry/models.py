"""The classes of attrs, pydantic and msgspec. None of those libraries is imported here.

Their fields are steps of a path, and come and go as a dataclass's do.
"""

from __future__ import annotations

import copyreg
import sys
from functools import partial
from typing import Any

from tensorpost.errors import DecodeError
from tensorpost.registry import reduced
from tensorpost.registry.derived import Data, Derived, transposed
from tensorpost.registry.hooks import NEW_ARGUMENTS, REDUCE, STATE, compiled_base, has_own_hooks
from tensorpost.registry.names import library_of
from tensorpost.registry.records import (
    Field,
    HookedRecordDecomposer,
    RecordDecomposer,
    as_reduction,
    check_fields,
    is_reduction,
    missing_field,
)
from tensorpost.registry.shapes import ListOf, OneOf, shape_of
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

_PYDANTIC_DICTS = ("__pydantic_extra__", "__pydantic_private__")
_ATTRS_HASH = "_attrs_cached_hash"
_ATTRS_HOOKS = ("slots_getstate", "slots_setstate")


def model_decomposer(cls: type) -> type[Derived] | None:
    """Return the decomposer for a model class, or None if its own hooks decide its state."""
    found = _plain_decomposer(cls)
    if found is None or has_own_hooks(cls, _is_generated, (*REDUCE, *STATE)):
        return None
    if has_own_hooks(cls, _is_generated, NEW_ARGUMENTS) or cls in copyreg.dispatch_table:
        return None if found is StructDecomposer else HookedModelDecomposer
    return found


def _plain_decomposer(cls: type) -> type[Derived] | None:
    if hasattr(cls, "__attrs_attrs__") and compiled_base(cls) is object:
        return AttrsDecomposer
    if hasattr(cls, "__pydantic_fields_set__"):
        return PydanticDecomposer
    return StructDecomposer if hasattr(cls, "__struct_fields__") else None


def _is_generated(owner: type, hook: object) -> bool:
    is_inherited = library_of(owner) in ("pydantic", "msgspec")
    return is_inherited or getattr(hook, "__name__", None) in _ATTRS_HOOKS


class HookedModelDecomposer(HookedRecordDecomposer):
    """For a model whose own hooks say only how it is made."""

    def _plain_decomposer(self, cls: type) -> type[Derived]:
        return _plain_decomposer(cls) or RecordDecomposer


class AttrsDecomposer(RecordDecomposer):
    """Validators and converters do not run again."""

    ignored = (_ATTRS_HASH,)

    def __init__(self, cls: Any, trusted: bool = False) -> None:
        super().__init__(cls, trusted)
        code = getattr(cls.__hash__, "__code__", None)
        self._caches_hash = code is not None and _ATTRS_HASH in code.co_names
        self._is_plain &= not self._caches_hash
        self._is_its_dict &= not self._caches_hash

    def _declared_fields(self) -> dict[str, Field]:
        return {field.name: _attrs_field(field) for field in self.cls.__attrs_attrs__}

    def create(self, *arguments: object) -> object:
        value = super().create(*arguments)
        if self._caches_hash:  # the sender's hash is of no use in another process
            object.__setattr__(value, _ATTRS_HASH, None)
        return value

    def fill(self, value: object, data: Data) -> None:
        if type(data[1]) is dict and _ATTRS_HASH in data[1]:
            raise DecodeError("a message may not set its hash")
        super().fill(value, data)


def _attrs_field(field: Any) -> Field:
    attr, default = sys.modules["attr"], field.default
    if default is attr.NOTHING:
        return Field(None, field.init)
    if not isinstance(default, attr.Factory):
        return Field(lambda _: default, False)
    return Field(default.factory if default.takes_self else lambda _: default.factory(), False)


class PydanticDecomposer(Derived):
    """Its data is `(fields, [names that were set, extra fields, private attributes, others])`.

    As with pickle, validators do not run again, since they need not accept their own results.
    """

    _NAMES = shape_of(ListOf(ListOf(str)))
    _EXTRA = shape_of([ListOf(str), OneOf(None, dict), OneOf(None, dict), OneOf(None, dict)])

    def __init__(self, cls: Any, trusted: bool = False) -> None:
        super().__init__(cls, trusted)
        self.reads_items = self.restorer.needs_finish
        self._is_plain = not (
            self.reads_items or self.restorer.has_own_new or cls.__pydantic_root_model__
        )

    def _decompose_many(self, values: list[object]) -> list[Column] | None:
        count = len(values)
        rows = transposed(attribute_column(values, "__dict__"), tuple(self.cls.model_fields))
        if rows is None or not self._is_plain:
            return None
        sets = attribute_column(values, "__pydantic_fields_set__")
        names: Column
        if sets[0] and sets.count(sets[0]) == count:
            names = Columns(list, [[name] * count for name in sorted(sets[0])])
        else:
            names = list(map(sorted, sets))
        extra, private = (attribute_column(values, name) for name in _PYDANTIC_DICTS)
        return [rows, Columns(list, [names, extra, private, [None] * count])]

    def _recompose_many(self, columns: list[Column]) -> list[object] | None:
        parts = fields_of(columns[1], list, 4)
        has_fields = fields_of(columns[0], dict, tuple(self.cls.model_fields)) is not None
        if parts is None or not (self._is_plain and has_fields and all_are(parts[3], type(None))):
            return None
        names, extra, private = map(rows_of, parts[:3])
        self._NAMES.check(names)
        if not set(map(type, extra + private)) <= {dict, type(None)}:
            return None
        values = new_instances(self.cls, len(names))
        set_attribute_column(values, "__dict__", columns[0])
        set_attribute_column(values, "__pydantic_fields_set__", list(map(set, names)))
        for name, column in zip(_PYDANTIC_DICTS, (extra, private), strict=True):
            set_attribute_column(values, name, column)
        return values

    def decompose(self, value: Any) -> Data:
        fields, stored = self.cls.model_fields, vars(value)
        items = {name: item for name, item in stored.items() if name in fields}
        if len(items) < len(fields):  # as `model_construct` and `del` allow
            return as_reduction(self.restorer, value)
        others = {name: item for name, item in stored.items() if name not in fields}
        self.restorer.attributes.check_sent(others)
        extra = getattr(value, "__pydantic_extra__", None)
        private = getattr(value, "__pydantic_private__", None)
        return items, [sorted(value.__pydantic_fields_set__), extra, private, others or None]

    def create(self, *arguments: object) -> object:
        if arguments:
            raise DecodeError("it takes no constructor arguments here")
        return self.restorer.new()

    def fill(self, value: object, data: Data) -> None:
        if is_reduction(data):
            reduced.fill(self.restorer, value, data)
            return
        fields, stored = self.cls.model_fields, vars(value)
        items = check_fields(self.cls, data[0], fields)
        self._EXTRA.check(data[1])
        names, extra, private, others = data[1]
        for name, field in fields.items():
            if name in items:
                stored[name] = items[name]
            elif field.is_required():
                raise missing_field(self.cls, name)
            else:
                stored[name] = field.get_default(call_default_factory=True, validated_data=stored)
        if others:
            stored.update(self.restorer.attributes.check_received(others))
        object.__setattr__(value, "__pydantic_fields_set__", set(names))
        if not self.cls.__pydantic_root_model__:  # a root model has the other two on its class
            object.__setattr__(value, "__pydantic_extra__", extra)
        if private is not None or not self.cls.__pydantic_root_model__:
            object.__setattr__(value, "__pydantic_private__", private)
        self.restorer.finish(value)


class StructDecomposer(Derived):
    """msgspec makes no instance without its constructor, so `__post_init__` runs again."""

    def __init__(self, cls: Any, trusted: bool = False) -> None:
        super().__init__(cls, trusted)
        self._has_post_init = hasattr(cls, "__post_init__")
        self.reads_items |= self._has_post_init

    def decompose(self, value: object) -> Data:
        others = self.restorer.attributes.dict_of(value)
        self.restorer.attributes.check_sent(others)
        return {name: getattr(value, name) for name in self.cls.__struct_fields__}, others or None

    def recompose(self, data: Data) -> object:
        items = check_fields(self.cls, data[0], self.cls.__struct_fields__)
        if self._has_post_init:
            value = self.restorer.run(partial(self.cls, **items))
            self.restorer.attributes.write(value, items)  # undo what it has now done twice
        else:
            value = self.cls(**items)
        if data[1] is not None:
            self.restorer.attributes.write(value, data[1])
        self.restorer.finish(value)
        return value
