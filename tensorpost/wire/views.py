"""`View`: where an array lies in the memory of another, and the rule that both sides check."""

from __future__ import annotations

from typing import NamedTuple

from tensorpost.wire.specs import ArraySpec

VIEW = "view"  # its name in the table, where it stands in place of an encoding


class View(NamedTuple):
    """An array that is a part of its parent. The parent's bytes count as they lie in its memory.

    Attributes:
        parent: The index of the parent's entry or leaf. A parent is no view itself.
        offset: The byte of the parent at which the view's first element starts.
        strides: The step along each axis, in bytes. It may be negative.
    """

    parent: int
    offset: int
    strides: tuple[int, ...]

    def span(self, spec: ArraySpec) -> tuple[int, int]:
        """The range of the parent's bytes that holds all of the view's elements."""
        start, stop = self.offset, self.offset + spec.itemsize
        for size, stride in zip(spec.shape, self.strides, strict=True):
            start += min(0, (size - 1) * stride)
            stop += max(0, (size - 1) * stride)
        return start, stop

    def fits(self, spec: ArraySpec, parent: ArraySpec) -> bool:
        """Whether an array of this spec lies inside its parent, and does not overlap itself."""
        if type(self.strides) is not tuple or len(self.strides) != len(spec.shape):
            return False
        if any(type(n) is not int or abs(n) > parent.nbytes for n in (self.offset, *self.strides)):
            return False
        if not (spec.is_array and spec.nbytes and spec.kind == parent.kind):
            return False
        start, stop = self.span(spec)
        return start >= 0 and stop <= parent.nbytes and not self._overlaps_itself(spec)

    def _overlaps_itself(self, spec: ArraySpec) -> bool:
        """Each axis must step past all that the finer ones cover, as it does in any slice."""
        covered = spec.itemsize
        for stride, size in sorted(zip(map(abs, self.strides), spec.shape, strict=True)):
            if size > 1:
                if stride < covered:
                    return True
                covered += (size - 1) * stride
        return False
