"""The decomposers for exceptions, built-in or a user's.

An exception is restored as it was, without running `__init__`: its arguments, attributes, notes,
cause and context. Its traceback stays behind, since that holds the sender's paths and source lines.
"""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from itertools import repeat
from types import MemberDescriptorType
from typing import Any

from tensorpost.errors import DecodeError, EncodeError
from tensorpost.registry.attributes import Items, Slot
from tensorpost.registry.decomposer import Constructed
from tensorpost.registry.derived import Data, Derived, are_empty, extra_of
from tensorpost.registry.reduced import ReduceDecomposer
from tensorpost.registry.shapes import ANY, DictOf, Instance, ListOf, Maybe, OneOf, shape_of
from tensorpost.wire.columns import Column, Columns, all_are, fields_of, rows_of

_GROUP = getattr(builtins, "BaseExceptionGroup", ())  # from Python 3.11 on
# A subclass cannot intercept the descriptors of the base class.
_ARGS, _CAUSE, _CONTEXT, _SUPPRESS = (
    vars(BaseException)[name]
    for name in ("args", "__cause__", "__context__", "__suppress_context__")
)
_OTHER_ERROR = OneOf(None, Instance(BaseException))
_HISTORY = {
    "notes": OneOf(None, list),
    "cause": _OTHER_ERROR,
    "context": _OTHER_ERROR,
    "suppress_context": bool,
}
_HISTORY_SHAPE = shape_of(_HISTORY)
_EXTRA = {"args": ListOf(ANY), "fields": DictOf(str, ANY), **_HISTORY, "state": Maybe(ANY)}
_SHAPE = shape_of((DictOf(str, ANY), _EXTRA))
_NO_HISTORY = {"notes": None, "cause": None, "context": None, "suppress_context": False}
_BARE_KEYS = ("args", "fields", *_NO_HISTORY)
_RUN_ARGUMENTS = shape_of(ListOf(ListOf(ANY)))
_GROUP_ARGUMENTS = shape_of((str, ListOf(Instance(BaseException))))
_NEW_ARGUMENTS = shape_of((ListOf(ANY),))


class ExceptionDecomposer(Derived):
    """Takes the instances of one exception class.

    Its data is `(attributes, {args, fields, notes, cause, context, suppress_context})`, where
    `fields` holds slots and built-in fields such as `errno`. If the class has a `__getstate__` or
    a `__setstate__`, its `state` in the extra takes the place of the attributes and the slots.
    """

    _shape = _SHAPE

    def __init__(self, cls: type[BaseException], trusted: bool = False) -> None:
        super().__init__(cls, trusted)
        self._is_group = issubclass(cls, _GROUP)
        self._has_hooks = self.restorer.gets_state or self.restorer.sets_state
        self._fields = dict(_fields_of(cls))
        restorer = self.restorer
        # Such an exception has no state but its arguments, attributes and history.
        self._is_plain = (
            not (self._is_group or self._has_hooks or restorer.has_own_new or restorer.needs_finish)
            and not restorer.hidden
        )

    def _decompose_many(self, values: list[Any]) -> list[Column] | None:
        """Take a run in which no exception has attributes, fields or a history."""
        if not self._is_plain or self._fields or not all(map(_is_bare, values)):
            return None
        count = len(values)
        arguments = [list(_ARGS.__get__(value)) for value in values]
        history = [[item] * count for item in _NO_HISTORY.values()]
        extras = Columns(dict, [arguments, [{} for _ in values], *history], _BARE_KEYS)
        return [[{} for _ in values], extras]

    def _recompose_many(self, columns: list[Column]) -> list[object] | None:
        parts = fields_of(columns[1], dict, _BARE_KEYS)
        if parts is None or not (self._is_plain and are_empty(columns[0]) and are_empty(parts[1])):
            return None
        for part, item in zip(parts[2:], _NO_HISTORY.values(), strict=True):
            if not all_are(part, type(item)) or any(rows_of(part)):
                return None
        arguments = rows_of(parts[0])
        _RUN_ARGUMENTS.check(arguments)
        values = list(map(self.restorer.compiled_base.__new__, repeat(self.cls, len(arguments))))
        for value, args in zip(values, arguments, strict=True):
            _ARGS.__set__(value, args)
        return values

    def decompose(self, value: Any) -> Data | Constructed:
        restorer = self.restorer
        restorer.check_visible(EncodeError)
        attributes = _without_notes(value.__dict__)
        fields = self._read_fields(value) if self._fields else {}
        args = list(_ARGS.__get__(value))
        extra = {"args": args, "fields": fields, **_history(value)}
        if restorer.gets_state:
            extra["fields"] = {
                k: v for k, v in fields.items() if k not in restorer.attributes.slots
            }
            state = self.cls.__getstate__(value)
            extra["state"] = restorer.checked_state(value, _without_notes(state))
            attributes = {}
        elif self._has_hooks:
            extra["state"], attributes = restorer.checked_state(value, attributes or None), {}
        elif attributes or restorer.needs_finish:
            attributes = restorer.checked_state(value, attributes)
        if self._is_group:
            return Constructed((value.message, list(value.exceptions)), attributes, extra)
        if restorer.has_own_new and args:
            return Constructed((list(args),), attributes, extra)
        return attributes, extra

    def _read_fields(self, value: object) -> Items:
        fields = {}
        for name, field in self._fields.items():
            try:
                item = field.__get__(value)
            except AttributeError:  # it was never assigned
                continue
            # A built-in field that was never set reads as None, but prints unlike None.
            if item is not None or field.__objclass__.__module__ != "builtins":
                fields[name] = item
        return fields

    def create(self, *arguments: Any) -> object:
        restorer = self.restorer
        if self._is_plain and not arguments:
            return restorer.compiled_base.__new__(self.cls)
        restorer.check_visible(DecodeError)
        if self._is_group:
            _GROUP_ARGUMENTS.check(arguments)
            return restorer.compiled_base.__new__(self.cls, *arguments)
        if not arguments:
            return restorer.new()
        if not restorer.has_own_new:
            raise DecodeError("it takes no constructor arguments here")
        _NEW_ARGUMENTS.check(arguments)
        return restorer.new(*arguments[0])

    def fill(self, value: Any, data: Data) -> None:
        attributes, extra = data
        restorer = self.restorer
        _ARGS.__set__(value, extra["args"])
        for name, item in extra["fields"].items():
            if name in self._fields:
                self._fields[name].__set__(value, item)
            elif restorer.attributes.may_set(name, item):  # a field of another Python or platform
                value.__dict__[name] = item
        if attributes:
            restorer.attributes.write(value, attributes)
        if "state" in extra or restorer.needs_finish:
            restorer.set_state(value, extra.get("state"))
        _set_history(value, extra)


