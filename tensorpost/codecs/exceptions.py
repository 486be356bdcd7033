"""Python's own exceptions and warnings, and tensorpost's."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from tensorpost import errors
from tensorpost.registry.exceptions import ExceptionDecomposer


def exceptions_among(values: Iterable[Any], family: str) -> Iterator[ExceptionDecomposer]:
    """A decomposer for each exception class among `values`."""
    classes = (cls for cls in values if isinstance(cls, type) and issubclass(cls, BaseException))
    for cls in dict.fromkeys(classes):
        decomposer = ExceptionDecomposer(cls)
        decomposer.name = f"tensorpost.{family}.{cls.__name__}"
        yield decomposer


def _defined_in(module: ModuleType, family: str) -> Iterator[ExceptionDecomposer]:
    # Not IOError and the like, which are second names, nor what a program has added.
    own = (
        cls
        for name, cls in vars(module).items()
        if isinstance(cls, type) and (cls.__module__, cls.__name__) == (module.__name__, name)
    )
    return exceptions_among(own, family)


DECOMPOSERS = [*_defined_in(builtins, "builtins"), *_defined_in(errors, "errors")]
