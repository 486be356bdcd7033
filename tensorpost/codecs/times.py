"""Dates, times and zones."""

from __future__ import annotations

import datetime as dt
import zoneinfo
from functools import cache
from typing import Any

from tensorpost.codecs.simple import Simple, exactly, list_of
from tensorpost.errors import DecodeError, EncodeError, printable

_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond")
zone_keys = cache(zoneinfo.available_timezones)


def _counted(cls: type, fields: tuple[str, ...]) -> Simple:
    return Simple(
        cls,
        f"datetime.{cls.__name__}",
        lambda value: [getattr(value, field) for field in fields],
        lambda data: cls(*list_of(int, data)),
    )


def _zoned(cls: type, fields: tuple[str, ...]) -> Simple:
    return Simple(
        cls,
        f"datetime.{cls.__name__}",
        lambda value: [[getattr(value, field) for field in fields], value.tzinfo, value.fold],
        lambda data: cls(*list_of(int, data[0]), tzinfo=data[1], fold=exactly(int, data[2])),
    )


def _zone_key(zone: zoneinfo.ZoneInfo) -> str:
    if zone.key not in zone_keys():
        raise EncodeError("this zone is not in the time zone database; use a datetime.timezone")
    return zone.key


def known_zone(key: Any) -> str:
    """A zone's key would open any file under the search path, so it may only come from a list."""
    if exactly(str, key) not in zone_keys():
        raise DecodeError(f"the time zone {printable(key, 60)!r} is unknown: pip install tzdata")
    return str(key)


DECOMPOSERS = [
    _counted(dt.date, _DATE),
    _counted(dt.timedelta, ("days", "seconds", "microseconds")),
    _zoned(dt.time, _TIME),
    _zoned(dt.datetime, _DATE + _TIME),
    Simple(
        dt.timezone,
        "datetime.timezone",
        lambda zone: list(zone.__getinitargs__()),  # the offset, and the name if one was given
        lambda data: dt.timezone(*exactly(list, data)),
    ),
    Simple(
        zoneinfo.ZoneInfo,
        "zoneinfo.ZoneInfo",
        _zone_key,
        lambda key: zoneinfo.ZoneInfo(known_zone(key)),
    ),
]
