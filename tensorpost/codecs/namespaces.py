"""`SimpleNamespace` and `argparse.Namespace`: bags of attributes."""

from __future__ import annotations

import argparse
from types import SimpleNamespace
from typing import Any

from tensorpost.codecs.simple import Fillable, exactly
from tensorpost.errors import DecodeError, EncodeError

# Whatever turns the namespace into an array would read the memory that these point to.
_ADDRESSES = ("__array_interface__", "__array_struct__", "__cuda_array_interface__")


def _attributes(items: Any, error: type[Exception]) -> dict[str, Any]:
    if any(name in items for name in _ADDRESSES):
        raise error("it holds an array's address; send the array itself")
    return dict(items)


def _namespace(cls: type, name: str) -> Fillable:
    return Fillable(
        cls,
        name,
        lambda value: (_attributes(vars(value), EncodeError), None),
        lambda value, data: vars(value).update(_attributes(exactly(dict, data[0]), DecodeError)),
    )


DECOMPOSERS = [
    _namespace(SimpleNamespace, "types.SimpleNamespace"),
    _namespace(argparse.Namespace, "argparse.Namespace"),
]
