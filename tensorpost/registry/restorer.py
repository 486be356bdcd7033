"""Pickle's protocol for one class: the only place where its own restore code is called.

Pickle restores an instance in three steps, and so does a `Restorer`: it makes the instance, adds
its items, and then sets its state. Which code runs follows from the receiver's class alone. A
message supplies only the data, and the code runs under the guard unless the class is trusted.
"""

from __future__ import annotations

import contextlib
import enum
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import starmap
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType
from typing import Any, TypeVar

from tensorpost.errors import (
    DecodeError,
    EncodeError,
    brief,
    show_error,
    show_type,
)
from tensorpost.registry.attributes import Attributes, Items
from tensorpost.registry.guard import check_at_end, guarded, guarded_each, watch
from tensorpost.registry.hooks import (
    IMMUTABLES,
    NEW_ARGUMENTS,
    builtin_base,
    compiled_base,
    hidden_state_in,
    hook_owner,
    reduces,
)
from tensorpost.registry.names import library_of
from tensorpost.registry.safeguards import Safeguard, safeguard_of
from tensorpost.wire.budget import copied, is_large, once
from tensorpost.wire.columns import Column, Columns, rows_of, set_attribute_column

T = TypeVar("T")
Arguments = tuple[object, ...]
Pairs = Iterable[tuple[object, object]]

# The reductions of these built-in types call the class, with arguments of these types.
_CALLED_WITH: dict[type, list[list[type]]] = {
    OrderedDict: [[], [list]],
    set: [[], [list]],
    frozenset: [[], [list]],
    bytearray: [[], [bytes], [str, str]],
    deque: [[], [tuple, int], [list], [list, int]],
}
_INERT = frozenset({str, bytes, int, tuple})
_FEW = 16  # copying no more arguments than this is not worth counting
_NO_SAFEGUARD = Safeguard()


