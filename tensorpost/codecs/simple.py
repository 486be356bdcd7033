"""Decomposers made of plain functions, and checks for the data that a sender gave them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tensorpost.errors import DecodeError, EncodeError
from tensorpost.registry.decomposer import Decomposer

T = TypeVar("T")


class Simple(Decomposer[Any]):
    """A decomposer made of two functions. The keywords are `Decomposer`'s attributes."""

    stores_data = False  # `recompose` itself counts what it reads, and only stores the rest
    exact = True

    def __init__(
        self,
        cls: type,
        name: str,
        decompose: Callable[[Any], Any],
        recompose: Callable[[Any], Any],
        *,
        container: bool = False,
        subclasses: bool = False,
        identity: bool = False,
    ) -> None:
        self._cls, self._decompose, self._recompose = cls, decompose, recompose
        self.name, self.container, self.subclasses = name, container, subclasses
        self.identity = identity

    def supported_type(self) -> type:
        return self._cls

    def decompose(self, value: Any) -> Any:
        return self._decompose(value)

    def recompose(self, data: Any) -> Any:
        return self._recompose(data)


def exactly(cls: type[T], data: Any) -> T:
    """`data`, if it has this very type.

    Constructors accept more than we write, such as a `range` of any length for a list.
    """
    if type(data) is not cls:
        raise DecodeError(f"expected {cls.__name__}, found {type(data).__name__}")
    return data


