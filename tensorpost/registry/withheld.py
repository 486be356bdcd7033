"""Keeps the functions that a message names from being called while it is decoded.

No decomposer calls a function in its data. But a class's own `__setstate__` may write
`state["table"].get(key)`, and a message could make that table an object whose attribute `get` is a
function, or a `defaultdict` whose factory is. So until the whole value is built, such an attribute
or factory holds a stand-in that refuses to be called.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from types import FunctionType
from typing import Any

from tensorpost.errors import DecodeError, printable
from tensorpost.registry.attributes import slots_of
from tensorpost.registry.binding import Binding
from tensorpost.registry.functions import is_function
from tensorpost.registry.methods import METHOD
from tensorpost.registry.names import label_of
from tensorpost.registry.node_types import BoundType, NamedType
from tensorpost.wire.budget import current_budget, once
from tensorpost.wire.message import Message
from tensorpost.wire.table import PICKLE, PICKLED_ITEM
from tensorpost.wire.tree_reader import NodeType

_FACTORY = vars(defaultdict)["default_factory"]


class WithholdingType(BoundType):
    """A type in a message that names the `functions` with these ids, or has partials."""

    __slots__ = ("_methods", "functions")

    def __init__(
        self, binding: Binding, version: int, message: Message | None, functions: set[int]
    ) -> None:
        super().__init__(binding, version, message)
        self.functions = functions
        self._methods: list[object] = []

    def make(self, children: list[Any], position: int) -> Any:
        value = BoundType.make(self, children, position)
        if self.name == METHOD and callable(value):
            self.functions.add(id(value))
            self._methods.append(value)  # so that no other object gets its id
        withhold(value, self.functions)
        return value

    def fill(self, value: Any, children: list[Any], position: int) -> None:
        BoundType.fill(self, value, children, position)
        withhold(value, self.functions)


def withholding(types: list[NodeType], message: Message) -> list[NodeType]:
    """A message's types, or if it can hold a function, types that withhold it."""
    functions, has_partials = set(), False
    for kind in types:
        if type(kind) is BoundType:
            has_partials |= issubclass(kind.binding.cls, partial) or kind.name == METHOD
        elif type(kind) is NamedType and is_function(kind.itself()):
            functions.add(id(kind.itself()))
    if not (functions or has_partials):
        return types
    return [
        WithholdingType(kind.binding, kind.version, message, functions)
        if type(kind) is BoundType and kind.name not in (PICKLE, PICKLED_ITEM)
        else kind
        for kind in types
    ]


class _StandIn:
    """Equal to its function. A copy that some `__setstate__` has kept works after this call."""

    __slots__ = ("_call", "function")

    def __init__(self, function: Any) -> None:
        self.function, self._call = function, current_budget()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if current_budget() is self._call:
            name = "a partial" if isinstance(self.function, partial) else label_of(self.function)
            raise DecodeError(
                f"it would call {printable(name)}, and decoding calls no "
                "function that a message names; make that call after decoding"
            )
        return self.function(*arguments, **keywords)

    def __eq__(self, other: object) -> bool:
        return self.function is (other.function if type(other) is _StandIn else other)

    def __hash__(self) -> int:
        return hash(self.function)


def withhold(value: Any, functions: Collection[int]) -> None:
    """Put stand-ins in a finished object, until the current call ends."""
    call, cls = current_budget(), type(value)
    if call is None or isinstance(value, (type, enum.Enum, FunctionType)):  # those are global
        return

    def is_withheld(item: Any) -> bool:  # a partial has arguments of the message's choosing
        return id(item) in functions or isinstance(item, partial)

    def swap(read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        write(_StandIn(read()))
        call.at_exit.append(partial(_release, read, write))

    question: tuple[str, object] = "slots", cls
    for slot in once(question, (), partial(_slots, cls)):
        if is_withheld(_read_slot(slot, value)):
            swap(partial(_read_slot, slot, value), partial(slot.__set__, value))
    stored = getattr(value, "__dict__", {}) if cls.__dictoffset__ else {}
    for name in [name for name, item in stored.items() if is_withheld(item)]:
        swap(partial(stored.get, name), partial(stored.__setitem__, name))


def _release(read: Callable[[], Any], write: Callable[[Any], None]) -> None:
    if type(found := read()) is _StandIn:
        write(found.function)


def _slots(cls: type) -> list[Any]:
    return [*slots_of(cls).values(), *([_FACTORY] if issubclass(cls, defaultdict) else [])]


def _read_slot(slot: Any, value: Any) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:  # never assigned
        return None
