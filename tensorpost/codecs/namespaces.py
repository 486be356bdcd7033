"""Bags of attributes."""

from __future__ import annotations

import argparse
from types import SimpleNamespace
from typing import Any

from tensorpost.codecs.simple import Simple, exactly


def _namespace(cls: type, name: str) -> Simple:
    def recompose(data: Any) -> Any:
        value = cls()
        vars(value).update(exactly(dict, data[0]))
        return value

    return Simple(cls, name, lambda value: (vars(value), None), recompose, container=True)


DECOMPOSERS = [
    _namespace(SimpleNamespace, "types.SimpleNamespace"),
    _namespace(argparse.Namespace, "argparse.Namespace"),
]
