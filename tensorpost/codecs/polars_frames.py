"""polars' frames, series, schemas and dtypes. Each travels as an uncompressed Arrow IPC stream."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import polars as pl

from tensorpost.buffers.memory import Bytes
from tensorpost.codecs.arrow_ipc import MAX_DICTIONARY_READS, check_stream
from tensorpost.codecs.parts import content_of
from tensorpost.codecs.simple import Simple, check, checked_by_sender, exactly, fallback
from tensorpost.errors import DecodeError, EncodeError

_FREE_NULLS = 1 << 21


def _check(stream: Bytes) -> None:
    # Nulls take no room in a stream but do in polars, which aborts when memory runs out.
    most = _FREE_NULLS + 256 * len(stream)
    check(check_stream(stream) <= most, "it is almost all columns of the Null type")


def _write(frame: pl.DataFrame) -> bytes:
    if any(dtype == pl.Object for dtype in frame.dtypes):
        raise EncodeError("a column of Python objects cannot travel in it; send column.to_list()")
    if frame.width and frame.n_chunks() > MAX_DICTIONARY_READS:
        frame = frame.rechunk()
    file = io.BytesIO()
    frame.write_ipc_stream(file, compression="uncompressed", compat_level=pl.CompatLevel.newest())
    stream = file.getvalue()
    with checked_by_sender("cast that column to another type"):
        _check(stream)
    return stream


def _read(data: Any) -> pl.DataFrame:
    stream = content_of(data)
    _check(stream)
    try:
        return pl.read_ipc_stream(io.BytesIO(stream))
    except pl.exceptions.PanicException:  # which is not an `Exception`
        raise DecodeError("its Arrow stream is not valid") from None


def _column(frame: pl.DataFrame) -> pl.Series:
    check(frame.width == 1, "its Arrow stream holds something else")
    return frame.to_series()


def _as_frame(
    cls: type, to_frame: Callable[[Any], pl.DataFrame], build: Callable[[pl.DataFrame], Any]
) -> Simple:
    return fallback(
        "polars", cls, lambda v: _write(to_frame(v)), lambda d: exactly(cls, build(_read(d)))
    )


_DTYPES = [c for c in vars(pl).values() if isinstance(c, type) and issubclass(c, pl.DataType)]

DECOMPOSERS = [
    _as_frame(pl.DataFrame, lambda frame: frame, lambda frame: frame),
    _as_frame(pl.Series, pl.Series.to_frame, _column),
    _as_frame(pl.Schema, lambda schema: pl.DataFrame(schema=schema), lambda frame: frame.schema),
    *(
        _as_frame(cls, lambda d: pl.Series(dtype=d).to_frame(), lambda f: _column(f).dtype)
        for cls in dict.fromkeys(_DTYPES)
    ),
]
