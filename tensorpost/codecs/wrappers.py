"""The classes of `collections` that wrap a container: `ChainMap`, `UserDict` and the like."""

from __future__ import annotations

from collections import ChainMap, UserDict, UserList, UserString
from typing import Any, TypeVar

from tensorpost.codecs.codec import Codec, Fillable, check
from tensorpost.registry.attributes import Attributes

T = TypeVar("T")


def wrapper(prefix: str, cls: type[T], field: str, inner: type) -> Fillable[T]:
    """Return the codec of a class that keeps a list or a dict in the attribute `field`."""
    attributes = Attributes(cls)

    def decompose(value: T) -> object:
        extra = dict(attributes.read(value))
        # A container of another type, such as an OrderedDict, travels as an attribute.
        items: Any = extra.pop(field) if type(extra.get(field)) is inner else inner()
        return items.copy(), extra

    def fill(value: T, items: object, extra: dict[str, object]) -> None:
        vars(value)[field] = items
        if extra:
            attributes.write(value, extra)

    return Fillable(prefix, cls, (inner, dict), decompose, fill)


_TEXT_ATTRIBUTES = Attributes(UserString)


def _user_string_data(value: UserString) -> object:
    extra = dict(_TEXT_ATTRIBUTES.read(value))
    return [extra.pop("data"), extra]


def _user_string(text: str, extra: dict[str, object]) -> UserString:
    value = UserString(text)
    _TEXT_ATTRIBUTES.write(value, extra)
    check(value.data is text, "it has two texts")
    return value


_PREFIX = "tensorpost.collections"
DECOMPOSERS = [
    wrapper(_PREFIX, ChainMap, "maps", list),
    wrapper(_PREFIX, UserDict, "data", dict),
    wrapper(_PREFIX, UserList, "data", list),
    Codec(
        _PREFIX, UserString, [str, dict], _user_string_data, _user_string, advice="send value.data"
    ),
]
