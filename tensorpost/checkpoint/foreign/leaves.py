"""Arrays that lie in another tool's file, as leaves of our tree and as the body of a message."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from tensorpost.arrays.leaves import Leaf
from tensorpost.buffers.memory import Bytes
from tensorpost.checkpoint.foreign.files import STEP, File, close, in_steps
from tensorpost.checkpoint.foreign.nodes import FileArray
from tensorpost.storage.folders import Folder
from tensorpost.transfer.source import PieceStream, Source, Stream
from tensorpost.wire.boxes import Box, index_of, runs, size_of, within
from tensorpost.wire.dtypes import to_numpy
from tensorpost.wire.specs import Shape, dense_order, make_spec

_LONGEST_SPAN = 8 * STEP
_SPAN_FOR_AN_ELEMENT = 64 << 10  # reading this much takes about as long as one more read does


class FileLeaf(Leaf):
    """An array in a file. `data` is its bytes in the order of its spec."""

    __slots__ = ("_array", "data", "held_attributes")

    def __init__(self, array: FileArray) -> None:
        itemsize = make_spec(array.kind, array.dtype, ()).itemsize
        order, is_dense = dense_order(array.shape, array.strides, itemsize)
        is_as_stored = not (array.is_conjugated or array.is_negated)
        is_dense &= is_as_stored
        self.spec = make_spec(array.kind, array.dtype, array.shape, order if is_dense else None)
        self.size, self.flags, self.value = self.spec.nbytes, array.flags, array
        self.data: File = (
            array.storage.part(array.offset, self.size) if is_dense else _Gathered(array, itemsize)
        )
        self.held_attributes: dict[str, object] | None = None
        self._array = array if array.owner is not None and is_as_stored and self.size else None
        is_shared = self._array is not None
        self.key = (
            (array.owner, array.offset, array.strides, self.spec.packed) if is_shared else array
        )

    def view(self, offset: int, n: int) -> Bytes:
        return memoryview(self.data.read(offset, n))

    def extent(self) -> tuple[Hashable, int, Shape] | None:
        """Where the array lies, so that views of one storage come back as views."""
        array = self._array
        return None if array is None else (array.owner, array.offset, array.strides)

    def attributes(self) -> dict[str, object] | None:
        return self.held_attributes


class _Gathered:
    """The elements of a strided view in C order, read from its storage as they are asked for."""

    def __init__(self, array: FileArray, itemsize: int) -> None:
        self._array, self._itemsize = array, itemsize
        self.size = math.prod(array.shape) * itemsize
        if array.is_conjugated or array.is_negated:
            self._dtype = to_numpy(array.dtype)
        else:
            self._dtype = np.dtype(f"V{itemsize}")

    def open(self, start: int, stop: int) -> Stream:
        return in_steps(self, start, stop)

    def read(self, start: int, n: int) -> Bytes:
        first, skipped = divmod(start, self._itemsize)
        last = -(-min(start + n, self.size) // self._itemsize)
        pieces = [self._gather(box) for box in runs(self._array.shape, first, last)]
        return memoryview(b"".join(pieces))[skipped : skipped + n]

    def _gather(self, box: Box) -> bytes:
        array, result = self._array, np.empty(size_of(box), self._dtype)
        for part, start, span in self._spans(box):
            stored = array.storage.read(start, span)
            result[index_of(within(part, box))] = np.ndarray(
                size_of(part), self._dtype, stored, 0, array.strides
            )
        if array.is_conjugated:
            np.conjugate(result, out=result)
        if array.is_negated:
            np.negative(result, out=result)
        return result.tobytes()

    def _spans(self, box: Box) -> Iterator[tuple[Box, int, int]]:
        """Halve the box until each part lies in a range of the storage that is worth one read."""
        array, pending = self._array, [box]
        while pending:
            part = pending.pop()
            axes = list(zip(part, array.strides, strict=True))
            reaches = [(stop - start - 1) * stride for (start, stop), stride in axes]
            span = sum(reaches) + self._itemsize
            if span <= min(_LONGEST_SPAN, math.prod(size_of(part)) * _SPAN_FOR_AN_ELEMENT):
                yield part, array.offset + sum(start * stride for (start, _), stride in axes), span
                continue
            axis = max(
                (a for a, reach in enumerate(reaches) if reach), key=array.strides.__getitem__
            )
            start, stop = part[axis]
            for bounds in (((start + stop) // 2, stop), (start, (start + stop) // 2)):
                pending.append((*part[:axis], bounds, *part[axis + 1 :]))


class LeafSource(Source):
    """One body, which is these leaves one after another."""

    damage_advice = "the file is damaged, so get it again"

    def __init__(self, leaves: Sequence[Leaf], folder: Folder | None) -> None:
        self._leaves, self._folder = leaves, folder
        self.is_local = folder is None or folder.is_local
        self.offsets = list(accumulate((leaf.size for leaf in leaves), initial=0))

    def stream_count(self, nbytes: int) -> int:
        return 1 if self._folder is None else self._folder.stream_count(nbytes)

    def open(self, ref: str, start: int, stop: int) -> Stream:
        return _Chained(self._streams(start, stop))

    def _streams(self, start: int, stop: int) -> Iterator[tuple[Stream, int]]:
        for index in range(bisect_right(self.offsets, start) - 1, len(self._leaves)):
            leaf, offset = self._leaves[index], self.offsets[index]
            first, last = max(start - offset, 0), min(stop - offset, leaf.size)
            if offset >= stop:
                return
            if first < last and isinstance(leaf, FileLeaf):
                yield leaf.data.open(first, last), last - first
            elif first < last:  # made in memory by the translation
                yield PieceStream(iter([leaf.view(first, last - first)])), last - first


class _Chained:
    """Streams of known lengths as one. Each is opened when its turn comes."""

    def __init__(self, streams: Iterator[tuple[Stream, int]]) -> None:
        self._streams = streams
        self._stream: Stream = PieceStream(iter(()))
        self._left = 0

    def readinto(self, buffer: memoryview, /) -> int | None:
        if not self._left:
            close(self._stream)
            self._stream, self._left = next(self._streams, (self._stream, 0))
        n = self._stream.readinto(memoryview(buffer)[: self._left]) if self._left else 0
        self._left -= n or 0
        return n

    def close(self) -> None:
        close(self._stream)
