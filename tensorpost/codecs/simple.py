"""A decomposer made of two functions, and checks for what a sender gave it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tensorpost.errors import DecodeError
from tensorpost.registry.decomposer import Decomposer

T = TypeVar("T")


class Simple(Decomposer[Any]):
    def __init__(
        self,
        cls: type,
        name: str,
        decompose: Callable[[Any], Any],
        recompose: Callable[[Any], Any],
        *,
        container: bool = False,
        subclasses: bool = False,
    ) -> None:
        self._cls, self._decompose, self._recompose = cls, decompose, recompose
        self.name, self.container, self.subclasses = name, container, subclasses

    def supported_type(self) -> type:
        return self._cls

    def decompose(self, value: Any) -> Any:
        return self._decompose(value)

    def recompose(self, data: Any) -> Any:
        return self._recompose(data)


def exactly(cls: type[T], data: Any) -> T:
    """Constructors accept more than we write, such as a `range` of any length for a list."""
    if type(data) is not cls:
        raise DecodeError(f"expected {cls.__name__}, found {type(data).__name__}")
    return data


def list_of(cls: type[T], data: Any) -> list[T]:
    return [exactly(cls, item) for item in exactly(list, data)]


def check(condition: object, problem: str) -> None:
    if not condition:
        raise DecodeError(problem)
