"""Finding the arrays of a target that share memory, in time linear in their size."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorpost.arrays.leaves import Leaf

_EXACT_WORK: Any = 100_000
_PAIRWISE = 16  # more arrays than this in one range of addresses are painted on a map
_MOST_REPORTED = 16


class _Span(NamedTuple):
    device: str
    start: int
    stop: int
    label: Any
    addresses: np.ndarray[Any, Any]


def find_overlaps(arrays: list[tuple[Any, Leaf]]) -> Iterator[tuple[Any, Any]]:
    """The labels of arrays that overlap another, or themselves."""
    spans = []
    for label, leaf in arrays:
        device, addresses = leaf.footprint()
        axes = list(zip(addresses.strides, addresses.shape, strict=True))
        reach = addresses.itemsize
        for stride, size in sorted((abs(stride), size) for stride, size in axes if size > 1):
            if stride < reach:
                yield label, label
                break
            reach += stride * (size - 1)
        else:
            start = addresses.ctypes.data + sum(
                min(0, stride) * (size - 1) for stride, size in axes
            )
            spans.append(_Span(device, start, start + reach, label, addresses))
    spans.sort(key=lambda span: span[:2])
    first = stop = 0
    for position, span in enumerate(spans):
        if span.device != spans[first].device or span.start >= stop:
            yield from _among(spans[first:position], stop)
            first, stop = position, 0
        stop = max(stop, span.stop)
    yield from _among(spans[first:], stop)


def _among(spans: list[_Span], stop: int) -> Iterator[tuple[Any, Any]]:
    suspects = _painted_over(spans, stop) if len(spans) > _PAIRWISE else range(1, len(spans))
    for position, _ in zip(suspects, range(_MOST_REPORTED), strict=False):
        span = spans[position]
        for other in spans[:position]:
            if np.may_share_memory(other.addresses, span.addresses, _EXACT_WORK):
                yield span.label, other.label
                break


def _painted_over(spans: list[_Span], stop: int) -> Iterator[int]:
    """The position of each array that takes an address which an earlier one took."""
    start = spans[0].start
    unit = math.gcd(
        *(n for s in spans for n in (s.start - start, s.addresses.itemsize, *s.addresses.strides))
    )
    taken = np.zeros((stop - start) // unit, bool)
    for position, span in enumerate(spans):
        shape = (*span.addresses.shape, span.addresses.itemsize // unit)
        strides = (*(abs(stride) // unit for stride in span.addresses.strides), 1)
        own: Any = np.ndarray(shape, bool, taken, (span.start - start) // unit, strides)
        if own.any():
            yield position
        own[...] = True
