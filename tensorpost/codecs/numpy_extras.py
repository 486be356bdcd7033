"""numpy's memory maps and business-day calendars."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorpost.codecs.parts import as_numpy
from tensorpost.codecs.simple import exactly, fallback, list_of, small_fallback, wrapper
from tensorpost.wire.scans import charge


def _memmap(data: Any) -> Any:
    """A map of no file, as its `copy()` is. With `arrays=` it is what any array would be."""
    return data if hasattr(data, "data_ptr") else as_numpy(data).view(np.memmap)


def _calendar_data(calendar: np.busdaycalendar) -> Any:
    return [calendar.weekmask.tolist(), calendar.holidays.view(np.int64).tolist()]


def _calendar(data: Any) -> np.busdaycalendar:
    weekmask, days = exactly(list, data)
    charge(exactly(list, days))
    return np.busdaycalendar(list_of(bool, weekmask), np.array(list_of(int, days), "M8[D]"))


DECOMPOSERS = [
    wrapper(small_fallback("numpy", np.memmap, np.asarray, _memmap)),
    fallback("numpy", np.busdaycalendar, _calendar_data, _calendar),
]
