"""Dates, times and zones."""

from __future__ import annotations

import datetime as dt
import zoneinfo
from functools import cache

from tensorpost.codecs.codec import Codec, Fields
from tensorpost.errors import DecodeError, EncodeError, printable
from tensorpost.registry.shapes import Instance, Int, OneOf

ZONE = OneOf(None, dt.timezone, zoneinfo.ZoneInfo, Instance(dt.tzinfo))
FOLD = Int(0, 1)

_DATE = "year", "month", "day"
_TIME = "hour", "minute", "second", "microsecond"

zone_keys = cache(zoneinfo.available_timezones)


def _datetime(fields: list[int], zone: dt.tzinfo | None, fold: int) -> dt.datetime:
    year, month, day, hour, minute, second, microsecond = fields
    value = dt.datetime(year, month, day, hour, minute, second, microsecond, zone)
    return value.replace(fold=1) if fold else value  # keywords are slow, and folds are rare


def _time(fields: list[int], zone: dt.tzinfo | None, fold: int) -> dt.time:
    hour, minute, second, microsecond = fields
    value = dt.time(hour, minute, second, microsecond, zone)
    return value.replace(fold=1) if fold else value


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
        "datetime",
        dt.timedelta,
        [int] * 3,
        Fields("days", "seconds", "microseconds"),
        dt.timedelta
    ),
    Codec("datetime", dt.time, [[int] * 4, ZONE, FOLD], Fields(Fields(*_TIME), "tzinfo", "fold"), _time),
    Codec("datetime", dt.datetime, [[int] * 7, ZONE, FOLD], Fields(Fields(*_DATE, *_TIME), "tzinfo", "fold"), _datetime),
    Codec(
        "datetime",
        dt.timezone,
        OneOf([Instance(dt.timedelta), Instance(str)], [Instance(dt.timedelta)]),
        lambda zone: list(zone.__getinitargs__()),  # the offset, and the name if one was given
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
