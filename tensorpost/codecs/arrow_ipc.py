"""Reading the metadata of an Arrow IPC stream, to check it before pyarrow or polars reads it.

Both readers bound their accesses, but trust a stream in other ways: they expand compressed
buffers, follow metadata that names one part many times, and hand extension types to code that
was never registered with us. The metadata is in FlatBuffers, and the numbers of its fields and
types here are those of Arrow's `Message.fbs` and `Schema.fbs`.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorpost.arrays.numpy_memory import Array
from tensorpost.buffers.memory import Bytes
from tensorpost.codecs import arrow_columns as columns
from tensorpost.codecs.arrow_columns import Column
from tensorpost.errors import DecodeError, printable
from tensorpost.wire.budget import spend

SCHEMA, DICTIONARY, BATCH = 1, 2, 3

_MAX_DEPTH = 60
_FIELD_COST = 2048  # a reader makes several objects of each field
_INVALID = "its Arrow stream is not valid"
_LATEST_VERSION = 4
_CONTINUATION = b"\xff\xff\xff\xff"
# Their metadata is empty or JSON.
_EXTENSIONS = {
    *(f"arrow.{name}" for name in ("bool8", "fixed_shape_tensor", "json", "opaque", "uuid")),
    *("pandas.interval", "pandas.period"),
}
_DECIMAL, _TIMESTAMP, _UNION, _FIXED_LIST = 7, 10, 14, 16
# By a type's number: its layout, and the width of its offsets. All others have a fixed width.
_LAYOUTS = {
    1: (columns.NULL, 0),
    6: (columns.BITS, 0),
    13: (columns.STRUCT, 0),
    22: (columns.RUN_ENDS, 0),
    _UNION: (columns.SPARSE_UNION, 0),
    _FIXED_LIST: (columns.FIXED_LIST, 0),
    **dict.fromkeys((4, 5), (columns.BINARY, 4)),
    **dict.fromkeys((19, 20), (columns.BINARY, 8)),
    **dict.fromkeys((23, 24), (columns.BINARY_VIEW, 0)),
    **dict.fromkeys((12, 17), (columns.LIST, 4)),
    21: (columns.LIST, 8),
    25: (columns.LIST_VIEW, 4),
    26: (columns.LIST_VIEW, 8),
}


class Table:
    """A FlatBuffers table, whose position is stored at `pointer`. A read outside `data` raises."""

    __slots__ = ("_fields", "_start", "data")

    def __init__(self, data: bytes, pointer: int) -> None:
        self.data = data
        self._start = pointer + self._read(pointer, 4)
        back = self._read(self._start, 4)  # which is signed
        self._fields = self._start - back + (back >> 31 << 32)

    def _read(self, at: int, size: int) -> int:
        if at < 0 or at + size > len(self.data):
            raise DecodeError(_INVALID)
        if size == 8 and self.data[at + 7] > 127:  # no count is negative
            raise DecodeError(_INVALID)
        number = 0
        for position in range(size):
            byte = self.data[at + position]
            number |= byte << 8 * position
        return number

    def find(self, field: int) -> int:
        """Return where a field is, or 0 if it is absent."""
        slot = 4 + 2 * field
        offset = self._read(self._fields + slot, 2) if slot < self._read(self._fields, 2) else 0
        return self._start + offset if offset else 0

    def number(self, field: int, size: int) -> int:
        """Return a field that is a count of `size` bytes, or 0 if it is absent."""
        at = self.find(field)
        return self._read(at, size) if at else 0

    def table(self, field: int) -> Table:
        """Return a field that is a table."""
        if not self.find(field):
            raise DecodeError(_INVALID)
        return Table(self.data, self.find(field))

    def start_of(self, field: int) -> int:
        """Return where the items of a vector start, or 0 if it is absent."""
        at = self.find(field)
        return at + self._read(at, 4) + 4 if at else 0

    def raw(self, field: int, width: int) -> bytes:
        """Return the bytes of a string, or of a vector whose items have this width."""
        start = self.start_of(field)
        size = self._read(start - 4, 4) * width if start else 0
        if start + size > len(self.data):
            raise DecodeError(_INVALID)
        return self.data[start : start + size]

    def counts(self, field: int, each: int) -> list[int]:
        """Return the counts in a vector whose items have this many, of 8 bytes each."""
        start = self.start_of(field)
        return [self._read(start + at, 8) for at in range(0, len(self.raw(field, 8 * each)), 8)]

    def tables(self, field: int) -> list[Table]:
        """Return the items of a vector of tables."""
        start = self.start_of(field)
        return [Table(self.data, start + at) for at in range(0, len(self.raw(field, 4)), 4)]


def messages(stream: memoryview) -> Iterator[tuple[Table, memoryview]]:
    """Yield the metadata and the body of each message."""
    at = 0
    while at < len(stream):
        head = bytes(stream[at : at + 8])
        size = int.from_bytes(head[4:], "little")
        if head[:4] != _CONTINUATION:
            raise DecodeError(_INVALID)
        if not size:
            return
        message = Table(bytes(stream[at + 8 : at + 8 + size]), 0)
        start = at + 8 + size
        at = start + message.number(3, 8)
        if at > len(stream):
            raise DecodeError(_INVALID)
        yield message, stream[start:at]


def framed(metadata: Bytes) -> bytes:
    """Return a message's metadata with the head that it has in a stream."""
    return _CONTINUATION + len(metadata).to_bytes(4, "little") + metadata


