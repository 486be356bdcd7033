"""`Decomposer`, which says how one type is taken apart and put together."""

from __future__ import annotations

import typing
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tensorpost.errors import UsageError, show_type

if TYPE_CHECKING:
    from tensorpost.registry.shapes import Shape
    from tensorpost.wire.columns import Column

T = TypeVar("T")


class Constructed:
    """What a container's `decompose` returns if `create` needs `arguments` to make the value."""

    __slots__ = ("arguments", "extra", "items")

    def __init__(self, arguments: tuple[Any, ...], items: Any, extra: Any) -> None:
        self.arguments, self.items, self.extra = arguments, items, extra


class Decomposer(ABC, Generic[T]):
    """Turns a `T` into encodable data, and back. Any thread may call it.

    `register(SomeClass)` derives one. Write your own to choose what travels, to check what
    arrives, or for a class with state that Python cannot see. Arrays in the data get references,
    chunks, deltas and `into=` like any others. An exception in a method comes out chained to an
    `EncodeError` or a `DecodeError`, with the path.

    Example:
        ```python
        @tensorpost.register
        class MoneyDecomposer(tensorpost.Decomposer[Money]):
            name = "shop.Money"

            def decompose(self, value):
                return value.cents

            def recompose(self, data):
                if type(data) is not int:
                    raise ValueError("cents must be an int")
                return Money(data)
        ```
    """

    name: str | None = None
    """The type's name in messages; by default its module and qualified name."""

    aliases: Sequence[str] = ()
    """Other names under which the type is accepted."""

    version: int = 1
    """Raise it when the data changes, and define `upgrade`."""

    subclasses: bool = False
    """Take the subclasses of the type too."""

    container: bool = False
    """The data is `(items, extra)`, and `recompose` only stores the list or dict of items.

    A container can hold `Lazy`s, and its items' keys are steps of a path.
    """

    reads_items: bool = False
    """A container's `recompose` or `fill` looks at its items, so none may be a `Lazy`."""

    exact: bool = False
    """`dtype=`, `split=` and `quantize=` leave the arrays in its data alone. Not for containers."""

    array_kind: str | None = None
    """The kind of array that `recompose` needs, such as `"numpy"`. Another `arrays=` is refused."""

    # The private members are for tensorpost's own decomposers.
    _shape: Shape | None = None  # the data is checked against it before any method gets it
    _arguments_shape: Shape | None = None  # the same for the list of `create`'s arguments
    _by_value = False  # numbers and text have no identity to keep
    _takes_argument_columns = False  # `_recompose_many` also takes `[arguments, items, extra]`
    _exact_items = False  # as `exact`, for all the parts of a container
    _is_array = False  # `decompose` may return an array's leaf

    def _decompose_many(self, values: list[T]) -> list[Column] | None:
        """Return the data of many values as columns, or None to be asked for each in turn."""
        return None

    def _recompose_many(self, columns: list[Column]) -> list[T] | None:
        """Build many values from unchecked columns, or return None to be given each in turn."""
        return None

    def supported_type(self) -> type[T]:
        """Return the class that it takes, by default the `T` of `Decomposer[T]`."""
        found: type[T] = type_argument(type(self), Decomposer)
        return found

    @abstractmethod
    def decompose(self, value: T) -> Any:
        """Return anything encodable. `into=` fills its arrays only if they are the value's own."""

    @abstractmethod
    def recompose(self, data: Any) -> T:
        """Build the value again. `data` comes from the sender, so check what matters."""

    def create(self) -> T:
        """Return an empty value. Define this and `fill` to let the type take part in a cycle."""
        raise NotImplementedError

    def fill(self, value: T, data: Any) -> None:
        """Store `data` in what `create` gave. Values in `data` may not be filled yet themselves."""
        raise NotImplementedError

    def upgrade(self, data: Any, version: int) -> Any:
        """Turn the data that an older `version` wrote into today's."""
        raise NotImplementedError


def type_argument(cls: type, generic: type) -> Any:
    """Return the T of a class that derives from `generic[T]`."""
    found = _argument(cls, generic)
    found = typing.get_origin(found) or found
    if not isinstance(found, type) or found is Any:
        raise UsageError(
            f"{show_type(cls)} does not say which type it takes: "
            f"derive it from {generic.__name__}[YourType], or define supported_type()"
        )
    return found


def _argument(cls: Any, generic: type) -> Any:
    origin = typing.get_origin(cls) or cls
    if origin is generic:
        return next(iter(typing.get_args(cls)), None)
    for base in vars(origin).get("__orig_bases__", origin.__bases__):
        if issubclass(typing.get_origin(base) or base, generic):
            found = _argument(base, generic)
            bound = dict(zip(origin.__parameters__, typing.get_args(cls), strict=False))
            return bound.get(found, found) if isinstance(found, TypeVar) else found
    return None