class ReducedExceptionDecomposer(ReduceDecomposer):
    """For an exception with a `__reduce__` of its own. The extra also has its notes and causes.

    It also reads the data of an `ExceptionDecomposer`, which a sender without that hook writes.
    """

    def __init__(self, cls: type, trusted: bool = False) -> None:
        super().__init__(cls, trusted)
        self._plain = ExceptionDecomposer(cls, trusted)

    def decompose(self, value: Any) -> Data | Constructed:
        data = super().decompose(value)
        found = data if isinstance(data, Constructed) else Constructed((), *data)
        extra = {**(found.extra or {}), **_history(value)}
        items = found.items if "contents" in extra else _without_notes(found.items)
        return Constructed(found.arguments, items, extra)

    def create(self, *arguments: object) -> object:
        if len(arguments) == 2:  # those of a group
            return self._plain.create(*arguments)
        if arguments or self.restorer.hidden:
            return super().create(*arguments)
        return self.restorer.new()

    def fill(self, value: object, data: Data) -> None:
        extra = extra_of(data)
        if "args" in extra and type(value) is self.cls:
            _SHAPE.check(data)
            self._plain.fill(value, data)
            return
        history = {name: extra.get(name) for name in _HISTORY}
        _HISTORY_SHAPE.check(history)
        super().fill(value, data)
        if isinstance(value, BaseException):  # a constructor may return anything
            _set_history(value, history)


def _is_bare(error: BaseException) -> bool:
    has_history = error.__cause__ is not None or error.__context__ is not None
    return not (has_history or error.__suppress_context__ or error.__dict__)


def _without_notes(state: Any) -> Any:
    if type(state) is not dict or "__notes__" not in state:
        return state
    return {name: item for name, item in state.items() if name != "__notes__"}


def _history(error: BaseException) -> Items:
    cause, context, suppress = error.__cause__, error.__context__, error.__suppress_context__
    notes = error.__dict__.get("__notes__")
    return {
        "notes": notes if notes is None or type(notes) is list else list(notes),
        "cause": cause,
        # `raise ... from` hides the context, and what was hidden stays behind.
        "context": None if suppress and context is not cause else context,
        "suppress_context": suppress,
    }


def _set_history(error: BaseException, history: Items) -> None:
    if history["notes"] is not None:
        error.__dict__["__notes__"] = history["notes"]
    _CAUSE.__set__(error, history["cause"])  # this also sets `__suppress_context__`
    _CONTEXT.__set__(error, history["context"])
    _SUPPRESS.__set__(error, history["suppress_context"])


def _fields_of(cls: type) -> Iterator[tuple[str, Slot]]:
    """Yield the descriptors of what an instance holds outside its `args` and its `__dict__`."""
    for base in reversed(cls.__mro__):
        if base is OSError:
            yield "characters_written", vars(base)["characters_written"]
        for name, member in vars(base).items():
            # A group's fields go to its constructor. The object that lacked an attribute could
            # be anything, and pickle leaves it behind too.
            skipped = base is _GROUP or (base is AttributeError and name == "obj")
            if type(member) is MemberDescriptorType and not name.endswith("__") and not skipped:
                yield name, member