class Restorer:
    """Takes the state out of the instances of one class, and builds new ones from a message's."""

    def __init__(self, cls: Any, trusted: bool = False) -> None:
        self.cls, self.trusted = cls, trusted
        self.attributes = Attributes(cls)
        self.base = builtin_base(cls)
        self.reduces = reduces(cls)
        self.takes_arguments = hook_owner(cls, *NEW_ARGUMENTS) is not None
        self.gets_state = hook_owner(cls, "__getstate__") is not None
        self.sets_state = hook_owner(cls, "__setstate__") is not None
        self.compiled_base = compiled_base(cls)
        self.has_own_new = type(cls.__new__) is not BuiltinFunctionType
        self.hidden = self._unreachable_state()
        self.safeguard = safeguard_of(cls) or _NO_SAFEGUARD
        self.is_safeguarded = self.safeguard is not _NO_SAFEGUARD
        self._implicit_methods = () if trusted else _implicit_methods(cls)
        # Without this, an instance is whole as soon as its attributes are stored.
        self.needs_finish = bool(self._implicit_methods) or self.is_safeguarded

    def _unreachable_state(self) -> type | None:
        """Return the compiled base whose state no hook of the class can reach, if there is one."""
        if issubclass(self.cls, BaseException):
            return None if self.compiled_base.__module__ == "builtins" else self.compiled_base
        hidden = hidden_state_in(self.cls, self.base)
        # Only a hook that was written with that base in mind can reach its state.
        for name in (*NEW_ARGUMENTS, "__getstate__") if self.sets_state else NEW_ARGUMENTS:
            owner = hook_owner(self.cls, name)
            if hidden and owner and issubclass(owner, hidden):
                return None
        return hidden

    def check_visible(self, error: type[Exception]) -> None:
        """Raise `error` if an instance would lose state that Python cannot see."""
        if self.hidden:
            raise error(
                f"it keeps hidden state in {show_type(self.hidden)}, which would be lost; "
                "register a tensorpost.Decomposer for it on both sides"
            )

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Call code of the class."""
        return function(*arguments) if self.trusted else guarded(self.cls, function, *arguments)

    def run_each(self, function: Callable[..., T], rows: Iterable[Iterable[object]]) -> list[T]:
        """Call code of the class with each row of arguments."""
        if self.trusted:
            return list(starmap(function, rows))
        return guarded_each(self.cls, function, rows)

    # The sender's side.

    def state_of(self, value: object) -> object:
        """Return the state that pickle would take, or None. Raises EncodeError."""
        if self.gets_state:
            return self.checked_state(value, self.cls.__getstate__(value))
        if self.safeguard.get_state is not None:
            return self.checked_state(value, self.attributes.dict_of(value))
        items = self.attributes.read(value)
        slots = self.attributes.slots
        if self.sets_state and not items.keys().isdisjoint(slots):
            # Pickle hands slots to a `__setstate__` in this form.
            others = {name: item for name, item in items.items() if name not in slots}
            return others or None, {name: item for name, item in items.items() if name in slots}
        return self._safeguarded(value, items or None)

    def checked_state(self, value: object, state: object) -> object:
        """Return a hook's state in the form to send. Raises EncodeError if no reader takes it."""
        if type(state) is dict:
            state = self.attributes.without_idle(value, state)
        state = self._safeguarded(value, state)
        if state is None:
            return None
        if self.sets_state:
            self.check_for_setstate(value, state)
            return state
        parts = _split_state(state)
        if parts is None:
            raise EncodeError(
                "its state is not a dict of attributes; give its class a __setstate__"
            )
        items, assigned = parts
        merged = {**items, **assigned} if assigned else items
        self.attributes.check_sent(merged)
        return merged if assigned.keys() <= self.attributes.slots.keys() else (items, assigned)

    def check_for_setstate(self, value: object, state: object) -> None:
        """Raise EncodeError if `call_setstate` would refuse this state."""
        for name, item in self._risky_items(state):
            stored = self.attributes.dict_of(value)
            if callable(item) or (name in stored and stored[name] is item):
                self.attributes.check_sent({name: item})

    def _safeguarded(self, value: object, state: object) -> object:
        safeguard = self.safeguard
        if safeguard is _NO_SAFEGUARD:
            return state
        if safeguard.get_state is not None:
            state = safeguard.get_state(value, state)
        self._check_as_a_reader(safeguard.check_state, value, state)
        self._check_as_a_reader(safeguard.check_value, value)
        return state

    def check_sent_arguments(self, arguments: Arguments) -> None:
        """Raise EncodeError if the class's safeguard would refuse to make it from these."""
        self._check_as_a_reader(self.safeguard.check_arguments, arguments)

    def _check_as_a_reader(self, check: Callable[..., object] | None, *parts: object) -> None:
        if check is None or self.trusted:
            return
        try:
            _explained(check, *parts)
        except DecodeError as error:
            raise EncodeError(f"{error}, so no reader would take it; make it again") from None

    def new_arguments(self, value: object) -> tuple[Arguments, Items]:
        """Return what the class's `__getnewargs_ex__` or `__getnewargs__` gives."""
        if hook_owner(self.cls, "__getnewargs_ex__"):
            arguments, keywords = self.cls.__getnewargs_ex__(value)
        else:
            arguments, keywords = self.cls.__getnewargs__(value), {}
        positional, named = tuple(arguments), dict(keywords)
        count_arguments(positional, named)
        self.check_sent_arguments(positional)
        return positional, named

    # The first step: making an instance.

    def make(
        self, way: object, arguments: object, keywords: object, or_relative: bool = False
    ) -> Any:
        """Make an instance in one of pickle's three ways, if the class's own hooks allow that way.

        - "new" calls `cls.__new__(cls, *arguments, **keywords)`;
        - "call" calls `cls(*arguments)`;
        - "base" copies a value of the built-in base, as `copyreg._reconstructor` does.

        With `or_relative`, the class may answer with an instance of a related class.
        """
        if type(way) is not str or type(arguments) is not tuple or type(keywords) is not dict:
            raise _wrong_form()
        count_arguments(arguments, keywords)
        if self.safeguard is not _NO_SAFEGUARD:
            self._check(self.safeguard.check_arguments, arguments)
        cls = self.cls
        if way == "new" and (self.reduces or self.takes_arguments):
            value = self.run(partial(cls.__new__, cls, *arguments, **keywords))
            if type(value) is not cls and self._sends_all_state():
                return object.__new__(cls)  # pickle would give the other value, and the value wins
            return self._made(value, or_relative)
        if keywords:
            raise _wrong_form()
        if way == "call" and (self.reduces or issubclass(cls, enum.Enum)):
            return self._made(self.run(cls, *arguments), or_relative)
        self.check_visible(DecodeError)
        types = [type(argument) for argument in arguments]
        copied(*arguments)
        if way == "new" and types == ([self.base] if self.base in IMMUTABLES else []):
            return self.new(*arguments)
        if way == "new" and self.base is complex and types == [float, float]:
            return self.new(complex(*arguments))
        if way == "base" and types == ([] if self.base is object else [self.base]):
            return self._initialized(self.base, arguments)
        if way == "call":
            return self._called_as_base(arguments, types)
        raise _wrong_form()

    def call_each(self, rows: list[Arguments]) -> list[object]:
        """Make many instances in the way "call". The class must have a reduction of its own."""
        for arguments in rows:
            count_arguments(arguments, None)
        values = self.run_each(self.cls, rows)
        for value in values:
            self._made(value)
        return values

    def new(self, *arguments: object) -> Any:
        """Call `__new__` with the arguments of the built-in base, if that has any.

        A class's own `__new__` may need others, or change the value that it is given. Pickle then
        fails or gives another value, and we fall back on the base's `__new__`.
        """
        if self.has_own_new:
            value = self.run(_attempt, self.cls.__new__, self.cls, *arguments)
            is_wrong = type(value) is not self.cls or (
                self.base in IMMUTABLES and not _is_same(IMMUTABLES[self.base](value), arguments[0])
            )
            if not is_wrong:
                return value
        return self.compiled_base.__new__(self.cls, *arguments)

    def new_tuple(self, items: Arguments) -> Any:
        """Make a named tuple by its class's own `__new__`, with the same fallback as `new`."""
        value = self.run(_attempt, self.cls.__new__, self.cls, *items)
        if type(value) is self.cls and _is_same(IMMUTABLES[tuple](value), items):
            return value
        return tuple.__new__(self.cls, items)

    def initialize(self, value: object) -> None:
        """Pickle calls some containers' classes, and their hooks may count on `__init__`."""
        if self.base in (OrderedDict, set, deque) and (self.gets_state or self.sets_state):
            self.run(_attempt, self.cls.__init__, value)

    def _called_as_base(self, arguments: Arguments, types: list[type]) -> object:
        """A built-in base's reduction calls the class. Do the base's part of that call only."""
        if issubclass(self.cls, BaseException):
            return self._called_as_exception(arguments, types)
        if issubclass(self.cls, Counter) and types == [dict]:
            return self._initialized(dict, arguments)
        if self.base is defaultdict and len(types) <= 1:
            return self._initialized(defaultdict, arguments)
        if types not in _CALLED_WITH.get(self.base, ()):
            raise DecodeError("its class has no __reduce__ here, so a message may not call it")
        value = self._initialized(self.base, arguments)
        self.initialize(value)
        return value

    def _called_as_exception(self, arguments: Arguments, types: list[type]) -> object:
        """The built-in `__init__` takes fields such as `StopIteration.value` from the arguments."""
        base: Any = next(base for base in self.cls.__mro__ if base.__module__ == "builtins")
        value = self.new(*arguments)
        # These iterate or convert their arguments, which must not run another class's code.
        if issubclass(base, (SyntaxError, UnicodeError)) and not _INERT.issuperset(types):
            base = BaseException
        try:
            base.__init__(value, *arguments)
        except TypeError:  # a subclass has arguments of its own
            BaseException.__init__(value, *arguments)
        return value

    def _initialized(self, base: Any, arguments: Arguments) -> object:
        value = base.__new__(self.cls, *arguments)
        if base.__init__ is not object.__init__:
            base.__init__(value, *arguments)
        return value

    def _sends_all_state(self) -> bool:
        """Whether an instance is whole once it has its state, so that `__new__` adds nothing."""
        return self.compiled_base is object and not (self.reduces or self.gets_state or self.hidden)

    def _made(self, value: T, or_relative: bool = False) -> T:
        if type(value) is not self.cls and not (or_relative and _is_related(type(value), self.cls)):
            raise DecodeError(f"its constructor gave a {show_type(type(value))}")
        return value

    # The second step: adding items.

    def add_items(self, value: object, appended: list[object], pairs: Pairs) -> None:
        """Add items by the class's own `extend` or `append`, and its `__setitem__`."""
        self.run(_add_items, self.cls, value, appended, pairs)

    def offer_items(self, value: object, appended: list[object], pairs: Pairs) -> None:
        """Do as `add_items` does, for a caller that then stores the items itself."""
        self.run(_attempt, _add_items, self.cls, value, appended, pairs)

    # The third step: setting the state.

    def set_state(self, value: object, state: object) -> None:
        """Give an instance its state, which may be None, and so complete it."""
        safeguard = self.safeguard
        if safeguard.check_state is not None:
            self._check(safeguard.check_state, value, state)
        if safeguard.set_state is not None:
            _explained(safeguard.set_state, value, state)
        elif state is not None and self.sets_state:
            self.call_setstate(value, state)
        elif state is not None:
            self._store(value, state)
        if self.needs_finish:
            self.finish(value)

    def offer_state(self, value: object, state: object) -> None:
        """Call `__setstate__` on an instance that is whole already, so that the call may fail."""
        self.run(_attempt, self.cls.__setstate__, value, state)

    def takes_states(self, column: Column) -> bool:
        """Whether a run's states are transposed dicts whose names need no check for each value."""
        if self.needs_finish or not isinstance(column, Columns) or column.keys is None:
            return False
        return all(map(self.attributes.is_assignable, column.keys))

    def set_states(self, values: list[object], states: Any) -> None:
        """Give many instances their states, from a column that `takes_states` has accepted."""
        if self.sets_state:
            self.run_each(self.cls.__setstate__, zip(values, rows_of(states), strict=True))
        else:
            for name, field in zip(states.keys, states.columns, strict=True):
                set_attribute_column(values, name, field)

    def finish(self, value: object) -> None:
        """Start the checks that last until the end of the decode."""
        if self._implicit_methods:
            watch(self.cls, self._implicit_methods)
        if self.safeguard.check_value is not None:
            # What the value holds may be in a cycle, and so may still change.
            check_at_end(partial(self._check_value, value))

    def _store(self, value: object, state: object) -> None:
        parts = _split_state(state)
        if parts is None:
            raise DecodeError("its attributes are not a dict")
        items, assigned = parts
        if isinstance(value, BaseException):
            items = _without_fields(value, items)
        self.attributes.write(value, items)
        if not assigned:
            return
        for name, item in self.attributes.check_received(assigned).items():
            # Pickle assigns these. Only a hook can have put a property's name among them.
            if name not in self.attributes.slots and (self.gets_state or self.reduces):
                self.run(setattr, value, name, item)
            else:
                self.attributes.write(value, {name: item})

    def call_setstate(self, value: object, state: object) -> None:
        """A `__setstate__` usually stores what it is given, so none of that may hide a method."""
        risky = self._risky_items(state)
        for name, item in risky:
            if callable(item):
                raise DecodeError(f"the attribute {brief(name)} would hide a method")
        self.run(self.cls.__setstate__, value, state)
        for name, item in risky:
            stored = self.attributes.dict_of(value)
            if name in stored and stored[name] is item:
                raise DecodeError(f"the attribute {brief(name)} would hide a method")

    def _risky_items(self, state: object) -> list[tuple[str, object]]:
        """List what would hide a method if a `__setstate__` turned it into an attribute."""
        safe_names = self.attributes.safe_names
        if type(state) is dict and len(state) <= len(safe_names) and safe_names.issuperset(state):
            return []
        return self._scan(state)

    def _scan(self, state: object) -> list[tuple[str, object]]:
        def remembered(scan: Callable[[Any], list[T]], part: object) -> list[T]:
            # Many instances may hold one large part.
            if isinstance(part, (dict, list, tuple)) and is_large(part):
                return once((self.cls, scan.__name__, len(part)), [part], partial(scan, part))
            return scan(part)

        def in_dict(part: dict[object, object]) -> list[tuple[str, object]]:
            named = ((key, item) for key, item in dict.items(part) if isinstance(key, str))
            return [pair for pair in named if not self.attributes.may_set(*pair)]

        def in_state(state: object) -> list[tuple[str, object]]:
            return [pair for part in _dicts_in(state) for pair in remembered(in_dict, part)]

        found = remembered(in_state, state)
        copied(found)
        return found

    def _check(self, check: Callable[..., object] | None, *parts: object) -> None:
        """A library's check reads properties of what a message built, so it is guarded too."""
        if check is None or self.trusted:
            return
        if self.cls.__module__ == "builtins":  # not worth installing the guard's hook
            _explained(check, *parts)
        else:
            guarded(self.cls, _explained, check, *parts)

    def _check_value(self, value: object) -> None:
        try:
            self._check(self.safeguard.check_value, value)
        except DecodeError as error:
            raise type(error)(f"cannot decode a {show_type(self.cls)}: {error}") from None


