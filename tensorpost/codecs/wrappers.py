"""The classes of `collections` that wrap a container: `ChainMap`, `UserDict` and the like."""

from __future__ import annotations

from collections import ChainMap, UserDict, UserList, UserString
from typing import Any

from tensorpost.codecs.simple import (
    Fillable,
    attributes_of,
    check,
    exactly,
    fallback,
    set_attributes,
)


def wrapper(family: str, cls: type, field: str, inner: type) -> Fillable:
    """For a class that keeps a list or a dict in the attribute `field`."""

    def decompose(value: Any) -> Any:
        return inner(getattr(value, field)), attributes_of(value, field)

    def fill(value: Any, data: Any) -> None:
        set_attributes(value, data[1])
        vars(value)[field] = exactly(inner, data[0])

    return Fillable(cls, f"tensorpost.{family}.{cls.__name__}", decompose, fill, identity=True)


def _user_string(data: Any) -> UserString:
    text, attributes = exactly(list, data)
    value = UserString(exactly(str, text))
    check("data" not in exactly(dict, attributes), "it has two texts")
    set_attributes(value, attributes)
    return value


DECOMPOSERS = [
    wrapper("collections", ChainMap, "maps", list),
    wrapper("collections", UserDict, "data", dict),
    wrapper("collections", UserList, "data", list),
    fallback("collections", UserString, lambda v: [v.data, attributes_of(v, "data")], _user_string),
]
