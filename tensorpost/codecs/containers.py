"""The containers of `collections`."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from tensorpost.codecs.simple import Simple, check, exactly
from tensorpost.errors import EncodeError


def _with_attributes(cls: type, name: str) -> Simple:
    """A dict type whose instances take attributes, such as a state dict's `_metadata`."""

    def allowed(attribute: str) -> bool:
        return not attribute.startswith("__") and not hasattr(cls, attribute)

    def decompose(value: Any) -> Any:
        if not all(map(allowed, vars(value))):
            raise EncodeError("one of its attributes hides a method; delete that attribute")
        return dict(value.items()), dict(vars(value)) or None

    def recompose(data: Any) -> Any:
        value = cls(exactly(dict, data[0]))
        if data[1] is not None:
            check(all(map(allowed, exactly(dict, data[1]))), "an attribute would hide a method")
            vars(value).update(data[1])
        return value

    return Simple(cls, name, decompose, recompose, container=True)


DECOMPOSERS = [
    _with_attributes(OrderedDict, "collections.OrderedDict"),
    _with_attributes(Counter, "collections.Counter"),
    Simple(
        defaultdict,
        "collections.defaultdict",
        lambda value: (dict(value), value.default_factory),
        lambda data: defaultdict(data[1], exactly(dict, data[0])),
        container=True,
    ),
    Simple(
        deque,
        "collections.deque",
        lambda value: (list(value), value.maxlen),
        lambda data: deque(exactly(list, data[0]), data[1]),
        container=True,
    ),
]
