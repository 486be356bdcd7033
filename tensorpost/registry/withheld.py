"""Keeps the functions that a message names from being called while it is decoded.

No decomposer calls a function in its data. But a class's own `__setstate__` may write
`state["table"].get(key)`, and a message could make that table an object whose attribute `get` is a
function, or a `defaultdict` whose factory is. So until the whole value is built, such an attribute
or factory holds a stand-in that refuses to be called.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tensorpost.errors import DecodeError, printable
from tensorpost.registry.attributes import slots_of
from tensorpost.registry.binding import label_of

_FACTORY = vars(defaultdict)["default_factory"]


class _StandIn:
    """Equal to its function. A copy that some `__setstate__` has kept works once it is released."""

    __slots__ = ("function", "released")

    def __init__(self, function: Any) -> None:
        self.function, self.released = function, False

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not self.released:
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


class Withheld:
    """For one build of a value: `hold` each object as it is finished, and `release` at the end."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self._stand_ins = {id(function): _StandIn(function) for function in functions}
        self._places: list[tuple[Callable[[], Any], Callable[[Any], None]]] = []
        self._slots: dict[type, list[Any]] = {}

    def hold(self, value: Any) -> None:
        cls = type(value)
        if isinstance(value, partial):  # a function too, with arguments of the message's choosing
            self._stand_ins[id(value)] = _StandIn(value)
        if cls not in self._slots:
            factory = [_FACTORY] if issubclass(cls, defaultdict) else []
            self._slots[cls] = [*slots_of(cls).values(), *factory]
        for slot in self._slots[cls]:
            self._swap(partial(_read_slot, slot, value), partial(slot.__set__, value))
        if cls.__dictoffset__ and not isinstance(value, type):
            stored = getattr(value, "__dict__", {})
            for name in [name for name, item in stored.items() if id(item) in self._stand_ins]:
                self._swap(partial(stored.get, name), partial(stored.__setitem__, name))

    def _swap(self, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        stand_in = self._stand_ins.get(id(read()))
        if stand_in is not None:
            write(stand_in)
            self._places.append((read, write))

    def release(self) -> None:
        for stand_in in self._stand_ins.values():
            stand_in.released = True
        for read, write in self._places:
            if type(found := read()) is _StandIn:
                write(found.function)
        self._places.clear()


def _read_slot(slot: Any, value: Any) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:  # never assigned
        return None
