"""Rewriting an Arrow IPC stream that polars wrote, so that it holds only the frame's value.

polars writes its buffers as they are, with the old contents of nulled cells, and gives a
categorical column every category that its parent had. Here each batch is compacted, and its
metadata is patched in place. That is possible because no array or buffer is added or removed.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

import numpy as np

from tensorpost.buffers.memory import Bytes
from tensorpost.codecs.arrow_columns import FIXED_LIST, WITHOUT_VALIDITY, Column, Rows, compact
from tensorpost.codecs.arrow_ipc import DICTIONARY, BatchReader, Schema, Table, framed, messages
from tensorpost.errors import EncodeError


def compacted(stream: bytes) -> bytes:
    """Return the stream without hidden data. It may not have text views, whose buffers vary."""
    (schema, _), *rest = messages(memoryview(stream))
    fields = schema.table(2).tables(1)
    pieces: list[Bytes] = [framed(schema.data)]
    dictionaries: dict[int, tuple[Table, memoryview]] = {}
    for message, body in rest:
        header = message.table(2)
        if message.number(1, 1) == DICTIONARY:
            dictionaries[header.number(0, 8)] = message, body
            continue
        reader = BatchReader(header, body)
        columns = [compact(reader.column(field)) for field in fields]
        for column in _preorder(columns):
            if column.layout == FIXED_LIST and not column.width:
                raise EncodeError("polars cannot read an Array of size 0; cast it to a List")
            if isinstance(field := column.dictionary, Table):
                pieces += _dictionary(column, field, *dictionaries[field.table(4).number(0, 8)])
        pieces += _message(message, header, columns)
    return b"".join([*pieces, framed(b"")])


def _preorder(columns: list[Column]) -> Iterator[Column]:
    for column in columns:
        yield column
        yield from _preorder(column.children)


def _schema_of(stream: bytes) -> Schema:
    return Schema(next(messages(memoryview(stream)))[0].table(2))


def has_decimals(stream: bytes) -> bool:
    """Whether one of the stream's columns, at any depth, holds decimals."""
    return _schema_of(stream).has_decimals


def count_enums(stream: bytes) -> int:
    """Return how many of the stream's columns, at any depth, were written as enums."""
    if b"ENUM" not in stream[: 8 + int.from_bytes(stream[4:8], "little")]:
        return 0
    return sum(map(_is_enum, _schema_of(stream).dictionaries.values()))


def _is_enum(field: Table) -> bool:
    """An enum's categories are part of its dtype, while a categorical's are whatever polars met."""
    pairs = field.tables(6)
    return any(p.raw(0, 1).startswith(b"_PL_ENUM") or p.raw(1, 1) == b"ENUM" for p in pairs)


def _dictionary(indices: Column, field: Table, message: Table, body: memoryview) -> list[Bytes]:
    """Return the message of the entries that `indices` uses, and renumber the indices to suit."""
    batch = message.table(2).table(1)
    entries = BatchReader(batch, body).column(field, is_dictionary=True)
    is_used = np.full(entries.length, _is_enum(field))
    if indices.length and entries.length:
        codes, valid = indices.buffers[0].view(f"u{indices.width}"), indices.valid()
        is_used[codes if valid is None else codes[valid]] = True
        renumbered = np.maximum(np.cumsum(is_used) - 1, 0).astype(codes.dtype)
        indices.buffers = [renumbered[codes].view(np.uint8)]
    return _message(message, batch, [compact(entries, Rows(0, entries.length, is_used))])


def _message(message: Table, batch: Table, columns: list[Column]) -> list[Bytes]:
    """Return the pieces of a message whose batch has these columns in place of its own."""
    nodes: list[int] = []
    spans: list[int] = []
    body: list[Bytes] = []
    size = 0
    for column in _preorder(columns):
        valid, buffers = column.valid(), column.buffers
        nulls = 0 if valid is None else column.length - int(np.count_nonzero(valid))
        if column.layout in WITHOUT_VALIDITY:
            nulls = column.length
        else:
            buffers = [
                np.empty(0, np.uint8) if column.validity is None else column.validity,
                *buffers,
            ]
        nodes += column.length, nulls
        for buffer in buffers:
            spans += size, len(buffer)
            body += buffer.data, bytes(-len(buffer) % 8)
            size += len(buffer) + len(body[-1])
    metadata = bytearray(message.data)
    struct.pack_into(f"<{len(nodes)}q", metadata, batch.start_of(1), *nodes)
    struct.pack_into(f"<{len(spans)}q", metadata, batch.start_of(2), *spans)
    # A field that is absent is zero, and no count has grown.
    for at, count in (batch.find(0), nodes[0] if nodes else 0), (message.find(3), size):
        if at:
            struct.pack_into("<q", metadata, at, count)
    return [framed(bytes(metadata)), *body]
