"""pyarrow's tables, arrays, scalars and types. Each travels as an uncompressed IPC stream.

The stream is never put together on the sender, and the receiver's arrays are views of it.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from tensorpost.codecs.arrow_ipc import MAX_DICTIONARY_READS, check_stream
from tensorpost.codecs.parts import content_of, joined
from tensorpost.codecs.simple import Simple, check, checked_by_sender, exactly, fallback


class _Pieces(io.RawIOBase):
    """A file that keeps what it is given: pyarrow hands it the arrays' own buffers."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.pieces.append(data)
        return len(data)


def _write(schema: Any, batches: list[Any]) -> Any:
    with checked_by_sender("cast it to its storage type, or flatten it"):
        check_stream(memoryview(schema.serialize()))
    if len(batches) > MAX_DICTIONARY_READS and "dictionary<" in str(schema.types):
        batches = pa.Table.from_batches(batches).combine_chunks().to_batches()
    sink = _Pieces()
    with pa.ipc.new_stream(sink, schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as out:
        for batch in batches:
            out.write_batch(batch)
    return joined(sink.pieces)


def _read(data: Any) -> tuple[Any, list[Any]]:
    stream = content_of(data)
    check_stream(stream)
    reader = pa.ipc.open_stream(pa.py_buffer(stream))
    batches = list(reader)
    for batch in batches:
        batch.validate(full=True)
    return reader.schema, batches


def _write_column(kind: Any, chunks: list[Any]) -> Any:
    schema = pa.schema([pa.field("", kind)])
    return _write(schema, [pa.RecordBatch.from_arrays([chunk], schema=schema) for chunk in chunks])


def _only(items: Any) -> Any:
    check(len(items) == 1, "its Arrow stream holds something else")
    return items[0]


def _table(schema: Any, batches: list[Any]) -> Any:
    return pa.Table.from_batches(batches, schema)


def _chunked(schema: Any, batches: list[Any]) -> Any:
    return pa.chunked_array([batch.column(0) for batch in batches], _only(schema).type)


def _array(schema: Any, batches: list[Any]) -> Any:
    return _only(_only(batches).columns)


def _streamed(cls: type, write: Callable[[Any], Any], build: Callable[[Any, Any], Any]) -> Simple:
    return fallback("pyarrow", cls, write, lambda data: exactly(cls, build(*_read(data))))


def _kinds_of(base: type) -> Iterator[type]:
    """pyarrow has a class for each type of array, of scalar and of type."""
    return iter({c for c in vars(pa.lib).values() if isinstance(c, type) and issubclass(c, base)})


DECOMPOSERS = [
    _streamed(pa.Table, lambda table: _write(table.schema, table.to_batches()), _table),
    _streamed(pa.RecordBatch, lambda b: _write(b.schema, [b]), lambda _, batches: _only(batches)),
    _streamed(pa.ChunkedArray, lambda array: _write_column(array.type, array.chunks), _chunked),
    _streamed(pa.Schema, lambda schema: _write(schema, []), lambda schema, _: schema),
    _streamed(pa.Field, lambda field: _write(pa.schema([field]), []), lambda s, _: _only(s)),
    *(_streamed(cls, lambda a: _write_column(a.type, [a]), _array) for cls in _kinds_of(pa.Array)),
    *(
        _streamed(cls, lambda kind: _write_column(kind, []), lambda s, _: _only(s).type)
        for cls in _kinds_of(pa.DataType)
    ),
    *(
        _streamed(
            cls,
            lambda scalar: _write_column(scalar.type, [pa.repeat(scalar, 1)]),
            lambda schema, batches: _only(_array(schema, batches)),
        )
        for cls in _kinds_of(pa.Scalar)
    ),
    fallback("pyarrow", pa.Buffer, lambda b: joined([b]), lambda d: pa.py_buffer(content_of(d))),
]
