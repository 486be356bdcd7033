"""Decomposers made of plain functions, and checks for the data that a sender gave them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tensorpost.errors import DecodeError
from tensorpost.registry.decomposer import Decomposer

T = TypeVar("T")


class Simple(Decomposer[Any]):
    """A decomposer made of two functions. The keywords are `Decomposer`'s attributes."""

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


class Fillable(Simple):
    """A mutable container: `cls()` is made first and filled later, so it can be in a cycle."""

    def __init__(
        self,
        cls: type,
        name: str,
        decompose: Callable[[Any], Any],
        fill: Callable[[Any, Any], object],
    ) -> None:
        def recompose(data: Any) -> Any:
            value = cls()
            fill(value, data)
            return value

        super().__init__(cls, name, decompose, recompose, container=True)
        self._fill = fill

    def create(self, *arguments: Any) -> Any:
        check(not arguments, "it takes no arguments")
        return self._cls()

    def fill(self, value: Any, data: Any) -> None:
        self._fill(value, data)


def exactly(cls: type[T], data: Any) -> T:
    """`data`, if it has this very type.

    Constructors accept more than we write, such as a `range` of any length for a list.
    """
    if type(data) is not cls:
        raise DecodeError(f"expected {cls.__name__}, found {type(data).__name__}")
    return data


def list_of(cls: type[T], data: Any) -> list[T]:
    """`data`, if it is a list whose items all have this very type."""
    return [exactly(cls, item) for item in exactly(list, data)]


def check(condition: object, problem: str) -> None:
    """Refuse the sender's data unless `condition` holds."""
    if not condition:
        raise DecodeError(problem)
