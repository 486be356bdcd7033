"""Covering a box of an array with the pieces that hold it, which may overlap or leave gaps.

The borders of all pieces cut the box into a grid of cells, and each piece paints its cells in turn.
So the work does not depend on the order of the pieces. The tiles of an honest sender lie on a grid
already, and have about one cell each.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorpost.errors import LimitError
from tensorpost.wire.boxes import Box, difference, intersection
from tensorpost.wire.budget import OBJECT_COST, spend
from tensorpost.wire.nodes import ArrayNode, Piece

Parts = list[tuple[Piece, Box]]

_CELLS_PER_PIECE = 1024
_CUTS_PER_PIECE = 64
_FREE = -1


def cover(node: ArrayNode, box: Box) -> tuple[Parts, list[Box]]:
    """Return parts of the node's pieces that make up `box` and do not overlap, and the first gap.

    Where pieces overlap, the first of them counts. The list of gaps is empty if there is none.
    """
    if not all(start < stop for start, stop in box):
        return [], []
    spend(OBJECT_COST * len(node.pieces))
    touching = [(p, part) for p in node.pieces if (part := intersection(p.box, box)) is not None]
    if touching and touching[0][1] == box:
        return touching[:1], []
    return _painted(touching, box) if touching else ([], [box])


def _painted(touching: Parts, box: Box) -> tuple[Parts, list[Box]]:
    boxes = [box, *(part for _, part in touching)]
    cuts = [sorted({at for each in boxes for at in each[axis]}) for axis in range(len(box))]
    positions = [{at: position for position, at in enumerate(axis)} for axis in cuts]
    axes = [axis for axis, found in enumerate(cuts) if len(found) > 2]  # numpy 1 has 32 at most
    shape = [len(cuts[axis]) - 1 for axis in axes]
    work = _Allowance(_CELLS_PER_PIECE * len(touching))
    work.spend(math.prod(shape))
    painters = np.full(shape, _FREE, np.int32)  # for each cell, the first piece that holds it
    parts: Parts = []
    seen = set()
    for index, (piece, part) in enumerate(touching):
        if part in seen:  # a replica
            continue
        seen.add(part)
        cells = painters[tuple(slice(*map(positions[a].__getitem__, part[a])) for a in axes)]
        work.spend(cells.size // 4)
        is_free = cells == _FREE
        if is_free.all():
            parts.append((piece, part))
        elif is_free.any():
            earlier = [touching[painter][1] for painter in np.unique(cells[~is_free])]
            parts += [(piece, rest) for rest in _without(part, earlier, work)]
        cells[is_free] = index
    if painters.min() != _FREE:
        return parts, []
    gap = list(box)
    for axis, cell in zip(axes, np.unravel_index(painters.argmin(), shape), strict=True):
        gap[axis] = cuts[axis][cell], cuts[axis][cell + 1]
    return parts, [tuple(gap)]


def _without(box: Box, others: Sequence[Box], work: _Allowance) -> list[Box]:
    left = [box]
    for other in others:
        work.spend(len(left) * _CELLS_PER_PIECE // _CUTS_PER_PIECE)
        overlaps = [(rest, intersection(rest, other)) for rest in left]
        left = [
            part for rest, both in overlaps for part in (difference(rest, both) if both else [rest])
        ]
    return left


class _Allowance:
    """The work that one array may take. It counts against the message's budget as well."""

    def __init__(self, cells: int) -> None:
        self._left = cells

    def spend(self, cells: int) -> None:
        spend(cells)
        self._left -= cells
        if self._left < 0:
            raise LimitError("an array's shards are too scattered to join; cut them along a grid")
