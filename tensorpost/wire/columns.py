"""Columns: many values of one form, held field by field.

A *column* has one item for each value of a run. It is a plain list, or a `Columns` if those items
are themselves lists, tuples or dicts of one form. So `[(1, "a"), (2, "b")]` can also be held as
`Columns(tuple, [[1, 2], ["a", "b"]])`.

The writer stores long lists this way, which names keys and types once and lets numbers be packed.
A decomposer can take and give columns too. Its rows then never exist as objects, and its code runs
once for each field and not once for each value. The functions here are the loops that it needs.
"""

from __future__ import annotations

from typing import Any, TypeVar

from tensorpost.buffers.cursor import (
    are_all,
    fits_word,
    pause_collector,
    resume_collector,
    set_attribute,
)
from tensorpost.buffers.cursor import attribute_column as attribute_column
from tensorpost.wire.budget import is_large

T = TypeVar("T")

_new_object = object.__new__


class Columns:
    """Rows of one `kind` and length, transposed. There is at least one column.

    Attributes:
        kind: `list`, `tuple` or `dict`.
        columns: For each position or key, the items that the rows have there.
        keys: The keys of a dict's columns, in order.
        count: The number of rows.
    """

    __slots__ = ("columns", "count", "keys", "kind")

    def __init__(
        self, kind: type, columns: list[Column], keys: tuple[str, ...] | None = None
    ) -> None:
        self.kind, self.columns, self.keys = kind, columns, keys
        self.count = common_length(columns)
        if (len(columns) if kind is dict else None) != (None if keys is None else len(keys)):
            raise ValueError("a dict's columns need one key each")

    def __len__(self) -> int:
        return self.count


Column = list[Any] | Columns


def common_length(columns: list[Column]) -> int:
    """The length that all columns have. Raises ValueError if they differ, or there is none."""
    if not columns:
        raise ValueError("there must be a column")
    count = len(columns[0])
    for column in columns:
        if len(column) != count:
            raise ValueError("the columns differ in length")
    return count


def rows_of(column: Column) -> list[Any]:
    """A column as a plain list."""
    if not isinstance(column, Columns):
        return column
    table = column
    fields = [rows_of(inner) for inner in table.columns]
    paused = pause_collector()
    try:
        return _rows(table, fields)
    finally:
        resume_collector(paused)


def _rows(table: Columns, fields: list[list[object]]) -> list[Any]:
    if table.kind is tuple:
        return list(zip(*fields, strict=False))
    if table.kind is list:
        return [[field[position] for field in fields] for position in range(table.count)]
    # Copying a dict that has its keys is faster than growing an empty one.
    blank = dict.fromkeys(table.keys or ())
    rows = [blank.copy() for _ in range(table.count)]
    for key, field in zip(blank, fields, strict=True):
        for position in range(table.count):
            row = rows[position]
            row[key] = field[position]
    return rows


def fields_of(column: Column, kind: type, form: tuple[str, ...] | int) -> list[Column] | None:
    """The columns of transposed rows of this kind, with these keys or this length. Else None."""
    if not isinstance(column, Columns):
        return None
    table = column
    found = table.keys if kind is dict else len(table.columns)
    return table.columns if table.kind is kind and found == form else None


def all_are(column: Column, cls: type) -> bool:
    """Whether the column is a plain list whose items all have exactly this type."""
    return not isinstance(column, Columns) and are_all(column, cls)


def has_large_atom(columns: list[Column]) -> bool:
    """Whether any field holds long text or a huge int, which many rows could be sharing."""
    for column in columns:
        if isinstance(column, Columns):
            if has_large_atom(column.columns):
                return True
            continue
        items = column
        for item in items:
            cls = type(item)
            is_sized = cls is str or cls is bytes or (cls is int and not fits_word(item))
            if is_sized and is_large(item):
                return True
    return False


def set_attribute_column(values: list[T], name: str, column: Column) -> None:
    """Set this attribute of each value, as `object.__setattr__` does."""
    items = rows_of(column)
    for position in range(len(values)):
        set_attribute(values[position], name, items[position])


def new_instances(cls: type[T], count: int) -> list[T]:
    """Empty instances, as `object.__new__` makes them."""
    paused = pause_collector()
    try:
        return [_new_object(cls) for _ in range(count)]
    finally:
        resume_collector(paused)