class Schema:
    """A schema that has passed its checks."""

    __slots__ = ("_allowance", "dictionaries", "fields", "has_decimals", "has_views")

    def __init__(self, header: Table) -> None:
        if header.number(0, 2):
            raise DecodeError("its Arrow stream is big-endian")
        self.fields = header.tables(1)
        self.dictionaries: dict[int, Table] = {}  # by id: the field whose values each one holds
        self.has_decimals = self.has_views = False
        self._allowance = 16 * len(header.data)  # a writer may store equal strings once
        self._check(self.fields, header.tables(2), 0)

    def _check(self, fields: list[Table], pairs: list[Table], depth: int) -> None:
        """Count each part as often as a reader would meet it."""
        if depth > _MAX_DEPTH:
            raise DecodeError(f"its types nest deeper than {_MAX_DEPTH} levels")
        if fields or pairs:
            spend(_FIELD_COST * len(fields) + _FIELD_COST // 4 * len(pairs))
        for pair in pairs:
            key, value = pair.raw(0, 1), pair.raw(1, 1)
            self._count(4 + len(key) + len(value))
            if key == b"ARROW:extension:name" and value.decode("latin-1") not in _EXTENSIONS:
                name = printable(value.decode(errors="replace"), 60)
                raise DecodeError(f"the extension type {name} cannot travel")
        for field in fields:
            kind = field.number(2, 1)
            self._count(4 + len(field.raw(0, 1)))
            if kind in (_TIMESTAMP, _UNION):  # a zone, or a union's codes
                self._count(len(field.table(3).raw(1, 1)))
            if kind in (23, 24):
                self.has_views = True
            if kind == _DECIMAL:
                self.has_decimals = True
            if field.find(4):
                self.dictionaries[field.table(4).number(0, 8)] = field
            self._check(field.tables(5), field.tables(6), depth + 1)

    def _count(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise DecodeError(_INVALID)


class BatchReader:
    """Gives the arrays of a record batch or a dictionary batch as `Column`s, in order."""

    def __init__(self, batch: Table, body: memoryview) -> None:
        self._body = np.frombuffer(body, np.uint8)
        self._nodes = iter(batch.counts(1, 2))
        self._spans = iter(batch.counts(2, 2))
        self._text_counts = iter(batch.counts(4, 1))

    def _buffer(self) -> Array:
        start, size = next(self._spans), next(self._spans)
        return self._body[start : start + size]

    def column(self, field: Table, is_dictionary: bool = False) -> Column:
        """Return the next column. One of indices has its field as its `dictionary`."""
        has_indices = bool(field.find(4)) and not is_dictionary
        kind = 0 if has_indices else field.number(2, 1)
        layout, width = _LAYOUTS.get(kind, (columns.FIXED, 0))
        if kind == _UNION and field.table(3).number(0, 2):
            layout = columns.DENSE_UNION
        length, nulls = next(self._nodes), next(self._nodes)
        validity = None if layout in columns.WITHOUT_VALIDITY else self._buffer()
        buffers = [self._buffer() for _ in range(columns.BUFFER_COUNTS[layout])]
        if layout == columns.BINARY_VIEW:
            columns.charge_views(buffers[0])
            buffers += [self._buffer() for _ in range(next(self._text_counts))]
        elif layout == columns.FIXED:
            width = len(buffers[0]) // max(length, 1)
        elif layout == columns.FIXED_LIST:
            width = field.table(3).number(0, 4)
        children = [] if has_indices else [self.column(child) for child in field.tables(5)]
        column = Column(layout, width, length, validity if nulls else None, buffers, children)
        column.dictionary = field if has_indices else None
        return column


def _check_batch(batch: Table, body_size: int) -> int:
    """Return the number of items in all of its arrays."""
    if batch.find(3):
        raise DecodeError("its Arrow stream is compressed")
    spans = batch.counts(2, 2)  # the start and the size of each buffer
    total = 0
    for at in range(0, len(spans), 2):
        total += spans[at + 1]
        if spans[at] + spans[at + 1] > body_size or total > body_size:
            raise DecodeError(_INVALID)
    for count in batch.counts(4, 1):  # how many text buffers each column of views has
        if count > len(spans):
            raise DecodeError(_INVALID)
    return batch.number(0, 8) + sum(batch.counts(1, 2)[::2])


def check_stream(stream: Bytes) -> int:
    """Raise DecodeError unless the stream is safe to read. Return how many items it declares."""
    schema = None
    items = live = 0
    sizes: dict[int, int] = {}  # of the dictionaries, by id
    for message, body in messages(memoryview(stream).cast("B")):
        kind, header = message.number(1, 1), message.table(2)
        # An old form of compression is declared in a message's own metadata.
        if (kind == SCHEMA) != (schema is None) or message.raw(4, 4):
            raise DecodeError(_INVALID)
        if schema is None:
            schema = Schema(header)
            continue
        fields = schema.fields
        if kind == DICTIONARY and not header.number(2, 1):  # an addition copies all before it
            key, header = header.number(0, 8), header.table(1)
            live += len(body) - sizes.get(key, 0)
            sizes[key], fields = len(body), [schema.dictionaries[key]]
        elif kind != BATCH:
            raise DecodeError(_INVALID)
        elif live:
            spend(live // 4)  # a dictionary is validated again with each batch that uses it
        items += _check_batch(header, len(body))
        if schema.has_views:  # reading the columns charges for them
            if message.number(0, 2) != _LATEST_VERSION:
                raise DecodeError(_INVALID)
            reader = BatchReader(header, body)
            for field in fields:
                reader.column(field, kind == DICTIONARY)
    return items
