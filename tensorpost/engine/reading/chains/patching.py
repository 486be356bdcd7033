"""Applying chains of deltas to arrays where they lie, on the host or on a device."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from tensorpost.arrays.fingerprints import on_device
from tensorpost.arrays.leaves import Leaf
from tensorpost.buffers.digests import digest, digest_all
from tensorpost.buffers.threads import map_threads
from tensorpost.encodings.delta import Delta, changes, patch_target
from tensorpost.engine.reading.chains.routes import File
from tensorpost.engine.reading.chains.stored import StoredFiles, unlike_the_index
from tensorpost.errors import BaseMismatchError, CorruptError
from tensorpost.transfer.download import Controls
from tensorpost.wire.encodings import BLOCK_SIZE, block_size_for, word_width
from tensorpost.wire.table import Entry


class StoredDelta(NamedTuple):
    """An entry that is stored as a delta, in a file whose spool has it."""

    file: File
    entry: Entry
    encoding: Delta


class _Patch:
    """The deltas of one array, oldest first."""

    def __init__(
        self, target: Leaf, deltas: Sequence[StoredDelta], files: StoredFiles, on_devices: bool
    ) -> None:
        self._spec = spec = deltas[0].entry.spec
        self._deltas, self._files, self._step = deltas, files, block_size_for(spec)
        self._reader, self._writer = target.in_order(spec.order), target.writer(spec.order)
        self._device = on_device(target, spec.order) if on_devices else None
        self._offsets = []  # for each delta, where each of its blocks starts in the body
        for _, entry, encoding in deltas:
            if (encoding.block_size, encoding.width) != (self._step, word_width(spec)):
                raise unlike_the_index()
            self._offsets.append(list(accumulate(encoding.sizes, initial=entry.offset)))
        self.block_count = len(self._offsets[0]) - 1
        # Where these blocks are those of a sum, each result is hashed while it is in the cache.
        is_summed = self._device is None and self._step == BLOCK_SIZE
        self._digests = [b""] * self.block_count if is_summed else None

    def apply(self, block: int) -> None:
        """Apply every delta to one block, which stays in the cache from one to the next."""
        for (file, _, encoding), offsets in zip(self._deltas, self._offsets, strict=True):
            start, stop, spool = offsets[block], offsets[block + 1], self._files[file].spool
            if start == stop:
                continue
            assert spool is not None
            stored = spool.read(start, stop - start)
            with self._files.reading(file):
                if self._device is not None:
                    self._apply_on_device(stored, block)
                    continue
                try:
                    patch_target(self._reader, self._writer, stored, encoding, block)
                except BaseMismatchError:
                    raise CorruptError("a delta does not fit the version before it") from None
        if self._digests is not None:
            offset = block * self._step
            size = min(self._step, self._spec.nbytes - offset)
            self._digests[block] = digest(self._reader.view(offset, size))

    def sum(self) -> bytes | None:
        return None if self._digests is None else digest_all(self._digests)

    def _apply_on_device(self, stored: bytes, block: int) -> None:
        assert self._device is not None
        offset, width = block * self._step, self._device.width
        size = min(self._step, self._spec.nbytes - offset)
        if len(stored) == size:  # the block changed so widely that it is stored as it is
            self._writer.write(offset, stored)
        else:
            self._device.add(offset, *changes(stored, size // width, width))

    def finish(self) -> None:
        self._writer.finish()
        if self._device is not None:
            self._device.finish()


def patch_all(
    work: Sequence[tuple[Leaf, Sequence[StoredDelta]]],
    files: StoredFiles,
    controls: Controls,
    on_devices: bool,
) -> list[bytes | None]:
    """Apply each array's deltas. Return the sum of each result, if it was taken on the way."""
    patches = [_Patch(target, deltas, files, on_devices) for target, deltas in work]
    blocks = [(patch, block) for patch in patches for block in range(patch.block_count)]

    def apply(item: tuple[_Patch, int]) -> None:
        controls.check_cancel()
        item[0].apply(item[1])

    try:
        map_threads(apply, blocks, sum(target.size for target, _ in work))
    finally:
        for patch in patches:
            patch.finish()
    return [patch.sum() for patch in patches]