def count_arguments(arguments: Arguments, keywords: Items | None) -> None:
    """Charge for a call's copy of its arguments, which many values may share. Both sides do."""
    if len(arguments) > _FEW or keywords:
        copied(arguments, keywords)


def _explained(step: Callable[..., object], *parts: object) -> None:
    """Run a step of a safeguard. A part that is missing or of another type fails in any way."""
    try:
        step(*parts)
    except DecodeError:
        raise
    except Exception as error:
        why = show_error(error).removeprefix("ValueError: ")
        raise DecodeError(f"its state is not valid: {why}") from None


def _is_related(cls: type, other: type) -> bool:
    """Whether the two classes have a base in common that is not the standard library's."""
    common = set(cls.__mro__).intersection(other.__mro__)
    return any(library_of(base) not in sys.stdlib_module_names for base in common)


def _wrong_form() -> DecodeError:
    return DecodeError("its constructor's arguments have the wrong form for its class here")


def _attempt(function: Callable[..., object], *arguments: object) -> object:
    with contextlib.suppress(Exception):
        return function(*arguments)
    return None


def _is_same(made: object, sent: Any) -> bool:
    """Compare two plain values of one type, without running the code of any item."""
    if isinstance(made, (tuple, frozenset)):
        ids = [list(map(id, items)) for items in (made, sent)]
        return ids[0] == ids[1] if type(made) is tuple else sorted(ids[0]) == sorted(ids[1])
    return repr(made) == repr(sent) if isinstance(made, (float, complex)) else bool(made == sent)


