"""Dates, times and zones."""

from __future__ import annotations

import datetime as dt
import zoneinfo
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from tensorpost.buffers.cursor import datetimes_of
from tensorpost.codecs.codec import Codec, Fields
from tensorpost.errors import DecodeError, EncodeError, printable
from tensorpost.registry.shapes import Instance, Int, OneOf
from tensorpost.wire.columns import Column, Columns, rows_of

T = TypeVar("T")

ZONE = OneOf(None, dt.timezone, zoneinfo.ZoneInfo, Instance(dt.tzinfo))
FOLD = Int(0, 1)

_DATE = "year", "month", "day"
_TIME = "hour", "minute", "second", "microsecond"

_ZONE_ARGUMENTS = vars(dt.timezone)["__getinitargs__"]

zone_keys = cache(zoneinfo.available_timezones)


class _Clock(Codec[T]):
    """The codec of `time` or `datetime`: the constructor's integers, the zone and the fold."""

    def __init__(self, cls: type[T], names: tuple[str, ...]) -> None:
        make: Callable[..., T] = cls

        def recompose(fields: list[int], zone: dt.tzinfo | None, fold: int) -> T:
            return make(*fields, zone, fold=1) if fold else make(*fields, zone)  # keywords are slow

        shape, fields = [[int] * len(names), ZONE, FOLD], Fields(Fields(*names), "tzinfo", "fold")
        super().__init__("datetime", cls, shape, fields, recompose)

    def _recompose_many(self, columns: list[Column]) -> list[T] | None:
        """Without folds, the columns are just the constructor's arguments."""
        column = columns[0]
        if not isinstance(column, Columns) or not self._shape.fits_all(column):
            return None
        fields, zones, folds = column.columns
        if not isinstance(fields, Columns) or any(rows_of(folds)):
            return None
        numbers = [*map(rows_of, fields.columns)]
        if self._cls is dt.datetime:  # its constructor spends most of its time on its arguments
            return datetimes_of(numbers, rows_of(zones))  # type: ignore[return-value]
        return list(map(self._cls, *numbers, rows_of(zones)))


def _zone_key(zone: zoneinfo.ZoneInfo) -> str:
    if zone.key not in zone_keys():
        raise EncodeError("this zone is not in the time zone database; use a datetime.timezone")
    return zone.key


def known_zone(key: str) -> str:
    """Check a zone's key against the database's list, as any other could open some other file."""
    if key not in zone_keys():
        raise DecodeError(f"the time zone {printable(key, 60)!r} is unknown: pip install tzdata")
    return key


DECOMPOSERS = [
    Codec("datetime", dt.date, [int] * 3, Fields(*_DATE), dt.date),
    Codec(
        "datetime", dt.timedelta, [int] * 3, Fields("days", "seconds", "microseconds"), dt.timedelta
    ),
    _Clock(dt.time, _TIME),
    _Clock(dt.datetime, _DATE + _TIME),
    Codec(
        "datetime",
        dt.timezone,
        OneOf([Instance(dt.timedelta), Instance(str)], [Instance(dt.timedelta)]),
        lambda zone: list(_ZONE_ARGUMENTS(zone)),  # the offset, and the name if one was given
        lambda data: dt.timezone(*data),
    ),
    Codec(
        "zoneinfo",
        zoneinfo.ZoneInfo,
        str,
        _zone_key,
        lambda key: zoneinfo.ZoneInfo(known_zone(key)),
    ),
]
