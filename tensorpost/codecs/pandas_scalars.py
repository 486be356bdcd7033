"""pandas' scalars and date offsets, and the time zones that it takes from other libraries."""

from __future__ import annotations

import datetime as dt

import numpy as np
import pandas as pd

from tensorpost.codecs.codec import Codec, Fields, check, constant, version_of
from tensorpost.codecs.times import FOLD, ZONE, known_zone, zone_keys
from tensorpost.errors import EncodeError
from tensorpost.registry.shapes import BigInt, Choice, DictOf, Int, ListOf, OneOf, TupleOf
from tensorpost.wire.budget import OBJECT_COST, spend

PANDAS = "tensorpost.pandas"
VERSION = version_of(pd, (2, 0))

_OFFSETS = {
    cls: None
    for name, cls in vars(pd.offsets).items()
    if isinstance(cls, type) and issubclass(cls, pd.offsets.BaseOffset) and name[0] != "_"
}
_RESOLUTIONS = {"s": 7, "ms": 8, "us": 9, "ns": 10}  # numpy's numbers for these units

OFFSET = OneOf(*_OFFSETS)
UNIT = Choice(*_RESOLUTIONS)
CLOSED = Choice("right", "left", "both", "neither")
NUMBER = OneOf(BigInt(4096), float, *{np.dtype(code).type for code in "bBhHiIlLqQefdg"})
# A zone of the standard library travels as it is, and any other as `[library, key or seconds]`.
ANY_ZONE = OneOf(
    ZONE,
    [Choice("pytz", "dateutil"), OneOf(str, int, None)],
    [Choice("dateutil"), int, OneOf(str, None)],
)

_TICKS = Int(1 - (1 << 63), (1 << 63) - 1)  # the least int64 is NaT, which has a type of its own
_FOLD = OneOf(FOLD, None)  # a pickle has none, and then the ticks and the zone decide
_END = OneOf(NUMBER, pd.Timestamp, pd.Timedelta)
_SETTING = OneOf(
    *(None, bool, NUMBER, str, dt.time, dt.timedelta, pd.Timedelta),
    *(np.datetime64, np.busdaycalendar),
)

ZoneData = dt.tzinfo | list[str | int | None] | None


def zone_data(zone: dt.tzinfo | None) -> ZoneData:
    """Return what travels for a time zone."""
    library, kind = type(zone).__module__.partition(".")[0], type(zone).__name__
    if zone is None or library not in ("pytz", "dateutil"):
        return zone
    if kind == "tzutc":
        return ["dateutil", None]
    key = getattr(zone, "zone", None) or getattr(zone, "_filename", "").rpartition("zoneinfo/")[2]
    if key in zone_keys() or (key and library == "pytz"):
        return [library, key]
    offset = zone.utcoffset(None) if library == "pytz" or kind == "tzoffset" else None
    if offset is None:
        raise EncodeError("its zone is this machine's own; call tz_convert with a zone's name")
    seconds = int(offset.total_seconds())
    return ["pytz", seconds] if library == "pytz" else ["dateutil", seconds, zone.tzname(None)]


def zone_from(data: ZoneData) -> dt.tzinfo | None:
    """Return the zone again. No file is opened but those of the time zone database."""
    if not isinstance(data, list):
        return data
    library, key = data[:2]
    zone: dt.tzinfo
    if library == "pytz":
        import pytz

        zone = pytz.FixedOffset(key // 60) if isinstance(key, int) else pytz.timezone(key)
        return zone
    from dateutil import tz

    if isinstance(key, int):
        zone = tz.tzoffset(data[2], key)
    else:
        zone = tz.tzutc() if key is None else tz.gettz(known_zone(key))
    return zone


def _timestamp_data(stamp: pd.Timestamp) -> object:
    zone = stamp.tzinfo
    return [stamp._value, stamp.unit, None if zone is None else zone_data(zone), stamp.fold]


def _timestamp(ticks: int, unit: str, zone: ZoneData, fold: int | None) -> pd.Timestamp:
    stamp = pd.Timestamp._from_value_and_reso(ticks, _RESOLUTIONS[unit], zone_from(zone))
    return stamp if fold is None or stamp.fold == fold else stamp.replace(fold=fold)


def _period(ordinal: int, freq: pd.offsets.BaseOffset) -> pd.Period:
    return pd.Period(ordinal=ordinal, freq=freq)


def _offset(cls: type[pd.offsets.BaseOffset]) -> Codec[pd.offsets.BaseOffset]:
    def recompose(n: int, normalize: bool, settings: dict[str, object]) -> pd.offsets.BaseOffset:
        for setting in settings.values():
            if isinstance(setting, np.busdaycalendar):  # pandas makes a tuple of its holidays
                spend(OBJECT_COST * len(setting.holidays))
        offset = cls(n, normalize, **settings)
        check(type(offset) is cls, "its settings are those of another offset")
        return offset

    return Codec(
        PANDAS,
        cls,
        [int, bool, DictOf(str, OneOf(_SETTING, TupleOf(_SETTING), ListOf(_SETTING)))],
        lambda offset: [int(offset.n), bool(offset.normalize), offset.kwds],
        recompose,
        check=recompose,
        advice="send its n and its kwds",
    )


DECOMPOSERS = [
    constant(PANDAS, pd.NA),
    constant(PANDAS, pd.NaT),
    Codec(PANDAS, pd.Timestamp, [_TICKS, UNIT, ANY_ZONE, _FOLD], _timestamp_data, _timestamp),
    Codec(
        PANDAS,
        pd.Timedelta,
        [_TICKS, UNIT],
        Fields("_value", "unit"),
        lambda ticks, unit: pd.Timedelta._from_value_and_reso(ticks, _RESOLUTIONS[unit]),
    ),
    Codec(PANDAS, pd.Period, [_TICKS, OFFSET], Fields("ordinal", "freq"), _period),
    Codec(
        PANDAS,
        pd.Interval,
        [_END, _END, CLOSED],
        Fields("left", "right", "closed"),
        pd.Interval,
        advice="send its left and its right",
    ),
    *map(_offset, _OFFSETS),
]