def _add_items(cls: Any, value: Any, appended: list[object], pairs: Pairs) -> None:
    # The methods are looked up on the class, where a message can put nothing.
    if appended and hasattr(cls, "extend"):
        cls.extend(value, appended)
    else:
        for item in appended:
            cls.append(value, item)
    for key, item in pairs:
        value[key] = item


def _without_fields(error: BaseException, items: Items) -> Items:
    """Assign an exception's built-in fields, such as `ImportError.name`, and return the rest."""
    copied(items)
    rest = dict(items)
    for base in type(error).__mro__:
        for name, member in vars(base).items() if base.__module__ == "builtins" else ():
            if type(member) is MemberDescriptorType and name in rest:
                member.__set__(error, rest.pop(name))
    if type(rest.get("args")) is tuple:  # from Python 3.12 on, an AttributeError's state has them
        vars(BaseException)["args"].__set__(error, rest.pop("args"))
    return rest


def _split_state(state: Any) -> tuple[Items, Items] | None:
    """Without a `__setstate__`, a state is a dict, or a pair of a dict and a dict of slots."""
    if type(state) is dict:
        return state, {}
    parts = state if type(state) is tuple and len(state) == 2 else (state, None)
    if not all(part is None or issubclass(type(part), dict) for part in parts):
        return None
    copied(*parts)
    items, assigned = ({} if part is None else dict(dict.items(part)) for part in parts)
    return items, assigned


