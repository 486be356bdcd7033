"""pandas' scalars and date offsets, and the time zones that it takes from other libraries."""

from __future__ import annotations

import datetime as dt
from typing import Any

import numpy as np
import pandas as pd

from tensorpost.codecs.simple import (
    Simple,
    check,
    checked_by_sender,
    exactly,
    one_of,
    small_fallback,
)
from tensorpost.codecs.times import known_zone, zone_keys
from tensorpost.errors import EncodeError
from tensorpost.wire.scans import charge

_OFFSETS = {
    cls: None
    for name, cls in vars(pd.offsets).items()
    if isinstance(cls, type) and issubclass(cls, pd.offsets.BaseOffset) and name[0] != "_"
}
_SETTINGS = (
    *(type(None), bool, int, float, str, dt.time, dt.timedelta, pd.Timedelta),
    *(np.int64, np.datetime64, np.busdaycalendar),
)


def unit_of(data: Any) -> Any:
    """The resolution of a time: a str, which numpy's types want as a literal."""
    check(exactly(str, data) in ("s", "ms", "us", "ns"), "its unit is unknown")
    return str(data)


def zone_data(zone: Any) -> Any:
    """A zone of the standard library as it is, and any other as `[library, key or seconds]`."""
    library, kind = type(zone).__module__.partition(".")[0], type(zone).__name__
    if library == "pytz":
        return ["pytz", zone.zone or int(zone.utcoffset(None).total_seconds())]
    if library != "dateutil":
        return zone
    if kind == "tzutc":
        return ["dateutil", None]
    if kind == "tzoffset":
        return ["dateutil", int(zone.utcoffset(None).total_seconds()), zone.tzname(None)]
    key = getattr(zone, "_filename", "").rpartition("zoneinfo/")[2]
    if key not in zone_keys():
        raise EncodeError("its zone is this machine's own; call tz_convert with a zone's name")
    return ["dateutil", key]


def zone_from(data: Any) -> Any:
    """The zone again. No file is opened but those of the time zone database."""
    if type(data) is not list:
        check(data is None or isinstance(data, dt.tzinfo), "its zone is not valid")
        return data
    library, key = data[0], one_of((str, int, type(None)), data[1])
    if library == "pytz":
        import pytz

        return pytz.timezone(key) if type(key) is str else pytz.FixedOffset(key // 60)
    check(library == "dateutil", "its zone is not valid")
    from dateutil import tz

    if type(key) is int:
        return tz.tzoffset(one_of((str, type(None)), data[2]), key)
    return tz.tzutc() if key is None else tz.gettz(known_zone(key))


def offset_from(data: Any) -> Any:
    """A part that must be a frequency."""
    return one_of(_OFFSETS, data)


def _timestamp_data(stamp: Any) -> Any:
    return [int(stamp.asm8.view(np.int64)), stamp.unit, zone_data(stamp.tzinfo), stamp.fold]


def _timestamp(data: Any) -> Any:
    ticks, unit, zone, fold = exactly(list, data)
    stamp = pd.Timestamp(np.datetime64(exactly(int, ticks), unit_of(unit)))
    if zone is not None:
        stamp = stamp.tz_localize("UTC").tz_convert(zone_from(zone))
    return exactly(
        pd.Timestamp, stamp if stamp.fold == fold else stamp.replace(fold=exactly(int, fold))
    )


def _timedelta(data: Any) -> Any:
    ticks, unit = exactly(list, data)
    return exactly(pd.Timedelta, pd.Timedelta(np.timedelta64(exactly(int, ticks), unit_of(unit))))


def _period(data: Any) -> Any:
    ordinal, freq = exactly(list, data)
    return exactly(pd.Period, pd.Period(ordinal=exactly(int, ordinal), freq=offset_from(freq)))


def _interval(data: Any) -> Any:
    left, right, closed = exactly(list, data)
    ends = int, float, np.number, pd.Timestamp, pd.Timedelta
    check(isinstance(left, ends) and isinstance(right, ends), "its ends are not numbers or times")
    return pd.Interval(left, right, exactly(str, closed))


def _offset(cls: Any) -> Simple:
    def decompose(offset: Any) -> Any:
        data = [int(offset.n), bool(offset.normalize), offset.kwds]
        with checked_by_sender("send its n and its kwds"):
            recompose(data)
        return data

    def recompose(data: Any) -> Any:
        n, normalize, settings = exactly(list, data)
        for setting in exactly(dict, settings).values():
            parts = setting if type(setting) in (tuple, list) else (setting,)
            charge(setting.holidays if type(setting) is np.busdaycalendar else parts)
            for part in parts:
                one_of(_SETTINGS, part)
        return cls(exactly(int, n), exactly(bool, normalize), **settings)

    return small_fallback("pandas", cls, decompose, recompose)


DECOMPOSERS = [
    small_fallback("pandas", type(pd.NA), lambda _: None, lambda _: pd.NA),
    small_fallback("pandas", type(pd.NaT), lambda _: None, lambda _: pd.NaT),
    small_fallback("pandas", pd.Timestamp, _timestamp_data, _timestamp),
    small_fallback(
        "pandas", pd.Timedelta, lambda t: [int(t.asm8.view(np.int64)), t.unit], _timedelta
    ),
    small_fallback("pandas", pd.Period, lambda period: [period.ordinal, period.freq], _period),
    small_fallback("pandas", pd.Interval, lambda i: [i.left, i.right, i.closed], _interval),
    *map(_offset, _OFFSETS),
]
