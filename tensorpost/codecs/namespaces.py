"""`SimpleNamespace` and `argparse.Namespace`, which are bags of attributes."""

from __future__ import annotations

import argparse
from types import SimpleNamespace
from typing import TypeVar

from tensorpost.codecs.codec import Fillable, check

T = TypeVar("T")

# Whatever turns the namespace into an array would read the memory that these point to.
_ADDRESSES = frozenset({"__array_interface__", "__array_struct__", "__cuda_array_interface__"})


def _check(items: dict[str, object], _: None) -> None:
    check(items.keys().isdisjoint(_ADDRESSES), "it holds an array's address")


def _fill(value: object, items: dict[str, object], _: None) -> None:
    vars(value).update(items)


def _namespace(prefix: str, cls: type[T]) -> Fillable[T]:
    return Fillable(
        prefix,
        cls,
        (dict, None),
        lambda value: (dict(vars(value)), None),
        _fill,
        check=_check,
        advice="send the array itself",
    )


DECOMPOSERS = [_namespace("types", SimpleNamespace), _namespace("argparse", argparse.Namespace)]
