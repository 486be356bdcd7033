"""`SimpleNamespace` and `argparse.Namespace`: bags of attributes."""

from __future__ import annotations

import argparse
from types import SimpleNamespace

from tensorpost.codecs.simple import Fillable, exactly


def _namespace(cls: type, name: str) -> Fillable:
    return Fillable(
        cls,
        name,
        lambda value: (dict(vars(value)), None),
        lambda value, data: vars(value).update(exactly(dict, data[0])),
    )


DECOMPOSERS = [
    _namespace(SimpleNamespace, "types.SimpleNamespace"),
    _namespace(argparse.Namespace, "argparse.Namespace"),
]
