"""Making the containers and objects of `into=` follow the value that was read into it.

When this runs, the target's arrays are filled, and the value is a new structure that holds those
same arrays. The two are walked side by side, and each pair of parts is settled in one of two ways:

- A dict, a list or a dataclass that is not frozen is updated where it is. So is any other object
  that holds one of the filled arrays, and the target itself.
- Anything else is replaced in its parent by the value's part. It might be a constant that others
  share, such as an enum's member, and must not be changed.

A module keeps its place, since the read has loaded it. So does `...`, which marks a gap.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Hashable, Mapping, MutableMapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace

import numpy as np

from tensorpost.arrays.libraries import is_module, is_tensor
from tensorpost.engine.writing.hashing import digest
from tensorpost.errors import DecodeError, EncodeError, show_type
from tensorpost.registry.registry import Registry
from tensorpost.registry.walk import ATOMS, Walk
from tensorpost.wire.paths import steps

_TRANSPARENT = (object, SimpleNamespace)
_ABSENT, _UNSETTLED = object(), object()


@dataclass(slots=True, eq=False)
class _Pair:
    """A part of the target, and the part of the value that lies at the same place."""

    own: object
    new: object
    parent: _Pair | None
    is_filled: bool = False  # whether `own` is, or holds, an array or a module that was filled
    is_kept: bool = False  # whether `own` keeps its place, whatever it holds
    items: dict[Hashable, _Pair] = field(default_factory=dict)
    attributes: dict[str, _Pair] = field(default_factory=dict)
    settled: object = _UNSETTLED  # what lies at this place in the end


def set_items(into: object, value: object, registry: Registry, filled: Container[int]) -> None:
    """Make `into` equal to `value`. `filled` has the ids of the target's arrays that were filled.

    Raises:
        DecodeError: `into` is itself a value that cannot be changed, and it differs.
    """
    pairs = _paired(into, value, filled)
    for pair in reversed(pairs):  # children come before their parents
        if pair.is_filled and pair.parent is not None:
            pair.parent.is_filled = True
    stands_for: dict[int, object] = {}  # by the id of a part of the value
    for pair in pairs:
        is_changeable = _is_plain_object(pair.own) and (pair.is_filled or pair.parent is None)
        if pair.is_kept or (is_changeable and pair.attributes and not _is_frozen_part(pair)):
            pair.settled = pair.own
            stands_for.setdefault(id(pair.new), pair.own)
    for pair in reversed(pairs):
        _settle(pair, stands_for, registry)
    if pairs[0].settled is not into and not _are_equal(into, pairs[0].settled, registry):
        raise DecodeError(
            f"into= is a {show_type(type(into))}, which cannot be changed, and the version differs "
            "from it in more than its arrays; use a list or a dict, or pass strict=False and take "
            "the other items from the result"
        )


def _paired(into: object, value: object, filled: Container[int]) -> list[_Pair]:
    """List the pairs, parents first. A part of the target is opened at the first place it has."""
    pairs = [_Pair(into, value, None)]
    opened: dict[int, _Pair] = {}
    for pair in pairs:
        own, new = pair.own, pair.new
        # An array that was filled under one name gives way where the version has no array.
        if id(own) in filled and not (id(new) in filled or _is_array(new)):
            continue
        if own is ... or id(own) in filled or is_module(own):
            pair.is_filled = pair.is_kept = True
            if not (is_module(own) and type(own) is type(new)):
                continue
        if own is new or type(own) in ATOMS or isinstance(own, type):
            continue
        if opened.setdefault(id(own), pair) is not pair:
            pair.is_filled = opened[id(own)].is_filled
            continue
        own_items, new_items = _items(own), _items(new)
        is_alike = type(own) is type(new)
        if isinstance(own, MutableMapping) and isinstance(new, Mapping):
            pair.is_kept = True
        elif not is_alike:
            continue
        pair.is_kept |= isinstance(own, list) or _is_dataclass(own, frozen=False)
        for key, item in new_items.items():
            pair.items[key] = _Pair(own_items.get(key, _ABSENT), item, pair)
        if is_alike and (_is_plain_object(own) or isinstance(own, (dict, list))):
            own_attributes = _attributes(own)
            for name, item in _attributes(new).items():
                pair.attributes[name] = _Pair(own_attributes.get(name, _ABSENT), item, pair)
        pairs += [*pair.items.values(), *pair.attributes.values()]
    return pairs


def _settle(pair: _Pair, stands_for: dict[int, object], registry: Registry) -> None:
    """Give a pair its final value. Its children have theirs."""
    own, new = pair.own, pair.new
    items = {key: child.settled for key, child in pair.items.items()}
    if pair.settled is own:
        if own is ... or own is new or (is_module(own) and not pair.attributes):
            return
        if isinstance(own, MutableMapping) and isinstance(new, Mapping):
            _set_keys(own, items)
        elif isinstance(own, list) and isinstance(new, list):
            own[:] = items.values()
        if type(own) is type(new) and (pair.attributes or not pair.is_filled or pair.items):
            _set_attributes(own, pair, registry)
    elif id(new) in stands_for and type(new) not in ATOMS:
        pair.settled = stands_for[id(new)]
    elif isinstance(new, tuple) and any(c.settled is not c.new for c in pair.items.values()):
        pair.settled = tuple.__new__(type(new), items.values())
    else:
        pair.settled = new
        for name, child in pair.attributes.items():
            if child.settled is not child.new:
                object.__setattr__(new, name, child.settled)


def _set_keys(own: MutableMapping[Hashable, object], items: dict[Hashable, object]) -> None:
    for key in [key for key, item in own.items() if key not in items and item is not ...]:
        del own[key]
    for key, item in items.items():
        if key not in own or own[key] is not item:
            own[key] = item
    if isinstance(own, dict) and list(own)[: len(items)] != list(items):
        for key in items:
            own[key] = own.pop(key)


def _set_attributes(own: object, pair: _Pair, registry: Registry) -> None:
    """An attribute that the class never sends, such as a lock, stays though the value lacks it."""
    before = _attributes(own)
    if extra := before.keys() - pair.attributes.keys():
        with contextlib.suppress(Exception):  # the class's own hooks may refuse this object
            for name in extra & steps(Walk(registry).outline(own)).keys():
                object.__delattr__(own, name)
    for name, child in pair.attributes.items():
        if before.get(name, _ABSENT) is not child.settled:
            if name in getattr(pair.new, "__dict__", ()):
                vars(own)[name] = child.settled  # past any property of that name
            else:
                object.__setattr__(own, name, child.settled)


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _items(value: object) -> Mapping[Hashable, object]:
    if isinstance(value, Mapping):
        return value
    return dict(enumerate(value)) if isinstance(value, (list, tuple)) else {}


def _attributes(value: object) -> dict[str, object]:
    """Return an object's dict and slots. A module's hooks and tensors are not among them."""
    found = dict(getattr(value, "__dict__", ()))
    if is_module(value):
        return {name: item for name, item in found.items() if name[:1] != "_" or name == "_modules"}
    for cls in type(value).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(member) is MemberDescriptorType and hasattr(value, name):
                found[name] = getattr(value, name)
    return found


def _is_plain_object(value: object) -> bool:
    """Tell whether all of an object's state is in its attributes, and none in compiled code."""
    makers = (vars(cls).get("__new__") for cls in type(value).__mro__ if cls not in _TRANSPARENT)
    return not any(isinstance(maker, BuiltinFunctionType) for maker in makers)


def _is_dataclass(value: object, *, frozen: bool) -> bool:
    settings = getattr(type(value), "__dataclass_params__", None)
    return settings is not None and settings.frozen == frozen


def _is_frozen_part(pair: _Pair) -> bool:
    return pair.parent is not None and _is_dataclass(pair.own, frozen=True)


def _are_equal(own: object, new: object, registry: Registry) -> bool:
    if isinstance(own, tuple) and isinstance(new, tuple) and len(own) == len(new):
        pairs = [pair for pair in zip(own, new, strict=True) if pair[0] is not pair[1]]
        own, new = [first for first, _ in pairs], [second for _, second in pairs]
    try:
        return digest(own, registry=registry) == digest(new, registry=registry)
    except EncodeError:
        return False
