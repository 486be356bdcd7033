"""polars' frames, series, schemas and dtypes. Each travels as an uncompressed Arrow IPC stream."""

from __future__ import annotations

import io
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

import polars as pl

from tensorpost.codecs.arrow_ipc import check_stream
from tensorpost.codecs.codec import Codec, check, version_of
from tensorpost.codecs.polars_streams import compacted, count_enums, has_decimals
from tensorpost.errors import DecodeError, EncodeError
from tensorpost.registry.shapes import ListOf, OneOf
from tensorpost.wire.budget import reserve

T = TypeVar("T")

_POLARS = "tensorpost.polars"
_VERSION = version_of(pl, (0, 20))
# At the oldest level polars writes text in plain buffers, and so without the rest of a parent's.
_OPTIONS = {"compat_level": pl.CompatLevel.oldest()} if hasattr(pl, "CompatLevel") else {}
_DTYPES: dict[type[pl.DataType], None] = {
    c: None for c in vars(pl).values() if isinstance(c, type) and issubclass(c, pl.DataType)
}
# Without nulls, a column of one of these types is written with nothing but its rows.
_PLAIN = {cls for cls in _DTYPES if cls.is_numeric() or cls.is_temporal()} | {pl.Utf8, pl.Binary}
_MOST_NULLS = 1 << 26
_WITH_PARAMETERS = {pl.Datetime, pl.Duration, pl.Decimal}
_SIMPLE = _PLAIN - _WITH_PARAMETERS | {pl.Boolean, pl.Null}


def _write(frame: pl.DataFrame) -> bytes:
    is_plain = True
    for column in frame.get_columns():
        kind = type(column.dtype)
        if kind is pl.Object:
            raise EncodeError("a column of Python objects cannot travel; send column.to_list()")
        is_plain = is_plain and kind in _PLAIN and not column.null_count()
    file = io.BytesIO()
    # In one batch, each dictionary is written once.
    (frame if is_plain else frame.rechunk()).write_ipc_stream(file, **_OPTIONS)
    stream = file.getvalue()
    if _VERSION < (1, 0) and "Enum" in str(frame.dtypes) and not count_enums(stream):
        raise EncodeError("this polars writes an Enum as a Categorical; upgrade it to 0.20.31")
    return stream if is_plain else compacted(stream)


def _check(stream: bytes | None) -> None:
    if stream is not None:
        # Nulls take no room in a stream but do in polars, which aborts when memory runs out.
        nulls = max(0, check_stream(stream) - 8 * len(stream))
        check(nulls <= _MOST_NULLS + 256 * len(stream), "it is almost all columns of the Null type")
        reserve(nulls // 8)
        if _VERSION < (1, 0):
            problem = "this polars would read its decimals as floats, and 1.0 or later is needed"
            check(not has_decimals(stream), problem)


def _read(stream: bytes) -> pl.DataFrame:
    try:
        frame = pl.read_ipc_stream(io.BytesIO(stream))
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # which is not an `Exception`
            raise
        raise DecodeError("its Arrow stream is not valid") from None
    # Releases of polars mark an enum in different ways, and take the others' for categoricals.
    if enums := count_enums(stream):
        problem = (
            "its enums come from another release of polars; use that one, or send them as text"
        )
        check(str(frame.dtypes).count("Enum") >= enums, problem)
    return frame


def _column(stream: bytes) -> pl.Series:
    frame = _read(stream)
    check(frame.width == 1, "its Arrow stream holds something else")
    return frame.to_series()


def _codec(
    cls: type[T], shape: object, decompose: Callable[[T], object], recompose: Callable[..., T]
) -> Codec[T]:
    advice = "cast that column to another type"
    return Codec(_POLARS, cls, shape, decompose, recompose, check=_check, advice=advice)


def _dtype(cls: type[pl.DataType]) -> Codec[pl.DataType]:
    """A dtype travels as an empty column, or as nil if its class says all about it."""

    def decompose(dtype: pl.DataType) -> bytes | None:
        return None if cls in _SIMPLE else _write(pl.Series(dtype=dtype).to_frame())

    def recompose(stream: bytes | None) -> pl.DataType:
        dtype = cls() if stream is None else _column(stream).dtype
        check(type(dtype) is cls, "its Arrow stream holds something else")
        return dtype

    codec = _codec(cls, OneOf(None, bytes) if cls in _SIMPLE else bytes, decompose, recompose)
    if cls is pl.Utf8:  # the first releases of 0.20 have only this name for it
        codec.aliases = [f"{_POLARS}.Utf8", f"{_POLARS}.String"]
    return codec


def _schema(data: tuple[list[str], list[pl.DataType]] | bytes) -> pl.Schema:
    if isinstance(data, bytes):
        _check(data)
        return _read(data).schema
    schema = OrderedDict.__new__(pl.Schema)
    for name, dtype in zip(*data, strict=True):
        OrderedDict.__setitem__(schema, name, dtype)  # its own method would parse the dtype again
    return schema


DECOMPOSERS = [
    _codec(pl.DataFrame, bytes, _write, _read),
    _codec(pl.Series, bytes, lambda series: _write(series.to_frame()), _column),
    *map(_dtype, _DTYPES),
]
if hasattr(pl, "Schema"):  # before polars 1.0, a schema is an OrderedDict
    # A type that has no parameters may be there as its class. Stored messages may have a stream.
    _COLUMNS = OneOf([ListOf(str), ListOf(OneOf(*_DTYPES, type(pl.DataType)))], bytes)
    DECOMPOSERS.append(
        Codec(_POLARS, pl.Schema, _COLUMNS, lambda s: [list(s), list(s.values())], _schema)
    )
