"""Checks on an Arrow IPC stream, made before pyarrow or polars reads it.

Both readers bound their accesses, but trust a stream in other ways: they expand compressed
buffers, follow metadata that names one part many times, and hand extension types to code that
was never registered with us. So this file reads the stream's metadata, which is in FlatBuffers.
The numbers of fields are those of Arrow's `Message.fbs` and `Schema.fbs`.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from tensorpost.buffers.memory import Bytes
from tensorpost.codecs.simple import check
from tensorpost.errors import printable

MAX_DICTIONARY_READS = 256  # a dictionary is validated again with each batch that uses it

_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_MAX_DEPTH = 60
_INVALID = "its Arrow stream is not valid"
# Their metadata is empty or JSON.
_EXTENSIONS = {
    *(f"arrow.{name}" for name in ("bool8", "fixed_shape_tensor", "json", "opaque", "uuid")),
    *("pandas.interval", "pandas.period"),
}


class _Table:
    """A FlatBuffers table. A read outside of `data` raises."""

    def __init__(self, data: memoryview, pointer: int) -> None:
        self._data = data
        self._start = pointer + self._read("I", pointer)
        self._fields = self._start - self._read("i", self._start)

    def _read(self, code: str, at: int) -> int:
        check(0 <= at <= len(self._data) - struct.calcsize(code), _INVALID)
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])

    def find(self, field: int) -> int:
        """Where a field is, or 0 if it is absent."""
        slot = 4 + 2 * field
        offset = self._read("H", self._fields + slot) if slot < self._read("H", self._fields) else 0
        return offset and self._start + offset

    def number(self, field: int, code: str) -> int:
        return self._read(code, at) if (at := self.find(field)) else 0

    def table(self, field: int) -> _Table:
        check(self.find(field), _INVALID)
        return _Table(self._data, self.find(field))

    def _span(self, field: int, width: int) -> range:
        if not (at := self.find(field)):
            return range(0, 0, width)
        at += self._read("I", at)
        stop = at + 4 + self._read("I", at) * width
        check(stop <= len(self._data), _INVALID)
        return range(at + 4, stop, width)

    def raw(self, field: int, width: int = 1) -> memoryview:
        """The bytes of a string, or of a vector whose items have this width."""
        span = self._span(field, width)
        return self._data[span.start : span.stop]

    def tables(self, field: int) -> Iterator[_Table]:
        return (_Table(self._data, at) for at in self._span(field, 4))


def _messages(stream: memoryview) -> Iterator[tuple[_Table, int, int]]:
    """Each message, with the sizes of its metadata and of its body."""
    at = 0
    while at < len(stream):
        check(bytes(stream[at : at + 4]) == b"\xff\xff\xff\xff", _INVALID)
        size = int.from_bytes(stream[at + 4 : at + 8], "little")
        if not size:
            return
        message = _Table(stream[at + 8 : at + 8 + size], 0)
        body = message.number(3, "Q")
        at += 8 + size + body
        check(at <= len(stream), _INVALID)
        yield message, size, body


def _schema_parts(owner: _Table, fields: int, pairs: int, depth: int) -> Iterator[int]:
    """The size of each part of a schema or a field, as often as a reader would meet the part."""
    check(depth <= _MAX_DEPTH, f"its types nest deeper than {_MAX_DEPTH} levels")
    for pair in owner.tables(pairs):
        if bytes(pair.raw(0)) == b"ARROW:extension:name":
            name = bytes(pair.raw(1)).decode(errors="replace")
            check(name in _EXTENSIONS, f"the extension type {printable(name, 60)} cannot travel")
        yield 4 + len(pair.raw(0)) + len(pair.raw(1))
    for field in owner.tables(fields):
        yield 4 + len(field.raw(0))
        if field.number(2, "B") in (10, 14):  # a timestamp's zone, or a union's codes
            yield len(field.table(3).raw(1))
        yield from _schema_parts(field, 5, 6, depth + 1)


def _check_batch(batch: _Table, body: int) -> int:
    """Return the number of items in all its arrays."""
    check(not batch.find(3), "its Arrow stream is compressed")
    spans = list(struct.iter_unpack("<QQ", batch.raw(2, 16)))
    check(all(start + size <= body for start, size in spans), _INVALID)
    check(sum(size for _, size in spans) <= body, _INVALID)
    check(all(n <= len(spans) for (n,) in struct.iter_unpack("<Q", batch.raw(4, 8))), _INVALID)
    lengths = (length for length, _ in struct.iter_unpack("<QQ", batch.raw(1, 16)))
    return batch.number(0, "Q") + sum(lengths)


def check_stream(stream: Bytes) -> int:
    """Raise DecodeError unless the stream is safe to read. Return how many items it declares."""
    items = reread = live = 0
    dictionaries: dict[int, int] = {}
    for position, (message, size, body) in enumerate(_messages(memoryview(stream).cast("B"))):
        kind, header = message.number(1, "B"), message.table(2)
        # An old form of compression is declared in a message's own metadata.
        check((kind == _SCHEMA) == (position == 0) and not message.raw(4, 4), _INVALID)
        if kind == _SCHEMA:
            check(not header.number(0, "h"), "its Arrow stream is big-endian")
            budget = 16 * size  # a writer may store equal strings once
            for part in _schema_parts(header, 1, 2, 0):
                budget -= part
                check(budget >= 0, _INVALID)
        elif kind == _DICTIONARY:
            check(not header.number(2, "B"), _INVALID)  # an addition, which copies all before it
            items += _check_batch(header.table(1), body)
            live += body - dictionaries.get(header.number(0, "q"), 0)
            dictionaries[header.number(0, "q")] = body
        else:
            check(kind == _BATCH, _INVALID)
            items += _check_batch(header, body)
            reread += live
    check(reread <= MAX_DICTIONARY_READS * len(stream), "too many batches share a dictionary")
    return items
