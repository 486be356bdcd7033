"""Python's own exceptions and warnings, and tensorpost's."""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from types import ModuleType

from tensorpost import errors
from tensorpost.registry.exceptions import ExceptionDecomposer


def _defined_in(module: ModuleType, family: str) -> Iterator[ExceptionDecomposer]:
    for name, cls in vars(module).items():
        is_exception = isinstance(cls, type) and issubclass(cls, BaseException)
        # Not IOError and the like, which are second names, nor what a program has added.
        if is_exception and (cls.__module__, cls.__name__) == (module.__name__, name):
            decomposer = ExceptionDecomposer(cls)
            decomposer.name = f"tensorpost.{family}.{name}"
            yield decomposer


DECOMPOSERS = [*_defined_in(builtins, "builtins"), *_defined_in(errors, "errors")]
