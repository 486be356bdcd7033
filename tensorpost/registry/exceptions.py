"""The decomposer for exceptions, built-in or a user's.

An exception is restored as it was, without running `__init__`: its arguments, attributes, notes,
cause and context. A traceback cannot travel, so its text is added as a last note, which Python
prints when the exception is raised again.
"""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

from tensorpost.errors import DecodeError, EncodeError, UsageError, brief, show_type
from tensorpost.registry.decomposer import Constructed, Decomposer
from tensorpost.registry.instances import extra_of
from tensorpost.registry.reduced import ReduceDecomposer
from tensorpost.wire.scans import copied

_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # from Python 3.11 on
_BASE = vars(BaseException)  # its descriptors, which a subclass cannot intercept
_UNICODE_OBJECTS = {UnicodeDecodeError: bytes, UnicodeEncodeError: str, UnicodeTranslateError: str}


class ExceptionDecomposer(Decomposer[Any]):
    """Takes the instances of one exception class.

    Its data is `(attributes, {args, fields, notes, cause, context, suppress_context})`, where
    `fields` holds slots and built-in fields such as `errno`.

    Raises UsageError if a compiled base of `cls` keeps state that Python cannot see.
    """

    container = True
    identity = True

    def __init__(self, cls: type[BaseException]) -> None:
        self.cls = cls
        base: Any = cls
        while not isinstance(vars(base).get("__new__"), BuiltinFunctionType):
            base = base.__base__
        if base.__module__ != "builtins":
            raise UsageError(
                f"{show_type(cls)} keeps hidden state in {show_type(base)}; "
                "register a tensorpost.Decomposer for it"
            )
        self._base = base
        self._fields = dict(_fields_of(cls))

    def supported_type(self) -> type[BaseException]:
        return self.cls

    def decompose(self, value: Any) -> Any:
        attributes = {name: item for name, item in vars(value).items() if name != "__notes__"}
        for name in attributes:
            if not self._may_set(name):
                raise EncodeError(f"its attribute {name!r} hides a method; delete that attribute")
        fields = dict(self._read_fields(value))
        if not self._are_safe(fields):
            raise EncodeError("its object, start or end is not valid; send str(error)")
        extra = {"args": list(_BASE["args"].__get__(value)), "fields": fields, **_history(value)}
        if isinstance(value, _GROUP):
            return Constructed((value.message, list(value.exceptions)), attributes, extra)
        return attributes, extra

    def create(self, *arguments: Any) -> Any:
        expected = [str, list] if issubclass(self.cls, _GROUP) else []
        if [type(argument) for argument in arguments] != expected:
            raise DecodeError("its constructor's arguments are not valid")
        copied(*arguments)
        return self._base.__new__(self.cls, *arguments)

    def fill(self, value: Any, data: Any) -> None:
        attributes, extra = data
        args, fields = extra["args"], extra["fields"]
        if (type(attributes), type(fields), type(args)) != (dict, dict, list) or not self._are_safe(
            fields
        ):
            raise DecodeError("its data is not that of an exception")
        copied(args, fields)
        for name in attributes:
            if not self._may_set(name):
                raise DecodeError(f"the attribute {brief(name)} would hide a method")
        vars(value).update(attributes)
        _BASE["args"].__set__(value, args)
        for name, item in fields.items():
            if name in self._fields:
                self._fields[name].__set__(value, item)
            elif self._may_set(name):  # a field of another Python version or platform
                vars(value)[name] = item
        _set_history(value, extra)

    def recompose(self, data: Any) -> Any:
        value = self.create()
        self.fill(value, data)
        return value

    def _may_set(self, name: object) -> bool:
        """A message may add data to an instance, but may not replace its behaviour."""
        if type(name) is not str or (name.startswith("__") and name.endswith("__")):
            return False
        return not callable(getattr(self.cls, name, None))

    def _read_fields(self, value: Any) -> Iterator[tuple[str, Any]]:
        for name, field in self._fields.items():
            try:
                item = field.__get__(value)
            except AttributeError:  # an empty slot
                continue
            # A built-in field that was never set reads as None, but prints unlike None.
            if item is not None or field.__objclass__.__module__ != "builtins":
                yield name, item

    def _are_safe(self, fields: dict[str, Any]) -> bool:
        """Python prints a Unicode error by indexing its object, with no check of either."""
        for base, holds in _UNICODE_OBJECTS.items():
            if issubclass(self.cls, base):
                start, end = fields.get("start"), fields.get("end")
                are_positions = type(start) is type(end) is int and min(start, end) >= 0
                return are_positions and type(fields.get("object", holds())) is holds
        return True


class ReducedExceptionDecomposer(ReduceDecomposer):
    """For an exception with a `__reduce__` of its own, which may leave out what cannot travel.

    Where that names a function, the exception is taken apart like any other.
    """

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        try:
            self._plain: ExceptionDecomposer | None = ExceptionDecomposer(cls)
        except UsageError:
            self._plain = None

    def decompose(self, value: Any) -> Any:
        try:
            data = super().decompose(value)
        except EncodeError:
            if self._plain is None:
                raise
            return self._plain.decompose(value)
        data = Constructed((), *data) if type(data) is tuple else data
        data.extra = {**(data.extra or {}), **_history(value)}
        return data

    def _checked(self, value: Any, state: Any) -> Any:
        if type(state) is dict:
            state = {name: item for name, item in state.items() if name != "__notes__"}
        return super()._checked(value, state)

    def fill(self, value: Any, data: Any) -> None:
        if self._plain is not None and "args" in extra_of(data):
            self._plain.fill(value, data)
        else:
            super().fill(value, data)
            _set_history(value, data[1])


def _history(error: BaseException) -> dict[str, Any]:
    # `raise ... from` hides the context, and what was hidden stays behind.
    hidden = error.__suppress_context__ and error.__context__ is not error.__cause__
    return {
        "notes": _notes(error),
        "cause": error.__cause__,
        "context": None if hidden else error.__context__,
        "suppress_context": error.__suppress_context__,
    }


def _set_history(error: BaseException, history: dict[str, Any]) -> None:
    if type(history["notes"]) is list:
        vars(error)["__notes__"] = history["notes"]
    elif history["notes"] is not None:
        raise DecodeError("its data is not that of an exception")
    for name in ("cause", "context", "suppress_context"):  # the first also sets the last
        _BASE[f"__{name}__"].__set__(error, history[name])


def _fields_of(cls: type) -> Iterator[tuple[str, Any]]:
    """The descriptors of what an instance holds outside its `args` and its `__dict__`."""
    for base in reversed(cls.__mro__):
        if base is OSError:
            yield "characters_written", vars(base)["characters_written"]
        for name, member in vars(base).items():
            # A group's fields go to its constructor. The object that lacked an attribute could
            # be anything, and pickle leaves it behind too.
            skipped = base is _GROUP or (base is AttributeError and name == "obj")
            if type(member) is MemberDescriptorType and not name.endswith("__") and not skipped:
                yield name, member


def _notes(error: BaseException) -> list[Any] | None:
    notes = vars(error).get("__notes__")
    if error.__traceback__ is None:
        return None if notes is None else list(notes)
    import traceback

    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    return [*(notes or ()), f"Traceback on the sender (most recent call last):\n{frames}"]
