"""Instances of ordinary classes, and of subclasses of the built-in types.

The state of an instance is its attributes, or what its `__getstate__` gives. The data is
`(items, extra)`. For a subclass of a container, `items` is its contents, and the state is in
`extra["state"]`. For any other class, a state that is a dict of names is `items` itself, so that
attributes are steps of a path.

What is called on the receiver follows from the receiver's class alone: its `__new__`, and its
`__setstate__` if it has one. A message supplies only their data.
"""

from __future__ import annotations

import struct
from collections import OrderedDict, defaultdict, deque
from functools import partial
from typing import Any

from tensorpost.errors import DecodeError, EncodeError, printable, show_type
from tensorpost.registry.attributes import Attributes, owner_of, slots_of, without_hint
from tensorpost.registry.decomposer import Constructed
from tensorpost.registry.derived import Derived
from tensorpost.wire.scans import copied, is_large, once

_POINTER = struct.calcsize("P")
_MAPPINGS = (OrderedDict, defaultdict, dict)
_COLLECTIONS = (list, deque, set, bytearray)
# How to get the plain value out of an instance, whatever its class overrides.
_IMMUTABLES: dict[type, Any] = {
    tuple: lambda value: tuple(tuple.__iter__(value)),
    frozenset: lambda value: frozenset(frozenset.__iter__(value)),
    int: int.__int__,
    float: float.__float__,
    complex: lambda value: complex(*vars(complex)["__getnewargs__"](value)),
    str: str.__str__,
    bytes: lambda value: bytes.__getnewargs__(value)[0],
}
BUILTIN_BASES = (*_MAPPINGS, *_COLLECTIONS, *_IMMUTABLES, object)


def builtin_base(cls: type) -> Any:
    """The built-in type whose contents the instances of `cls` have, or `object`."""
    return next(base for base in BUILTIN_BASES if issubclass(cls, base))


def hidden_state_in(cls: type, known: type) -> type | None:
    """The compiled base of `cls`, below `known`, that keeps state outside slots and `__dict__`.

    Such a base makes its instances larger than those explain.
    """
    hidden = None
    while cls is not known and cls.__base__ is not None and issubclass(cls, known):
        base = cls.__base__
        pointers = len(_own_slots(cls))
        pointers += cls.__weakrefoffset__ > 0 and not base.__weakrefoffset__
        # A dict lies inside the instance, at its end if its size varies, or (from 3.11) before it.
        in_place = cls.__dictoffset__ > 0 or cls.__dictoffset__ == -_POINTER
        pointers += in_place and not base.__dictoffset__
        grown = cls.__basicsize__ - base.__basicsize__ > pointers * _POINTER
        if grown or cls.__itemsize__ != base.__itemsize__:
            hidden = cls
        cls = base
    return hidden


def _own_slots(cls: type) -> list[Any]:
    return [slot for slot in slots_of(cls).values() if slot.__objclass__ is cls]


def hook_owner(cls: type, *names: str) -> type | None:
    """The class that defines one of these pickle hooks for `cls`, unless it is a built-in's."""
    owners = [owner_of(cls, name) for name in names]
    return next((o for o in owners if o is not None and o not in BUILTIN_BASES), None)


