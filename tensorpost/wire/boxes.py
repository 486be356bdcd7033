"""Boxes of arrays: the arithmetic under slices, shards and tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tensorpost.wire.specs import Shape

Box = tuple[tuple[int, int], ...]  # the start and the stop on each axis


def box_at(offset: Sequence[int], size: Sequence[int]) -> Box:
    return tuple((start, start + n) for start, n in zip(offset, size, strict=True))


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def size_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def index_of(box: Box) -> Any:
    """Return an index that gives a view, never a scalar."""
    return (*(slice(*bounds) for bounds in box), ...)


def show_box(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"


def within(box: Box, outer: Box) -> Box:
    """Return `box`, counted from the corner of `outer`."""
    return tuple((a - at, b - at) for (a, b), (at, _) in zip(box, outer, strict=True))


def contains(outer: Box, box: Box) -> bool:
    return all(a <= c and d <= b for (a, b), (c, d) in zip(outer, box, strict=True))


def intersection(first: Box, second: Box) -> Box | None:
    box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return box if all(start < stop for start, stop in box) else None


def difference(box: Box, part: Box) -> Iterator[Box]:
    """Yield the boxes that are left of `box` without a `part` of it."""
    for axis, ((start, stop), (first, last)) in enumerate(zip(box, part, strict=True)):
        for bounds in ((start, first), (last, stop)):
            if bounds[0] < bounds[1]:
                yield (*part[:axis], bounds, *box[axis + 1 :])


def runs(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Return the few boxes that hold elements `start` to `stop` of an array, counted in C order."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    first, head = divmod(start, row)
    last, tail = divmod(stop, row)
    if head:
        inner = runs(shape[1:], head, tail if first == last else row)
        yield from (((first, first + 1), *box) for box in inner)
        first += 1
    if first < last:
        yield ((first, last), *whole(shape[1:]))
    if first <= last:
        yield from (((last, last + 1), *box) for box in runs(shape[1:], 0, tail))


def count_before(shape: Shape, box: Box, element: int) -> int:
    """Return how many elements of `box` come before this element of the array, in C order."""
    parts = (intersection(run, box) for run in runs(shape, 0, element))
    return sum(math.prod(size_of(part)) for part in parts if part is not None)


def span_of(shape: Shape, box: Box) -> tuple[int, int]:
    """Return the first element of a box that is not empty, and the one after its last."""
    first = last = 0
    for size, (start, stop) in zip(shape, box, strict=True):
        first, last = first * size + start, last * size + stop - 1
    return first, last + 1
