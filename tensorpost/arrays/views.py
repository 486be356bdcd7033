"""Views: finding the arrays of a value that lie inside others, and reading one without its parent.

A view's *parent* is a dense array of the same value, and of the same kind, whose memory contains
the view's. Only the parent's bytes travel, and the reader makes the view over them again.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Container, Hashable, Sequence

import numpy as np

from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.numpy_memory import ArrayLeaf
from tensorpost.buffers.memory import Bytes
from tensorpost.wire.specs import ArraySpec, dense_order
from tensorpost.wire.views import View


def may_hold_views(leaves: list[Leaf]) -> bool:
    """Whether any array starts inside a dense one. It is far quicker than `find_views`."""
    for leaf in leaves:
        if not leaf.owns_memory():
            break
    else:
        return False
    starts, stops = [], []
    for leaf in leaves:
        start = leaf.start()
        if start:
            starts.append(abs(start))
            stops.append(start + leaf.size if start > 0 else 1 - start)
    starts.sort()
    stops.sort()
    for position in range(1, len(starts)):  # noqa: SIM110 - compiled, a generator would be slow
        if starts[position] < stops[position - 1]:
            return True
    return False


def find_views(leaves: Sequence[Leaf], apart: Container[int]) -> dict[int, View]:
    """By the index of each leaf that has a parent, where it lies. Those `apart` are left alone."""
    spaces: dict[Hashable, list[tuple[int, int, tuple[int, ...]]]] = {}
    for index, leaf in enumerate(leaves):
        if index not in apart and (extent := leaf.extent()) is not None:
            spaces.setdefault((leaf.spec.kind, extent[0]), []).append((index, extent[1], extent[2]))
    views: dict[int, View] = {}
    for arrays in spaces.values():
        starts, parents = _parents(leaves, arrays)
        for index, address, strides in arrays if parents else ():
            spec = leaves[index].spec
            # The stride of an axis of one element means nothing, and libraries differ on it.
            steps = tuple(
                [
                    step if n > 1 else spec.itemsize
                    for n, step in zip(spec.shape, strides, strict=True)
                ]
            )
            at = bisect_right(starts, View(0, address, steps).span(spec)[0]) - 1
            if at >= 0 and parents[at] != index:
                view = View(parents[at], address - starts[at], steps)
                parent = leaves[parents[at]]
                if view.fits(spec, parent.spec) and not _sees_padding(leaves[index], view, parent):
                    views[index] = view
    return dict(sorted(views.items()))


def _sees_padding(leaf: Leaf, view: View, parent: Leaf) -> bool:
    """The padding of a parent's records travels as zeros, so a view must hold no value there."""
    mask = parent.mask() if isinstance(parent, ArrayLeaf) else None
    if mask is None:
        return False
    own = leaf.mask() if isinstance(leaf, ArrayLeaf) else None
    width = len(mask)
    used = np.arange(leaf.spec.itemsize) if own is None else np.flatnonzero(own)
    places = np.unique((used + view.offset) % width)  # the bytes of a record that the view reads
    for size, stride in zip(leaf.spec.shape, view.strides, strict=True):
        steps = np.arange(min(size, width // math.gcd(width, stride))) * stride
        places = np.unique(np.add.outer(places, steps) % width)
    return not mask[places].all()


def _parents(
    leaves: Sequence[Leaf], arrays: list[tuple[int, int, tuple[int, ...]]]
) -> tuple[list[int], list[int]]:
    """The addresses and indices of the dense arrays that lie in no other, in rising order."""
    dense = []
    for index, address, strides in arrays:
        spec = leaves[index].spec
        if dense_order(spec.shape, strides, spec.itemsize)[1]:
            dense.append((address, -spec.nbytes, index))
    starts, parents, reached = [], [], -1
    for address, negated_size, index in sorted(dense):
        if address - negated_size > reached:
            reached = address - negated_size
            starts.append(address)
            parents.append(index)
    return starts, parents


def gathered(memory: Bytes, start: int, spec: ArraySpec, view: View) -> Leaf:
    """A view's own elements. `memory` has its parent's bytes from the byte `start` on."""
    opaque = np.dtype(f"V{spec.itemsize}")  # numpy need not have the dtype
    elements = np.ndarray(spec.shape, opaque, memory, view.offset - start, view.strides)
    leaf = ArrayLeaf(elements, spec.order)
    leaf.spec = spec
    return leaf