class StateDecomposer(Derived):
    """What all classes that follow pickle's protocol for state have in common."""

    container = True
    identity = True

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.attributes = Attributes(cls)
        self.gets_state = hook_owner(cls, "__getstate__") is not None
        self.sets_state = self.reads_items = hook_owner(cls, "__setstate__") is not None

    def recompose(self, data: Any) -> Any:
        value = self.create()
        self.fill(value, data)
        return value

    def _state_of(self, value: Any) -> Any:
        if self.gets_state:
            return self._checked(value, self.cls.__getstate__(value))
        items = self.attributes.read(value)
        if self.sets_state and not items.keys().isdisjoint(self.attributes.slots):
            # The form in which pickle hands slots to a `__setstate__`.
            slots = {name: item for name, item in items.items() if name in self.attributes.slots}
            return {name: item for name, item in items.items() if name not in slots} or None, slots
        return items or None

    def _checked(self, value: Any, state: Any) -> Any:
        """`state`, if the receiver would take it. Raises EncodeError otherwise."""
        if state is None:
            return None
        if type(state) is dict:
            state = without_hint(state)
        if not self.sets_state:
            state = _as_attributes(state)
            if state is None:
                raise EncodeError(
                    "its state is not a dict of attributes; give its class a __setstate__"
                )
            self.attributes.check_sent(state)
            return state
        stored = self.attributes.dict_of(value)
        for name, item in self._risky_items(state):
            if callable(item) or (name in stored and stored[name] is item):
                self.attributes.check_sent({name: item})
        return state

    def _risky_items(self, state: Any) -> list[tuple[str, Any]]:
        """What would hide a method if a `__setstate__` turned it into an attribute."""

        def remembered(scan: Any, part: Any) -> Any:  # many instances may hold one large part
            if isinstance(part, (dict, list, tuple)) and is_large(part):
                return once((self.cls, scan.__name__, len(part)), [part], partial(scan, part))
            return scan(part)

        def in_dict(part: Any) -> list[tuple[str, Any]]:
            named = (pair for pair in dict.items(part) if isinstance(pair[0], str))
            return [pair for pair in named if not self.attributes.may_set(*pair)]

        def in_state(state: Any) -> list[tuple[str, Any]]:
            return [pair for part in _dicts_in(state) for pair in remembered(in_dict, part)]

        found: list[tuple[str, Any]] = remembered(in_state, state)
        copied(found)
        return found

    def _restore(self, value: Any, state: Any) -> None:
        if state is None:
            return
        if not self.sets_state:
            self.attributes.write(value, _as_attributes(state))
            return
        # A `__setstate__` usually stores what it is given, and may then call its own methods.
        risky = self._risky_items(state)
        for name, item in risky:
            if callable(item):
                raise _hides(name)
        self.cls.__setstate__(value, state)
        stored = self.attributes.dict_of(value)
        for name, item in risky:
            if name in stored and stored[name] is item:
                raise _hides(name)

    def _pack(self, state: Any, contents: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
        """The pair `(items, extra)`. `contents` is None unless the value is a container."""
        if (
            contents is None
            and type(state) is dict
            and state
            and all(type(k) is str for k in state)
        ):
            return state, extra or None
        if state is not None:
            extra = {**extra, "state": state}
        return {} if contents is None else contents, extra or None

    def _unpack(self, data: Any, has_contents: bool) -> tuple[Any, Any]:
        """The state and the contents."""
        items, extra = data[0], extra_of(data)
        if has_contents:
            return extra.get("state"), items
        if type(items) is not dict or (items and "state" in extra):
            raise DecodeError("it has items, and its class here is not a container")
        # A copy, as `__setstate__` may keep or empty it, and the message may hold it elsewhere.
        return dict(items) if items and self.sets_state else items or extra.get("state"), None

    def _made(self, value: Any) -> Any:
        if type(value) is not self.cls:
            raise DecodeError(f"its constructor gave a {show_type(type(value))}")
        return value


def extra_of(data: Any) -> dict[str, Any]:
    if data[1] is not None and type(data[1]) is not dict:
        raise DecodeError("its data has the wrong form")
    return data[1] or {}


def _hides(name: str) -> DecodeError:
    return DecodeError(f"the attribute {printable(name)!r} would hide a method")


def _as_attributes(state: Any) -> Any:
    """Without a `__setstate__`, a state is a dict, or a dict and a dict of slots. Else None."""
    parts = state if type(state) is tuple and len(state) == 2 else (state,)
    if not all(part is None or isinstance(part, dict) for part in parts):
        return None
    if type(state) is dict:
        return state
    copied(*parts)
    return {name: item for part in parts for name, item in dict.items(part or {})}


def _dicts_in(state: Any) -> list[dict[Any, Any]]:
    """The dicts at the top of a state."""
    parts = state if type(state) in (tuple, list) else (state,)
    dicts = {id(part): part for part in parts if isinstance(part, dict)}
    for part in list(dicts.values()):
        if isinstance(inner := dict.get(part, "__dict__"), dict):
            dicts[id(inner)] = inner
    return list(dicts.values())


class InstanceDecomposer(StateDecomposer):
    """For a class with no `__reduce__` of its own. Its `__init__` never runs on the receiver."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.base = builtin_base(cls)
        self.takes_arguments = hook_owner(cls, "__getnewargs_ex__", "__getnewargs__") is not None
        self.hidden = hidden_state_in(cls, self.base)
        # Only hooks that were written with that base in mind can reach its state.
        hooks = ("__getnewargs_ex__", "__getnewargs__", "__getstate__")
        owners = [hook_owner(cls, name) for name in hooks[: 3 if self.sets_state else 2]]
        if self.hidden and any(owner and issubclass(owner, self.hidden) for owner in owners):
            self.hidden = None
            self._new = cls.__new__
        else:
            # A class's own `__new__` may need arguments, or hand out a shared instance.
            self._new = cls.__new__ if self.takes_arguments else _compiled_new(cls)
        self.reads_items |= self.takes_arguments or self.base in (*_IMMUTABLES, set, bytearray)
        self._safe_names = self.attributes.safe_names
        # Then an instance whose names are all known to be harmless is just its `__dict__`.
        self._stores_dict = (
            self._new is object.__new__
            and self.base is object
            and self.attributes.has_dict
            and not (self.attributes.slots or self.hidden or self.gets_state or self.reads_items)
            and cls.__getattribute__ is object.__getattribute__
        )

    def decompose(self, value: Any) -> Any:
        if self._stores_dict and self._safe_names.issuperset(value.__dict__):
            return value.__dict__, None
        if self.hidden:
            raise EncodeError(
                f"it keeps hidden state in {show_type(self.hidden)}, which would be lost; "
                "leave it out, or register a tensorpost.Decomposer for it"
            )
        extra = {}
        if self.base is defaultdict:
            extra["factory"] = vars(defaultdict)["default_factory"].__get__(value)
        elif self.base is deque:
            extra["maxlen"] = vars(deque)["maxlen"].__get__(value)
        state = self._state_of(value)
        if self.gets_state and self.sets_state and self._holds(value, state):
            extra["state"], state = state, None  # as items it would be copied, and lose its sharing
        items, rest = self._pack(state, self._contents(value), extra)
        if self.takes_arguments:
            return Constructed(self._new_arguments(value), items, rest)
        if self.base in _IMMUTABLES:
            return Constructed((_IMMUTABLES[self.base](value),), items, rest)
        return items, rest

    def _holds(self, value: Any, state: Any) -> bool:
        stored = self.attributes.dict_of(value).values()
        return type(state) is dict and any(item is state for item in stored)

    def _contents(self, value: Any) -> Any:
        if self.base in _MAPPINGS:
            return dict(self.base.items(value))
        if self.base is set:  # inside a set, the members get an order that every process shares
            return [set(set.__iter__(value))]
        if self.base is bytearray:
            return [bytearray(memoryview(value))]
        return list(self.base.__iter__(value)) if self.base in _COLLECTIONS else None

    def _new_arguments(self, value: Any) -> tuple[Any, ...]:
        if hook_owner(self.cls, "__getnewargs_ex__"):
            arguments, keywords = self.cls.__getnewargs_ex__(value)
            return tuple(arguments), dict(keywords)
        return tuple(self.cls.__getnewargs__(value)), {}

    def create(self, *arguments: Any) -> Any:
        if self._stores_dict and not arguments:
            return self._new(self.cls)
        if self.hidden:
            raise DecodeError(
                f"here it keeps hidden state in {show_type(self.hidden)}; "
                "register a tensorpost.Decomposer for it on both sides"
            )
        expected = [self.base] if self.base in _IMMUTABLES else []
        if [type(a) for a in arguments] != ([tuple, dict] if self.takes_arguments else expected):
            raise DecodeError("its constructor's arguments do not suit its class here")
        copied(*arguments)
        if self.takes_arguments:
            return self._made(self._new(self.cls, *arguments[0], **arguments[1]))
        return self._made(self._new(self.cls, *arguments))

    def fill(self, value: Any, data: Any) -> None:
        items, extra = data[0], data[1]
        is_plain = self._stores_dict and extra is None and type(items) is dict
        if is_plain and self._safe_names.issuperset(items):
            value.__dict__.update(items)
            return
        state, contents = self._unpack(data, self.base in (*_MAPPINGS, *_COLLECTIONS))
        if contents is not None:
            self._store(value, contents, extra_of(data))
        self._restore(value, state)
        if self.base is defaultdict:  # last, so that its `__setstate__` cannot call the factory
            defaultdict.__init__(value, extra_of(data).get("factory"))

    def _store(self, value: Any, contents: Any, extra: dict[str, Any]) -> None:
        """Through the base's own methods: an override may need attributes that are not set yet."""
        base = self.base
        if type(contents) is not (dict if base in _MAPPINGS else list):
            raise DecodeError(f"its items are not those of a {base.__name__}")
        if type(contents) is dict:
            for key, item in contents.items():
                base.__setitem__(value, key, item)
        elif base is deque:
            deque.__init__(value, contents, extra.get("maxlen"))
        elif base is list:
            list.extend(value, contents)
        elif [type(item) for item in contents] == [base]:
            copied(contents[0])
            base.__init__(value, contents[0])
        else:
            raise DecodeError(f"its items are not those of a {base.__name__}")


def _compiled_new(cls: Any) -> Any:
    while type(vars(cls).get("__new__")) is not type(object.__new__):
        cls = cls.__base__
    return cls.__new__
