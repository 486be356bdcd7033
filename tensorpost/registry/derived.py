"""The base of the decomposers that `register` makes for a class, and the layout that most share.

The data of an instance is the pair `(items, extra)`. For a container, `items` is its contents, and
its state is `extra["state"]`. For any other class, a state that is a dict of names is `items`
itself, so that attributes are steps of a path.
"""

from __future__ import annotations

from typing import Any

from tensorpost.buffers.cursor import fields_by_key
from tensorpost.errors import DecodeError
from tensorpost.registry.attributes import Items
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.restorer import Restorer
from tensorpost.wire.columns import Column, Columns, all_are, rows_of

Data = tuple[Any, Any]  # a container's items and extra, which the sender chose


class Derived(Decomposer[Any]):
    """A decomposer for the instances of exactly one class."""

    container = True

    def __init__(self, cls: Any, trusted: bool = False) -> None:
        self.cls = cls
        self.restorer = Restorer(cls, trusted)
        # Compiled code takes state only in the dtypes that it gave.
        self._exact_items = self.restorer.is_safeguarded
        self.reads_items = self.restorer.sets_state or self.restorer.needs_finish

    def supported_type(self) -> type:
        cls: type = self.cls
        return cls

    def recompose(self, data: Data) -> object:
        value = self.create()
        self.fill(value, data)
        return value

    def __reduce__(self) -> tuple[type, tuple[type, bool]]:
        return type(self), (self.cls, self.restorer.trusted)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Derived) and (type(other), other.cls) == (type(self), self.cls)

    def __hash__(self) -> int:
        return hash(self.cls)


def pack(state: object, contents: object, extra: Items) -> Data:
    """Lay out a state. `contents` is None unless the value is a container."""
    if contents is None and type(state) is dict and state and _are_names(state):
        return state, extra or None
    if state is not None:
        extra = {**extra, "state": state}
    return {} if contents is None else contents, extra or None


def _are_names(keys: dict[object, object]) -> bool:
    for key in keys:  # noqa: SIM110 - a generator would be slow in the compiled build
        if type(key) is not str:
            return False
    return True


def state_in(data: Data) -> object:
    """Return the state of a value that has no contents."""
    items, extra = data[0], extra_of(data)
    if type(items) is not dict or (items and "state" in extra):
        raise DecodeError("it has items, and its class here is not a container")
    # A `__setstate__` may keep or empty its dict, which an outline may still hold.
    return dict(items) if items else extra.get("state")


def have_only(rows: list[Any], names: set[str]) -> bool:
    """Whether each row is a dict that is not empty, and has no other keys than these names."""
    for row in rows:
        if type(row) is not dict or not row:
            return False
        keys: dict[object, object] = row
        for name in keys:
            if type(name) is not str or name not in names:
                return False
    return True


def transposed(rows: list[object], keys: tuple[str, ...]) -> Columns | None:
    """Return the columns of dicts that all have just these keys, in this order. Else None."""
    fields = fields_by_key(rows, keys) if keys and all_are(rows, dict) else None
    return None if fields is None else Columns(dict, list(fields), keys)


def are_empty(column: Column) -> bool:
    """Whether each item of a column is an empty dict."""
    return all_are(column, dict) and not any(rows_of(column))


def has_no_extras(columns: list[Column]) -> bool:
    """Whether the extra of each value in a run is None."""
    return all_are(columns[1], type(None))


def extra_of(data: Data) -> Items:
    """Return the extra, which is a dict or None in a message."""
    if data[1] is not None and type(data[1]) is not dict:
        raise DecodeError("its data has the wrong form")
    return data[1] or {}
