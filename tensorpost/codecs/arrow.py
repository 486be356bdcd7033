"""pyarrow's tables, arrays, scalars and types.

An array travels as its buffers, which `arrow_arrays` lists, and the receiver's array lies over the
bytes that arrived. A type travels by its name, or else like a schema, as an Arrow IPC stream with
no batches. Stored messages may have any value as one such stream, with its batches.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import pyarrow as pa

from tensorpost.buffers.buffer import Buffer
from tensorpost.codecs.arrow_arrays import Dictionaries, array_data, array_from
from tensorpost.codecs.arrow_ipc import check_stream
from tensorpost.codecs.codec import Codec, check, refusal, version_of
from tensorpost.codecs.parts import BLOB, Blob, blob_of, content_of
from tensorpost.errors import DecodeError
from tensorpost.registry.shapes import Choice, DictOf, Int, ListOf, OneOf

T = TypeVar("T")

version_of(pa, (14, 0))


def _kinds_of(base: type[T]) -> set[type[T]]:
    """pyarrow has a class for each type of array, of scalar and of type."""
    return {c for c in vars(pa.lib).values() if isinstance(c, type) and issubclass(c, base)}


_NAMES = "null bool_ date32 date64 float16 float32 float64 int8 int16 int32 int64 uint8 uint16 "
_NAMES += "uint32 uint64 string large_string string_view binary large_binary binary_view"
_BY_NAME = {name: getattr(pa, name)() for name in _NAMES.split() if hasattr(pa, name)}
_NAME_BY_ID = {kind.id: name for name, kind in _BY_NAME.items()}

_SHORT_SCHEMA = 4096
_COUNT = Int(0, (1 << 63) - 1)
_TYPE = OneOf(Choice(*_BY_NAME), bytes)
_ARRAY = [ListOf(_COUNT), ListOf(OneOf(bytes, None, Buffer, *_kinds_of(pa.Array)))]
_ELSE = "its Arrow data holds something else"
_ADVICE = "cast it to its storage type, or mend what its validate(full=True) finds"

Batches = list[pa.RecordBatch]


def _schema_data(schema: pa.Schema) -> bytes:
    stream: bytes = schema.serialize().to_pybytes()
    _schema(stream)
    return stream


def _opened(stream: bytes) -> pa.ipc.RecordBatchStreamReader:
    check_stream(stream)
    if b"pandas.period" in stream or b"pandas.interval" in stream:
        with contextlib.suppress(ImportError):  # then such columns come as their storage
            importlib.import_module("pandas.core.arrays.arrow.extension_types")
    return pa.ipc.open_stream(pa.py_buffer(stream))


@lru_cache(64)
def _short_schema(stream: bytes) -> pa.Schema:
    """The messages of one program have few schemas, and a schema cannot be changed."""
    return _opened(stream).schema


def _schema(stream: Blob) -> pa.Schema:
    content = bytes(content_of(stream))
    # What an extension type becomes depends on what is registered with pyarrow at the time.
    is_kept = len(content) <= _SHORT_SCHEMA and b"ARROW:extension" not in content
    return _short_schema(content) if is_kept else _opened(content).schema


def _type_data(kind: pa.DataType) -> str | bytes:
    return _NAME_BY_ID.get(kind.id) or _schema_data(pa.schema([pa.field("", kind)]))


def _type(data: str | Blob) -> pa.DataType:
    return _BY_NAME[data] if isinstance(data, str) else _only(_schema(data)).type


def _only(items: Any) -> Any:
    check(len(items) == 1, _ELSE)
    return items[0]


def _chunks_data(column: pa.ChunkedArray) -> list[object]:
    dictionaries: Dictionaries = {}
    return [array_data(chunk, dictionaries) for chunk in column.chunks]


def _chunks(kind: pa.DataType, chunks: list[list[Any]]) -> pa.ChunkedArray:
    return pa.chunked_array([array_from(kind, *chunk) for chunk in chunks], kind)


def _table_data(table: pa.Table) -> object:
    return [_schema_data(table.schema), table.num_rows, list(map(_chunks_data, table.columns))]


def _batch_data(batch: pa.RecordBatch) -> object:
    return [_schema_data(batch.schema), batch.num_rows, [array_data(a, {}) for a in batch.columns]]


def _rows(schema: pa.Schema, count: int) -> pa.RecordBatch:
    """Return a batch that has rows but no columns."""
    rows = pa.Array.from_buffers(pa.struct([]), count, [None])
    return pa.RecordBatch.from_struct_array(rows).replace_schema_metadata(schema.metadata)


def _table(stream: bytes, rows: int, columns: list[list[list[Any]]]) -> pa.Table:
    schema = _schema(stream)
    chunks = [_chunks(*pair) for pair in zip(schema.types, columns, strict=True)]
    check(all(len(column) == rows for column in chunks), "its columns have different lengths")
    if not chunks:
        return pa.Table.from_batches([_rows(schema, rows)])
    return pa.Table.from_arrays(chunks, schema=schema)


def _batch(stream: bytes, rows: int, columns: list[list[Any]]) -> pa.RecordBatch:
    schema = _schema(stream)
    arrays = [array_from(kind, *data) for kind, data in zip(schema.types, columns, strict=True)]
    check(all(len(array) == rows for array in arrays), "its columns have different lengths")
    return pa.RecordBatch.from_arrays(arrays, schema=schema) if arrays else _rows(schema, rows)


def _array_data(array: pa.Array) -> object:
    return [_type_data(array.type), *array_data(array, {})]


def _array(kind: str | bytes, *data: Any) -> pa.Array:
    return array_from(_type(kind), *data)


def _codec(
    cls: type[T],
    shape: object,
    decompose: Callable[[T], object],
    build: Callable[..., T],
    of_stream: Callable[[pa.Schema, Batches], T] | None = None,
) -> Codec[T]:
    """`of_stream` makes the value of the schema and the batches of a stored stream."""

    def write(value: T) -> object:
        try:
            return decompose(value)
        except DecodeError as error:
            raise refusal(error, _ADVICE) from None

    def read(data: Any) -> T:
        if of_stream is None:
            value = build(data)
        elif type(data) is list:
            value = build(*data)
        else:
            reader = _opened(bytes(content_of(data)))
            batches = list(reader)
            for batch in batches:
                batch.validate(full=True)
            value = of_stream(reader.schema, batches)
        check(type(value) is cls, _ELSE)
        return value

    return Codec("tensorpost.pyarrow", cls, OneOf(shape, BLOB), write, read)


def _streamed_array(schema: pa.Schema, batches: Batches) -> pa.Array:
    return _only(_only(batches).columns)


DECOMPOSERS = [
    _codec(
        pa.Table,
        [bytes, _COUNT, ListOf(ListOf(_ARRAY))],
        _table_data,
        _table,
        lambda schema, batches: pa.Table.from_batches(batches, schema),
    ),
    _codec(
        pa.RecordBatch,
        [bytes, _COUNT, ListOf(_ARRAY)],
        _batch_data,
        _batch,
        lambda _, batches: _only(batches),
    ),
    _codec(
        pa.ChunkedArray,
        [_TYPE, ListOf(_ARRAY)],
        lambda column: [_type_data(column.type), _chunks_data(column)],
        lambda kind, chunks: _chunks(_type(kind), chunks),
        lambda schema, batches: pa.chunked_array([b[0] for b in batches], _only(schema).type),
    ),
    *(
        _codec(cls, [_TYPE, *_ARRAY], _array_data, _array, _streamed_array)
        for cls in _kinds_of(pa.Array)
    ),
    *(
        _codec(
            cls,
            [_TYPE, *_ARRAY],
            lambda scalar: _array_data(pa.repeat(scalar, 1)),
            lambda *data: _only(_array(*data)),
            lambda *stream: _only(_streamed_array(*stream)),
        )
        for cls in _kinds_of(pa.Scalar)
    ),
    *(_codec(cls, _TYPE, _type_data, _type) for cls in _kinds_of(pa.DataType)),
    _codec(pa.Schema, bytes, _schema_data, _schema),
    _codec(
        pa.Field,
        [str, _TYPE, bool, OneOf(None, DictOf(bytes, bytes))],
        lambda field: [field.name, _type_data(field.type), field.nullable, field.metadata],
        lambda name, kind, *rest: pa.field(name, _type(kind), *rest),
        lambda schema, _: _only(schema),
    ),
    _codec(
        pa.Buffer,
        bytes,
        lambda buffer: blob_of(memoryview(buffer).cast("B")),
        lambda data: pa.py_buffer(content_of(data)),
    ),
]
