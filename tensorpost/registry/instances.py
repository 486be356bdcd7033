"""Instances of ordinary classes, and of subclasses of the built-in types."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

from tensorpost.errors import DecodeError, EncodeError
from tensorpost.registry.attributes import Items
from tensorpost.registry.decomposer import Constructed
from tensorpost.registry.derived import (
    Data,
    Derived,
    extra_of,
    has_no_extras,
    have_only,
    pack,
    state_in,
    transposed,
)
from tensorpost.registry.hooks import COLLECTIONS, IMMUTABLES, MAPPINGS, hook_owner
from tensorpost.wire.budget import copied
from tensorpost.wire.columns import Column, Columns, attribute_column, new_instances

_INIT_DEFAULTDICT = vars(defaultdict)["__init__"]


class InstanceDecomposer(Derived):
    """For a class with no `__reduce__` of its own."""

    def __init__(self, cls: type, trusted: bool = False) -> None:
        super().__init__(cls, trusted)
        restorer, attributes = self.restorer, self.restorer.attributes
        self._base = base = restorer.base
        self._has_contents = base in MAPPINGS or base in COLLECTIONS
        adder = "__setitem__" if base in MAPPINGS else "extend"
        self._adds_items = base in (*MAPPINGS, list, deque) and hook_owner(cls, adder) is not None
        self.reads_items |= (
            restorer.takes_arguments or self._adds_items or base in (*IMMUTABLES, set, bytearray)
        )
        self._safe_names = attributes.safe_names
        # Such an instance starts empty, and its state is all that it gets.
        self._is_its_state = (
            restorer.compiled_base is object
            and not (restorer.hidden or restorer.has_own_new or restorer.takes_arguments)
            and not restorer.needs_finish
            and hook_owner(cls, "__getattribute__") is None
        )
        self._is_its_dict = (
            self._is_its_state
            and attributes.has_dict
            and not (attributes.slots or restorer.gets_state or restorer.sets_state)
        )

    def decompose(self, value: object) -> Data | Constructed:
        if self._is_its_dict and self._safe_names.issuperset(value.__dict__):
            return value.__dict__, None
        restorer, base = self.restorer, self._base
        restorer.check_visible(EncodeError)
        extra: Items = {}
        if base is defaultdict:
            extra["factory"] = vars(defaultdict)["default_factory"].__get__(value)
        elif base is deque:
            extra["maxlen"] = vars(deque)["maxlen"].__get__(value)
        arguments: tuple[object, ...] = ()
        if restorer.takes_arguments:
            arguments = restorer.new_arguments(value)
        elif base in IMMUTABLES:
            arguments = (IMMUTABLES[base](value),)
            copied(*arguments)  # as the receiver will
        state = restorer.state_of(value)
        has_hooks = restorer.gets_state and restorer.sets_state
        if has_hooks and _holds(restorer.attributes.dict_of(value), state):
            extra["state"], state = state, None  # as items it would be copied, and lose its sharing
        data = self._pack(state, self._contents(value) if self._has_contents else None, extra)
        return Constructed(arguments, *data) if arguments else data

    def _decompose_many(self, values: list[object]) -> list[Column] | None:
        restorer, extras = self.restorer, [None] * len(values)
        attributes = restorer.attributes
        if not self._is_its_state:
            return None
        if restorer.gets_state or not attributes.slots:
            stored = attribute_column(values, "__dict__")
            rows = list(map(self.cls.__getstate__, values)) if restorer.gets_state else stored
            restorer.checked_state(values[0], rows[0])  # this learns which names are harmless
            if rows is not stored and any(map(_holds, stored, rows)):
                return None
            items = (
                transposed(rows, tuple(rows[0])) if have_only(rows[:1], self._safe_names) else None
            )
            if items is not None:
                return [items, extras]
            return [rows, extras] if have_only(rows, self._safe_names) else None
        if attributes.has_dict or restorer.sets_state or hasattr(self.cls, "__getattr__"):
            return None
        if not all(map(attributes.is_assignable, attributes.slots)):
            return None
        fields: list[Column] = [attribute_column(values, name) for name in attributes.slots]
        return [Columns(dict, fields, tuple(attributes.slots)), extras]

    def _recompose_many(self, columns: list[Column]) -> list[object] | None:
        restorer = self.restorer
        if not (
            self._is_its_state and has_no_extras(columns) and restorer.takes_states(columns[0])
        ):
            return None
        values = new_instances(self.cls, len(columns[0]))
        restorer.set_states(values, columns[0])
        return values

    def _pack(self, state: object, contents: object, extra: Items) -> Data:
        return pack(state, contents, extra)

    def _state_in(self, data: Data) -> object:
        return state_in(data)

    def _contents(self, value: Any) -> object:
        if self._base in MAPPINGS:
            return dict(self._base.items(value))
        if self._base is set:  # inside a set, the members get an order that every process shares
            return [set(set.__iter__(value))]
        if self._base is bytearray:
            return [bytearray(memoryview(value))]
        return list(self._base.__iter__(value))

    def create(self, *arguments: object) -> object:
        restorer = self.restorer
        if self._is_its_state and not arguments:
            return object.__new__(self.cls)
        if restorer.takes_arguments and len(arguments) == 2:
            value = restorer.make("new", *arguments)
        elif restorer.takes_arguments:
            raise DecodeError("its class here needs arguments for its __new__")
        else:
            value = restorer.make("new", arguments, {})
        if self._has_contents:
            restorer.initialize(value)
        return value

    def fill(self, value: Any, data: Data) -> None:
        items, extra = data[0], data[1]
        is_plain = self._is_its_dict and extra is None and type(items) is dict
        if is_plain and self._safe_names.issuperset(items):
            value.__dict__.update(items)
        elif not self._has_contents:
            self.restorer.set_state(value, self._state_in(data))
        else:
            extra = extra_of(data)
            self._store(value, items, extra.get("maxlen"))
            self.restorer.set_state(value, extra.get("state"))
            if self._base is defaultdict:  # last, so that no code of the class calls the factory
                _INIT_DEFAULTDICT(value, extra.get("factory"))

    def _store(self, value: Any, contents: Any, limit: Any) -> None:
        base = self._base
        if (type(contents), base in MAPPINGS) not in ((dict, True), (list, False)):
            raise DecodeError(f"its items are not those of a {base.__name__}")
        if self._adds_items:
            # Pickle adds the items by the class's own methods, which may keep other state in step.
            # They may also fail, or change an item a second time, so the base has the last word.
            is_dict = base in MAPPINGS
            appended, pairs = ([], contents.items()) if is_dict else (list(contents), ())
            self.restorer.offer_items(value, appended, pairs)
        base.clear(value)
        if base in MAPPINGS:
            for key, item in contents.items():
                base.__setitem__(value, key, item)
        elif base is deque:
            base.__init__(value, contents, limit)
        elif base is list:
            list.extend(value, contents)
        elif [type(item) for item in contents] == [base]:
            copied(contents[0])
            base.__init__(value, contents[0])
        else:
            raise DecodeError(f"its items are not those of a {base.__name__}")


def _holds(attributes: Items, state: object) -> bool:
    """Whether the state is a dict that the value also has as an attribute."""
    if type(state) is dict:
        for item in attributes.values():
            if item is state:
                return True
    return False
