"""pandas' pickled scalars, offsets and dtypes, from release 1.0 on."""

from __future__ import annotations

import importlib
import re
from functools import partial

from tensorpost.checkpoint.foreign.nodes import Reduction, Typed, typed
from tensorpost.checkpoint.foreign.records import Call, exactly, fields, sequence, text
from tensorpost.checkpoint.foreign.reductions.numpy_arrays import number

_UNITS = {7: "s", 8: "ms", 9: "us", 10: "ns"}  # by numpy's codes
NULLABLE = [f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)]
NULLABLE += ["Float32", "Float64", "Boolean"]

# By the names of the arguments that follow `n` and `normalize`, the offsets that take them.
_OFFSETS = {
    (): "Day Hour Minute Second Milli Micro Nano MonthBegin MonthEnd BusinessMonthBegin "
    "BusinessMonthEnd",
    ("method",): "Easter",
    ("offset",): "BusinessDay",
    ("weekday",): "Week LastWeekOfMonth",
    ("week", "weekday"): "WeekOfMonth",
    ("day_of_month",): "SemiMonthBegin SemiMonthEnd",
    ("month",): "YearBegin YearEnd BYearBegin BYearEnd",
    ("startingMonth",): "QuarterBegin QuarterEnd BQuarterBegin BQuarterEnd HalfYearBegin "
    "HalfYearEnd BHalfYearBegin BHalfYearEnd",
    ("start", "end", "offset"): "BusinessHour",
    ("weekmask", "holidays", "calendar", "start", "end", "offset"): "CustomBusinessHour",
    ("weekday", "startingMonth", "variation"): "FY5253",
    ("weekday", "startingMonth", "qtr_with_extra_week", "variation"): "FY5253Quarter",
    ("weekmask", "holidays", "calendar", "offset"): "CustomBusinessDay CustomBusinessMonthBegin "
    "CustomBusinessMonthEnd",
}
# pandas 2.2 renamed these frequencies of periods.
_RENAMED_FREQUENCIES = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}


def pandas(name: str, data: object) -> Typed:
    """A node of one of pandas' types."""
    return typed(f"tensorpost.pandas.{name}", data)


def zone(part: object) -> object:
    """A time zone. Those of pytz and dateutil become `[library, key or seconds]`."""
    match part:
        case Call("pytz._p", (key, *_)):
            return ["pytz", key]
        case Call("pytz._UTC"):
            return ["pytz", "UTC"]
        case Call("pytz.FixedOffset", (int(minutes),)):
            return ["pytz", 60 * minutes]
        case Call("dateutil.tzutc"):
            return ["dateutil", None]
        case Call("dateutil.tzoffset"):
            state = fields(part.state)
            days, seconds, _ = (exactly(int, n) for n in exactly(Call, state["_offset"]).arguments)
            return ["dateutil", 86400 * days + seconds, state["_name"]]
        case Call("dateutil.tzfile"):
            return ["dateutil", text(fields(part.state)["_filename"]).rpartition("zoneinfo/")[2]]
    return part


def _timestamp(call: Call) -> object:
    ticks, _, where, *unit = call.arguments
    name = _UNITS[exactly(int, unit[0])] if unit else "ns"
    return pandas("Timestamp", [number(ticks), name, zone(where), None])  # the ticks imply its fold


def _timedelta(call: Call) -> object:
    ticks, *unit = call.arguments
    return pandas("Timedelta", [number(ticks), _UNITS[exactly(int, unit[0])] if unit else "ns"])


def _offset(name: str, settings: tuple[str, ...], call: Call) -> object:
    n, normalize, *values = call.arguments
    given = dict(zip(settings, values, strict=False))
    given.pop("calendar", None)  # it is made again from the week's mask and the holidays
    return pandas(name, [number(n), normalize, given])


def _date_offset(call: Call) -> object:
    state = {key: value for key, value in fields(call.state).items() if not key.startswith("_")}
    return pandas("DateOffset", [state.pop("n"), state.pop("normalize"), state])


def _period_dtype(call: Call) -> object:
    """Since pandas 2.1 its pickle has the frequency only as text, which pandas must parse."""
    if call.state is not None:
        return pandas("PeriodDtype", fields(call.state)["freq"])
    if type(call.arguments[0]) is Call:
        return pandas("PeriodDtype", call.arguments[0])
    found = re.fullmatch(r"period\[(\d{0,9})([A-Za-z]{1,3})(-[A-Z]{3})?\]", text(*call.arguments))
    if found is None:
        raise ValueError("its frequency is not known")
    try:
        period_dtype = importlib.import_module("pandas").PeriodDtype
    except ImportError:
        raise ValueError("it needs pandas: pip install pandas") from None
    try:
        return period_dtype(found[0])
    except (TypeError, ValueError):
        return period_dtype(f"{found[1]}{_RENAMED_FREQUENCIES[found[2]]}{found[3] or ''}")


def _zoned_dtype(call: Call) -> object:
    state = fields(call.state)
    return pandas("DatetimeTZDtype", [state["unit"], zone(state["tz"])])


def _string_dtype(call: Call) -> object:
    storage, *missing = call.arguments or [fields(call.state).get("storage", "python")]
    is_nan = storage == "pyarrow_numpy" or (bool(missing) and type(missing[0]) is float)
    return pandas("StringDtype", [text(storage).removesuffix("_numpy"), is_nan])


def _from_state(name: str, *keys: str) -> Reduction:
    return lambda call: pandas(name, [fields(call.state).get(key) for key in keys])


def _period(call: Call) -> object:
    _, frequency, ordinal = call.arguments
    return pandas("Period", [number(ordinal), frequency])


REDUCTIONS: dict[str, Reduction] = {
    "pandas._unpickle_timestamp": _timestamp,
    "pandas.Timestamp": _timestamp,
    "pandas._timedelta_unpickle": _timedelta,
    "pandas.Timedelta": _timedelta,
    "pandas._nat_unpickle": lambda _: pandas("NaTType", None),
    "pandas.__nat_unpickle": lambda _: pandas("NaTType", None),
    "pandas.Period": _period,
    "pandas.Interval": lambda call: pandas("Interval", list(sequence(call.arguments))),
    "pandas.DateOffset": _date_offset,
    **{
        f"pandas.{name}": partial(_offset, name, settings)
        for settings, names in _OFFSETS.items()
        for name in names.split()
    },
    "pandas.CategoricalDtype": _from_state("CategoricalDtype", "categories", "ordered"),
    "pandas.IntervalDtype": _from_state("IntervalDtype", "subtype", "closed"),
    "pandas.SparseDtype": _from_state("SparseDtype", "_dtype", "_fill_value"),
    "pandas.ArrowDtype": lambda call: pandas("ArrowDtype", fields(call.state)["pyarrow_dtype"]),
    "pandas.DatetimeTZDtype": _zoned_dtype,
    "pandas.PeriodDtype": _period_dtype,
    "pandas.StringDtype": _string_dtype,
    **{
        f"pandas.{name}Dtype": lambda call: pandas(str(call.key).removeprefix("pandas."), None)
        for name in NULLABLE
    },
}
