"""Keeps the functions that a message names from being called while it is decoded.

No decomposer calls a function in its data. But a class's own `__setstate__` may write
`state["table"].get(key)`, and a message could make that table an object whose attribute `get` is a
function, or a `defaultdict` whose factory is. So until the whole value is built, such an attribute
or factory holds a stand-in that refuses to be called. A registered constructor needs none, since a
message may call that anyway.
"""

from __future__ import annotations

import enum
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from types import FunctionType
from typing import Any

from tensorpost.errors import DecodeError, printable
from tensorpost.registry.attributes import Slot, slots_of
from tensorpost.registry.binding import Binding
from tensorpost.registry.functions import Constructor, is_function
from tensorpost.registry.hooks import per_class
from tensorpost.registry.methods import METHOD
from tensorpost.registry.names import label_of
from tensorpost.registry.node_types import BoundType, NamedType
from tensorpost.registry.registry import Registry
from tensorpost.wire.budget import current_budget
from tensorpost.wire.message import Message
from tensorpost.wire.node_type import NodeType
from tensorpost.wire.table import PICKLE, PICKLED_ITEM

_FACTORY = vars(defaultdict)["default_factory"]
# A cache with an expiry reads its clock as it is restored. No other function is offered.
_CLOCKS = (time.time, time.monotonic, time.perf_counter)


class WithholdingType(BoundType):
    """A type of a message that can hold a function. `functions` has the ids of those it names."""

    __slots__ = ("_methods", "functions")

    def __init__(
        self, binding: Binding, version: int, message: Message | None, functions: set[int]
    ) -> None:
        BoundType.__init__(self, binding, version, message)
        self.functions = functions
        self._methods: list[object] = []

    def make(self, children: list[object], position: int) -> object:
        value = BoundType.make(self, children, position)
        if self.name == METHOD and callable(value):
            self.functions.add(id(value))
            self._methods.append(value)  # so that no other object gets its id
        else:
            withhold(value, self.functions)
        return value

    def fill(self, value: object, children: list[object], position: int) -> None:
        BoundType.fill(self, value, children, position)
        withhold(value, self.functions)


def withholding(types: list[NodeType], message: Message, registry: Registry) -> list[NodeType]:
    """Wrap a message's types so that no function in it can be called until decoding ends."""
    functions, makes_functions = set(), False
    for kind in types:
        if type(kind) is BoundType:
            makes_functions |= issubclass(kind.binding.cls, partial) or kind.name == METHOD
        elif type(kind) is NamedType and _needs_stand_in(kind.itself(), registry):
            functions.add(id(kind.itself()))
    if not (functions or makes_functions):
        return types
    return [
        WithholdingType(kind.binding, kind.version, message, functions)
        if type(kind) is BoundType and _may_hold_functions(kind)
        else kind
        for kind in types
    ]


def _needs_stand_in(named: object, registry: Registry) -> bool:
    return is_function(named) and registry._name_of(Constructor(named)) is None


def _may_hold_functions(kind: BoundType) -> bool:
    cls = kind.binding.cls
    if kind.name in (PICKLE, PICKLED_ITEM) or issubclass(cls, enum.Enum):
        return False
    is_exact = kind.binding.built_in and not kind.binding.subclasses and kind.name != METHOD
    return not is_exact or bool(cls.__dictoffset__ or _slots(cls))


class _StandIn:
    """It equals its function. A copy that a `__setstate__` has kept works after this decode."""

    __slots__ = ("_budget", "function")

    def __init__(self, function: Any) -> None:
        self.function, self._budget = function, current_budget()

    def __call__(self, *arguments: object, **keywords: object) -> object:
        if current_budget() is self._budget:
            raise _refusal(self.function)
        return self.function(*arguments, **keywords)

    def __eq__(self, other: object) -> bool:
        return self.function is (other.function if type(other) is _StandIn else other)

    def __hash__(self) -> int:
        return hash(self.function)


def _refusal(function: object) -> DecodeError:
    name = "a partial" if isinstance(function, partial) else printable(label_of(function))
    way_out = (
        "make that call after decoding, or register a tensorpost.Decomposer for this class on "
        "both sides"
    )
    if function in _CLOCKS:
        way_out = f'a clock is harmless, so register "{name}()" as well, which allows the call'
    return DecodeError(
        f"it would call {name}, and decoding calls no function that a message names; {way_out}"
    )


def withhold(value: object, functions: Collection[int]) -> None:
    """Put stand-ins in a finished object, until the current decode ends."""
    cls = type(value)
    if issubclass(cls, (type, enum.Enum, FunctionType)):  # those are global
        return
    for slot in _slots(cls):
        if _is_withheld(_read_slot(slot, value), functions):
            _swap(partial(_read_slot, slot, value), partial(slot.__set__, value))
    if cls.__dictoffset__:
        stored = getattr(value, "__dict__", {})
        for name in [name for name, item in stored.items() if _is_withheld(item, functions)]:
            _swap(partial(stored.get, name), partial(stored.__setitem__, name))


def _is_withheld(item: object, functions: Collection[int]) -> bool:
    # A partial has arguments of the message's choosing.
    return callable(item) and (id(item) in functions or issubclass(type(item), partial))


def _swap(read: Callable[[], object], write: Callable[[object], None]) -> None:
    budget = current_budget()
    if budget is not None:
        write(_StandIn(read()))
        budget.at_exit.append(partial(_release, read, write))


def _release(read: Callable[[], object], write: Callable[[object], None]) -> None:
    if type(found := read()) is _StandIn:
        write(found.function)


@per_class
def _slots(cls: type) -> list[Slot]:
    return [*slots_of(cls).values(), *([_FACTORY] if issubclass(cls, defaultdict) else [])]


def _read_slot(slot: Slot, value: object) -> object:
    try:
        return slot.__get__(value)
    except AttributeError:  # it was never assigned
        return None
