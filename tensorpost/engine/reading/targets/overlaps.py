"""Finding the arrays of a target that share memory, in time linear in their size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.numpy_memory import Array

Label = TypeVar("Label")

_EXACT_WORK = 100_000
_PAIRWISE = 16  # more arrays than this in one range of addresses are painted on a map
_MOST_REPORTED = 16


class _Span(NamedTuple):
    device: str
    start: int
    stop: int
    position: int
    addresses: Array


def find_overlaps(arrays: Sequence[tuple[Label, Leaf]]) -> Iterator[tuple[Label, Label]]:
    """Yield the labels of arrays that overlap another, or themselves."""
    spans = []
    for position, (label, leaf) in enumerate(arrays):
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
            spans.append(_Span(device, start, start + reach, position, addresses))
    for one, other in _overlapping(sorted(spans, key=lambda span: span[:2])):
        yield arrays[one][0], arrays[other][0]


def _overlapping(spans: list[_Span]) -> Iterator[tuple[int, int]]:
    """Only arrays whose ranges of addresses touch each other are compared."""
    first = stop = 0
    for position, span in enumerate(spans):
        if span.device != spans[first].device or span.start >= stop:
            yield from _among(spans[first:position], stop)
            first, stop = position, 0
        stop = max(stop, span.stop)
    yield from _among(spans[first:], stop)


def _among(spans: list[_Span], stop: int) -> Iterator[tuple[int, int]]:
    suspects = _painted_over(spans, stop) if len(spans) > _PAIRWISE else range(1, len(spans))
    for position, _ in zip(suspects, range(_MOST_REPORTED), strict=False):
        span = spans[position]
        for other in spans[:position]:
            if np.may_share_memory(other.addresses, span.addresses, _EXACT_WORK):  # type: ignore[arg-type]
                yield span.position, other.position
                break


def _painted_over(spans: list[_Span], stop: int) -> Iterator[int]:
    """Yield the position of each array that takes an address which an earlier one took."""
    start = spans[0].start
    unit = math.gcd(
        *(n for s in spans for n in (s.start - start, s.addresses.itemsize, *s.addresses.strides))
    )
    taken = np.zeros((stop - start) // unit, bool)
    for position, span in enumerate(spans):
        shape = (*span.addresses.shape, span.addresses.itemsize // unit)
        strides = (*(abs(stride) // unit for stride in span.addresses.strides), 1)
        own: Array = np.ndarray(shape, bool, taken, (span.start - start) // unit, strides)
        if own.any():
            yield position
        own[...] = True