def _dicts_in(state: Any) -> list[dict[object, object]]:
    """List the dicts at the top of a state, and pydantic's `__dict__` within them."""
    parts = state if type(state) in (tuple, list) else (state,)
    dicts = {id(part): part for part in parts if issubclass(type(part), dict)}
    for part in list(dicts.values()):
        inner: Any = dict.get(part, "__dict__")
        if issubclass(type(inner), dict):
            dicts[id(inner)] = inner
    return list(dicts.values())


def _implicit_methods(cls: type) -> tuple[CodeType, ...]:
    """List the class's own methods that Python calls when an instance is a key or is dropped."""
    names = ("__del__",) if cls.__hash__ is None else ("__del__", "__hash__", "__eq__")
    return tuple(
        method.__code__
        for name in names
        if type(method := getattr(cls, name, None)) is FunctionType
        and str(method.__module__).partition(".")[0] not in sys.stdlib_module_names
        # dataclasses and attrs generate methods that only compare fields.
        and not (method.__code__.co_filename.startswith("<") and _has_fields(cls, method))
    )


def _has_fields(cls: type, method: FunctionType) -> bool:
    if hasattr(cls, "__attrs_attrs__"):
        return method.__code__.co_filename.startswith("<attrs")
    fields = getattr(cls, "__dataclass_fields__", None)
    known = {"hash", "__class__", "NotImplemented", *(fields or ())}
    return fields is not None and known.issuperset(method.__code__.co_names)
