"""numpy's memory maps and business-day calendars."""

from __future__ import annotations

import numpy as np

from tensorpost.codecs.codec import Codec
from tensorpost.codecs.parts import ARRAY, Part
from tensorpost.registry.shapes import ListOf


def _memmap(data: Part) -> Part:
    """Return a map of no file, as its `copy()` is. With `arrays=`, it is like any other array."""
    return data.view(np.memmap) if isinstance(data, np.ndarray) else data


def _calendar_data(calendar: np.busdaycalendar) -> object:
    return [calendar.weekmask.tolist(), calendar.holidays.view(np.int64).tolist()]


def _calendar(weekmask: list[bool], days: list[int]) -> np.busdaycalendar:
    return np.busdaycalendar(weekmask, np.array(days, "M8[D]"))


DECOMPOSERS = [
    Codec[Part]("tensorpost.numpy", np.memmap, ARRAY, np.asarray, _memmap, exact=False),
    Codec(
        "tensorpost.numpy", np.busdaycalendar, [[bool] * 7, ListOf(int)], _calendar_data, _calendar
    ),
]
