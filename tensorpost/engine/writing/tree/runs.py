"""Runs: how a long list of like values is laid out as columns.

The functions here only rearrange. Each column that they give is a list that the walk writes in
turn, and that may become a run itself. Every choice follows from the values, and never from their
addresses, so equal values give equal bytes.
"""

from __future__ import annotations

import math
from typing import Any

from tensorpost.buffers.cursor import (
    are_all,
    fields_by_key,
    fields_by_position,
    first_mentions,
    picked,
)
from tensorpost.engine.writing.tree.equality import Equality, is_large
from tensorpost.engine.writing.tree.sets import add_sorted
from tensorpost.wire.columns import Columns
from tensorpost.wire.tree import are_plain_keys

_MIN_SAMPLED = 32
_MAX_LIST_FIELDS = 16
_MAX_MEAN_LENGTH = 32  # longer containers gain nothing from sharing a column
_SCATTER = 40503  # an odd number that spreads the sample, so that it falls in step with no pattern


def transposed(rows: list[Any], kind: type) -> Columns | None:
    """The fields of lists or tuples of one length, or of dicts with the same keys. Else None."""
    size = len(rows[0])
    keys = fields = None
    if size and kind is dict:
        keys = tuple(rows[0])
        fields = fields_by_key(rows, keys) if are_all(list(keys), str) else None
    elif size and (kind is tuple or (kind is list and size <= _MAX_LIST_FIELDS)):
        fields = fields_by_position(rows)
    return None if fields is None else Columns(kind, [*fields], keys)


def grouped(groups: list[Any], kind: type) -> list[Any] | None:
    """The lengths of short containers and all of their members, with a dict's values. Else None."""
    lengths, total = [], 0
    for group in groups:
        size = len(group)
        lengths.append(size)
        total += size
    if total > _MAX_MEAN_LENGTH * len(groups):
        return None
    members: list[object] = []
    if kind is dict:
        values = []
        for mapping in groups:
            for key, item in mapping.items():
                members.append(key)
                values.append(item)
        return [lengths, members, values] if are_plain_keys(members) else None
    for group in groups:
        if kind is list or kind is tuple:
            members += group
        elif not add_sorted(members, group):
            return None
    return [lengths, members]


def has_large(values: list[Any]) -> bool:
    """Whether one of these tuples or frozen sets must be looked up, and so be a node of its own."""
    for value in values:  # noqa: SIM110 - a generator would be slow in the compiled build
        if is_large(value):
            return True
    return False


def repeats_in(items: list[object], equality: Equality) -> tuple[list[object], bytes] | None:
    """The distinct values of a list that has few, and each item's index among them. Else None."""
    count = len(items)
    if count < _MIN_SAMPLED:
        return None
    # Among 2 * sqrt(n) of the items, about 4 occur twice if half of all n are distinct.
    size = 2 * math.isqrt(count)
    if type(items[0]) is tuple:  # comparing those costs much more
        size = min(size, _MIN_SAMPLED)
    step = count // size
    sample = []
    for row in range(size):
        item = items[row * step + (row * row * _SCATTER >> 7) % step]
        if type(item) is int or type(item) is float:  # a number is as cheap to write as an index
            return None
        sample.append(equality.representative(item))
    if first_mentions(sample, len(sample) - 4) is None:
        return None
    # Objects are told apart much faster than values, so only the distinct ones are compared.
    found = first_mentions(items, count)
    assert found is not None
    objects, indices = found
    firsts = [equality.representative(item) for item in objects]
    for position in range(len(objects)):
        if firsts[position] is not objects[position]:
            return first_mentions(picked(firsts, indices), count // 2)
    return found if len(objects) <= count // 2 else None
