"""The classes of attrs, pydantic and msgspec. None of those libraries is imported here.

Their fields are steps of a path, and come and go as a dataclass's do.
"""

from __future__ import annotations

import sys
from typing import Any

from tensorpost.errors import DecodeError
from tensorpost.registry.attributes import Attributes
from tensorpost.registry.derived import Derived, Field, RecordDecomposer, has_no_builtin_base
from tensorpost.registry.instances import hook_owner
from tensorpost.wire.scans import copied

_ATTRS_HASH = "_attrs_cached_hash"


def derive_model(cls: Any) -> Derived | None:
    """None too for a class that has pickle hooks of its own, which know better."""
    names = "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__"
    hooks = [(owner, vars(owner)[name]) for name in names if (owner := hook_owner(cls, name))]
    if hasattr(cls, "__attrs_attrs__") and has_no_builtin_base(cls):
        generated = ("slots_getstate", "slots_setstate")
        if all(getattr(hook, "__name__", None) in generated for _, hook in hooks):
            return AttrsDecomposer(cls)
    elif hasattr(cls, "__pydantic_fields_set__"):
        if all(owner.__module__.startswith("pydantic.") for owner, _ in hooks):
            return PydanticDecomposer(cls)
    elif hasattr(cls, "__struct_fields__") and all(
        owner.__module__.startswith("msgspec") for owner, _ in hooks
    ):
        return StructDecomposer(cls)
    return None


class AttrsDecomposer(RecordDecomposer):
    """Validators and converters do not run again."""

    identity = True
    ignored = (*RecordDecomposer.ignored, _ATTRS_HASH)

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, {field.name: _attrs_field(field) for field in cls.__attrs_attrs__})
        code = getattr(cls.__hash__, "__code__", None)
        self._caches_hash = code is not None and _ATTRS_HASH in code.co_names

    def create(self, *arguments: Any) -> Any:
        value = super().create(*arguments)
        if self._caches_hash:  # the sender's hash is of no use in another process
            object.__setattr__(value, _ATTRS_HASH, None)
        return value

    def _may_set(self, name: str) -> bool:
        return name != _ATTRS_HASH and super()._may_set(name)


def _attrs_field(field: Any) -> Field:
    attr, default = sys.modules["attr"], field.default
    if default is attr.NOTHING:
        return Field(None, field.init)
    if not isinstance(default, attr.Factory):
        return Field(lambda _: default, False)
    return Field(default.factory if default.takes_self else lambda _: default.factory(), False)


class PydanticDecomposer(Derived):
    """Its data is `(fields, [names that were set, extra fields, private attributes])`.

    As with pickle, validators do not run again: they need not accept their own results.
    """

    container = True
    identity = True

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self._attributes = Attributes(cls)

    def decompose(self, value: Any) -> Any:
        fields = self.cls.model_fields  # the rest of `__dict__` is the cache of cached properties
        items = {name: item for name, item in vars(value).items() if name in fields}
        others = {name: item for name, item in vars(value).items() if name not in fields}
        others = {name: item for name, item in others.items() if not hasattr(self.cls, name)}
        self._attributes.check_sent(others)
        extra = getattr(value, "__pydantic_extra__", None)
        private = getattr(value, "__pydantic_private__", None)
        return items, [sorted(value.__pydantic_fields_set__), extra, private, others or None]

    def create(self, *arguments: Any) -> Any:
        if arguments:
            raise DecodeError("it takes no constructor arguments here")
        return object.__new__(self.cls)

    def fill(self, value: Any, data: Any) -> None:
        items, (names, extra, private, others) = data
        self._check_fields(items, self.cls.model_fields)
        copied(names)
        has_form = type(names) is list and all(type(name) is str for name in names)
        if not has_form or not {type(extra), type(private)} <= {dict, type(None)}:
            raise DecodeError("its data is not that of a pydantic model")
        stored = vars(value)
        for name, field in self.cls.model_fields.items():
            if name in items:
                stored[name] = items[name]
            elif field.is_required():
                raise self._missing(name)
            else:
                stored[name] = field.get_default(call_default_factory=True, validated_data=stored)
        self._attributes.check_received(others or {})
        stored.update(others or {})
        object.__setattr__(value, "__pydantic_fields_set__", set(names))
        if not self.cls.__pydantic_root_model__:  # whose other two are None on the class
            object.__setattr__(value, "__pydantic_extra__", extra)
        if private is not None or not self.cls.__pydantic_root_model__:
            object.__setattr__(value, "__pydantic_private__", private)

    def recompose(self, data: Any) -> Any:
        value = self.create()
        self.fill(value, data)
        return value


class StructDecomposer(Derived):
    """msgspec makes no instance without its constructor, so `__post_init__` runs again."""

    container = True
    identity = True

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.reads_items = hasattr(cls, "__post_init__")
        self._attributes = Attributes(cls)

    def decompose(self, value: Any) -> Any:
        others = self._attributes.dict_of(value)
        self._attributes.check_sent(others)
        return {name: getattr(value, name) for name in self.cls.__struct_fields__}, others or None

    def recompose(self, data: Any) -> Any:
        items, others = data
        self._check_fields(items, self.cls.__struct_fields__)
        value = self.cls(**items)
        if self.reads_items:  # undo what `__post_init__` has now done twice
            self._attributes.write(value, items)
        self._attributes.write(value, others or {})
        return value
