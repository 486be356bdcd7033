"""Values that have no identity: strings, numbers, tuples and frozen sets.

Equal ones must give equal bytes, however Python interned them. So the walk never asks whether two
are the same object. It asks for a *representative*, which is the first value that was strictly
equal: `1`, `1.0` and `True` differ, and a mutable object inside a tuple equals only itself.
"""

from __future__ import annotations

from typing import Any

from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.registry import Registry
from tensorpost.wire.tree import CLASS, REPEAT, TUPLE
from tensorpost.wire.tree_writer import TreeWriter

_LARGE = 64  # a tuple or frozen set with this many parts, at all levels, is written only once
_HASHED_SIZE = 2048  # longer text is hashed only if it looks like another
_SAMPLE = 64


def is_large(value: Any) -> bool:
    """Whether a tuple or frozen set has so many parts that it is worth a repeat."""
    return _room_after(value, _LARGE) <= 0


def _room_after(value: Any, room: int) -> int:
    room -= len(value)
    if room > 0:
        parts = value if type(value) is tuple else tuple(value)
        for part in parts:
            if type(part) is tuple or type(part) is frozenset:
                room = _room_after(part, room)
                if room <= 0:
                    break
    return room


class Equality(TreeWriter):
    """Finds representatives. It writes the keys that it compares into itself."""

    __slots__ = (
        "_by_id",
        "_by_key",
        "_large",
        "_looks",
        "_numbers",
        "_registry",
        "_runs_of_bytes",
        "_texts",
    )

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._numbers: dict[type, Decomposer[Any] | None] = {}  # None for a class that has identity
        self._texts: dict[object, object] = {}
        self._runs_of_bytes: dict[object, object] = {}
        self._looks: dict[object, object] = {}  # the first value that looked like this
        self._by_key: dict[bytes, object] = {}
        self._by_id: dict[int, tuple[object, object]] = {}  # a value, kept alive, and its first
        self._large: dict[int, object] = {}  # by the id of that first: the first that was written

    def representative(self, value: Any) -> object:
        """The first equal value. An object that has identity represents itself."""
        cls = type(value)
        if cls is str or cls is bytes:
            return self._text(value)
        if value is None or cls is bool or cls is list or cls is dict:
            return value
        if cls is tuple or cls is frozenset:
            return self._composite(value)
        self.truncate(0)
        if not self.atom(value):
            data = self._data_of(value)
            if data is None:
                return value
            self.indexed(CLASS, 0)
            self.integer(id(cls))
            if not self.plain(data):
                return value
        return self._by_key.setdefault(self.since(0), value)

    def _data_of(self, value: object) -> object:
        """The data of a number that has a decomposer, such as a `Decimal`. Else None."""
        cls = type(value)
        if cls not in self._numbers:
            binding = self._registry._for_type(cls)
            is_number = binding is not None and binding.decomposer._by_value
            self._numbers[cls] = binding.decomposer if binding and is_number else None
        decomposer = self._numbers[cls]
        try:
            return None if decomposer is None else decomposer.decompose(value)
        except Exception:  # the walk meets the same fault, and gives its path
            return None

    def written_as(self, value: Any) -> object:
        """The first large tuple or frozen set that was given here and equals this one."""
        # Most have a length of their own, and are never compared.
        first = self._looks.setdefault(len(value), value)
        if first is value and not self._large:
            return value
        self._large.setdefault(id(self._composite(first)), first)
        return self._large.setdefault(id(self._composite(value)), value)

    def _text(self, value: Any) -> object:
        size = len(value)
        if size > _HASHED_SIZE:
            middle = size // 2
            look = type(value), size, value[middle : middle + _SAMPLE]
            first = self._looks.setdefault(look, value)
            if first is value:
                return value
            self._table(value).setdefault(first, first)
        return self._table(value).setdefault(value, value)

    def _table(self, value: object) -> dict[object, object]:
        return self._texts if type(value) is str else self._runs_of_bytes

    def _composite(self, value: Any) -> object:
        """Those inside it come first, and each is visited once. They can nest to any depth."""
        pending = [value]
        while pending:
            size, top = len(pending), pending[-1]
            if id(top) not in self._by_id:
                for part in top:
                    is_composite = type(part) is tuple or type(part) is frozenset
                    if is_composite and id(part) not in self._by_id:
                        pending.append(part)
                if len(pending) > size:
                    continue
                self._by_id[id(top)] = top, self._by_key.setdefault(self._key(top), top)
            pending.pop()
        return self._by_id[id(value)][1]

    def _key(self, value: Any) -> bytes:
        parts = list(value)
        if type(value) is frozenset:
            numbers = sorted([id(self.representative(part)) for part in parts])
            self.truncate(0)
            self.plain(numbers)
            return self.since(0)
        self.truncate(0)
        self.marker(TUPLE)
        if parts and self.numbers(parts):
            return self.since(0)
        # Finding a representative uses this writer too, so those come first.
        firsts = [None if self.atom(part) else self.representative(part) for part in parts]
        self.truncate(0)
        self.marker(TUPLE)
        for position, part in enumerate(parts):
            if not self.atom(part):
                self.indexed(REPEAT, 0)
                self.integer(id(firsts[position]))
        return self.since(0)
