"""`OrderedDict`, `Counter`, `defaultdict` and `deque`."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from tensorpost.codecs.simple import Fillable, attributes_of, exactly, set_attributes


def _with_attributes(cls: Any, name: str) -> Fillable:
    """A dict type whose instances take attributes, such as a state dict's `_metadata`."""
    update = dict.update if cls is Counter else cls.update  # a Counter's own would add counts

    def decompose(value: Any) -> Any:
        return dict(value.items()), attributes_of(value) or None

    def fill(value: Any, data: Any) -> None:
        update(value, exactly(dict, data[0]))
        if data[1] is not None:
            set_attributes(value, data[1])

    return Fillable(cls, name, decompose, fill)


# Running `__init__` again is the only way to set the `maxlen` of a deque that exists already.
DECOMPOSERS = [
    _with_attributes(OrderedDict, "collections.OrderedDict"),
    _with_attributes(Counter, "collections.Counter"),
    Fillable(
        defaultdict,
        "collections.defaultdict",
        lambda value: (dict(value), value.default_factory),
        lambda value, data: value.__init__(data[1], exactly(dict, data[0])),
    ),
    Fillable(
        deque,
        "collections.deque",
        lambda value: (list(value), value.maxlen),
        lambda value, data: value.__init__(exactly(list, data[0]), data[1]),
    ),
]
