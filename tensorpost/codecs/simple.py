"""Decomposers made of plain functions, and checks for the data that a sender gave them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tensorpost.errors import DecodeError, EncodeError
from tensorpost.registry.decomposer import Decomposer
from tensorpost.wire.scans import copied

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


class Fillable(Simple):
    """A mutable container: `cls()` is made first and filled later, so it can be in a cycle."""

    def __init__(
        self,
        cls: type,
        name: str,
        decompose: Callable[[Any], Any],
        fill: Callable[[Any, Any], object],
        *,
        identity: bool = False,
    ) -> None:
        def recompose(data: Any) -> Any:
            value = cls()
            fill(value, data)
            return value

        super().__init__(cls, name, decompose, recompose, container=True, identity=identity)
        self._fill = fill

    def create(self, *arguments: Any) -> Any:
        check(not arguments, "it takes no arguments")
        return self._cls()

    def fill(self, value: Any, data: Any) -> None:
        self._fill(value, data)


def fallback(
    family: str, cls: type, decompose: Callable[[Any], Any], recompose: Callable[[Any], Any]
) -> Simple:
    """The fallback for a type whose values are mutable or large: each travels once."""
    return Simple(cls, f"tensorpost.{family}.{cls.__name__}", decompose, recompose, identity=True)


def small_fallback(
    family: str, cls: type, decompose: Callable[[Any], Any], recompose: Callable[[Any], Any]
) -> Simple:
    """The fallback for a type whose values are small and immutable."""
    return Simple(cls, f"tensorpost.{family}.{cls.__name__}", decompose, recompose)


def wrapper(decomposer: Simple) -> Simple:
    """Mark a type that is valid whatever floats its arrays hold."""
    decomposer.exact = False
    return decomposer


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


def one_of(classes: Collection[type], data: Any) -> Any:
    """`data`, if it has one of these very types."""
    check(type(data) in classes, f"it cannot hold a {type(data).__name__}")
    return data


def attributes_of(value: Any, *besides: str) -> dict[str, Any]:
    """What is in an instance's `__dict__`, for `set_attributes`."""
    attributes = {name: item for name, item in vars(value).items() if name not in besides}
    if not all(_may_set(value, name) for name in attributes):
        raise EncodeError("one of its attributes hides a method; delete that attribute")
    return attributes


def set_attributes(value: Any, attributes: Any) -> None:
    """A message may add data to an instance, but may not replace its behaviour."""
    names = exactly(dict, attributes)
    copied(names)
    check(all(_may_set(value, name) for name in names), "an attribute would hide a method")
    vars(value).update(attributes)


def _may_set(value: Any, name: object) -> bool:
    return type(name) is str and not name.startswith("__") and not hasattr(type(value), name)


@contextmanager
def checked_by_sender(advice: str) -> Iterator[None]:
    """Around the receiver's own checks: what no receiver would take must not be sent or saved."""
    try:
        yield
    except DecodeError as error:
        raise EncodeError(f"{error}; {advice}") from None


def check(condition: object, problem: str) -> None:
    """Refuse the sender's data unless `condition` holds."""
    if not condition:
        raise DecodeError(problem)
