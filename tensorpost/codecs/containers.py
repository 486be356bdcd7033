"""`OrderedDict`, `Counter`, `defaultdict` and `deque`."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import TypeVar

from tensorpost.codecs.codec import Fillable, check
from tensorpost.registry.attributes import Attributes
from tensorpost.registry.shapes import ANY, Int, OneOf

Items = dict[object, object]
D = TypeVar("D", OrderedDict[object, object], Counter[object])


def _with_attributes(cls: type[D], update: Callable[..., None]) -> Fillable[D]:
    """A dict type whose instances take attributes, such as a state dict's `_metadata`."""
    attributes = Attributes(cls)

    def decompose(value: D) -> object:
        return dict(cls.items(value)), dict(attributes.read(value)) if vars(value) else None

    def fill(value: D, items: Items, extra: dict[str, object] | None) -> None:
        update(value, items)
        if extra is not None:
            attributes.write(value, extra)

    return Fillable("collections", cls, (dict, OneOf(None, dict)), decompose, fill)


def _check_factory(items: Items, factory: object) -> None:
    check(factory is None or callable(factory), "its default_factory is not callable")


# Running `__init__` again is the only way to set the `maxlen` of a deque that exists already.
DECOMPOSERS = [
    _with_attributes(OrderedDict, OrderedDict.update),
    _with_attributes(Counter, dict.update),  # a Counter's own `update` would add the counts
    Fillable(
        "collections",
        defaultdict,
        (dict, ANY),
        lambda value: (dict(value), value.default_factory),
        lambda value, items, factory: defaultdict.__init__(value, factory, items),
        check=_check_factory,
        advice="send dict(value)",
    ),
    Fillable(
        "collections",
        deque,
        (list, OneOf(None, Int(0))),
        lambda value: (list(value), value.maxlen),
        deque.__init__,
    ),
]
