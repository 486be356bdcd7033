"""`Codec`: a built-in decomposer, made of the shape of its data and a few plain functions."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

from tensorpost.errors import DecodeError, EncodeError
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.shapes import Shape, shape_of
from tensorpost.wire.columns import Column, Columns, attribute_column, rows_of

T = TypeVar("T")

_WHOLE, _BY_POSITION, _BY_NAME = range(3)


class Fields:
    """A `decompose` that lists some attributes of a value. An item may be such a list itself.

    For a run of values it gives each attribute as a column, so that no rows are made.
    """

    __slots__ = ("_names",)

    def __init__(self, *names: str | Fields) -> None:
        self._names = names

    def __call__(self, value: object) -> list[object]:
        return [getattr(value, n) if isinstance(n, str) else n(value) for n in self._names]

    def columns(self, values: list[T]) -> Columns:
        """Return the data of all the values, transposed."""
        columns: list[Column] = [
            attribute_column(values, name) if isinstance(name, str) else name.columns(values)
            for name in self._names
        ]
        return Columns(list, columns)


class Codec(Decomposer[T]):
    """The decomposer of one built-in type.

    If the shape is declared as a list or a tuple, `recompose` and `check` get the data's items as
    positional arguments, and if it is a dict, as keyword arguments. Other data comes whole.

    Args:
        prefix: The start of the type's name in messages.
        cls: The type.
        shape: The declaration of the data's shape, as `registry.shapes` describes it.
        decompose: Returns a value's data.
        recompose: Returns the value of data that has passed all checks.
        check: Raises DecodeError for data that has the right shape but is not valid, and charges
            the budget for what `recompose` will do. The writer runs it too. It may be `recompose`
            itself, where only the library's constructor can tell.
        advice: The way out for a sender whose value fails the shape or the check.
        name: The end of the type's name, if that is not the name of the class.
        by_value: The values are numbers or text, which have no identity to keep.

    The other arguments are the attributes of `Decomposer`.
    """

    def __init__(
        self,
        prefix: str,
        cls: type[T],
        shape: object,
        decompose: Callable[[T], object],
        recompose: Callable[..., T],
        *,
        check: Callable[..., object] | None = None,
        advice: str | None = None,
        name: str | None = None,
        aliases: Sequence[str] = (),
        by_value: bool = False,
        container: bool = False,
        exact: bool = True,
        subclasses: bool = False,
        array_kind: str | None = None,
    ) -> None:
        self.name = f"{prefix}.{name or cls.__name__}"
        self.aliases = [f"{prefix}.{alias}" for alias in aliases]
        self.container, self.exact, self.subclasses = container, exact, subclasses
        self.array_kind, self._by_value = array_kind, by_value
        self._shape: Shape = shape_of(shape)
        self._cls, self._decompose, self._recompose = cls, decompose, recompose
        self._check, self._advice = check, advice
        self._spread = _WHOLE
        if isinstance(shape, (list, tuple, dict)):
            self._spread = _BY_NAME if isinstance(shape, dict) else _BY_POSITION

    def supported_type(self) -> type[T]:
        return self._cls

    def decompose(self, value: T) -> object:
        data = self._decompose(value)
        if self._check is not None or self._advice is not None:
            try:
                self._shape.check(data)
                if self._check is not None:
                    _call(self._check, self._spread, data)
            except DecodeError as error:
                raise refusal(error, self._advice) from None
        return data

    def recompose(self, data: object) -> T:
        if self._check is not None and self._check is not self._recompose:
            _call(self._check, self._spread, data)
        return _call(self._recompose, self._spread, data)

    def _decompose_many(self, values: list[T]) -> list[Column] | None:
        if self.container or self._is_array:
            return None
        write = self._decompose
        column = write.columns(values) if isinstance(write, Fields) else [*map(write, values)]
        is_checked = self._check is not None or self._advice is not None
        if is_checked and not self._shape.fits_all(column):
            return None
        if self._check is not None:
            _call_each(self._check, self._spread, column)
        return [column]

    def _recompose_many(self, columns: list[Column]) -> list[T] | None:
        if self.container or self._spread == _BY_NAME or not self._shape.fits_all(columns[0]):
            return None
        if self._check is not None and self._check is not self._recompose:
            _call_each(self._check, self._spread, columns[0])
        return _call_each(self._recompose, self._spread, columns[0])


def _call_each(function: Callable[..., T], spread: int, column: Column) -> list[T]:
    if spread == _BY_POSITION and isinstance(column, Columns):
        return list(map(function, *map(rows_of, column.columns)))
    return [_call(function, spread, data) for data in rows_of(column)]


def _call(function: Callable[..., T], spread: int, data: Any) -> T:
    if spread == _WHOLE:
        return function(data)
    return function(*data) if spread == _BY_POSITION else function(**data)


class Fillable(Codec[T]):
    """The codec of a mutable container, whose data is the pair `(items, extra)`.

    An empty one is made first and given to `fill(value, items, extra)`, so it can be in a cycle.
    """

    _arguments_shape = shape_of([])

    def __init__(
        self,
        prefix: str,
        cls: type[T],
        shape: tuple[object, object],
        decompose: Callable[[T], object],
        fill: Callable[..., object],
        *,
        check: Callable[..., object] | None = None,
        advice: str | None = None,
    ) -> None:
        super().__init__(
            prefix, cls, shape, decompose, cls, check=check, advice=advice, container=True
        )
        self._fill = fill

    def create(self) -> T:
        return self._cls.__new__(self._cls)

    def fill(self, value: T, data: tuple[object, object]) -> None:
        if self._check is not None:
            self._check(*data)
        self._fill(value, *data)

    def recompose(self, data: Any) -> T:
        value = self.create()
        self.fill(value, data)
        return value


def constant(prefix: str, value: T, name: str | None = None) -> Codec[T]:
    """Return the codec of a type that has only this one value."""
    return Codec(prefix, type(value), None, lambda _: None, lambda _: value, name=name)


def check(condition: object, problem: str) -> None:
    """Refuse the data unless `condition` holds."""
    if not condition:
        raise DecodeError(problem)


def refusal(error: DecodeError, advice: str | None) -> EncodeError:
    """Return the writer's error for data that failed one of the reader's checks."""
    return EncodeError(f"{error}; {advice}" if advice else str(error))


def version_of(library: ModuleType, least: tuple[int, int]) -> tuple[int, int]:
    """Return a library's major and minor version, or raise ImportError if it is too old."""
    major, minor = map(int, re.findall(r"\d+", library.__version__)[:2])
    if (major, minor) < least:
        raise ImportError(
            f"tensorpost needs {library.__name__} {least[0]}.{least[1]} or later, "
            f"and this is {library.__version__}; upgrade it"
        )
    return major, minor
