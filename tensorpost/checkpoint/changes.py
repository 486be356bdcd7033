"""Stream a checkpoint's files, and make sure that no array changes meanwhile.

Every array that the caller could change is read in two passes, and the first pass ends before the
second begins. If both find the same bytes, all arrays had those bytes at the moment between the
passes, so the checkpoint holds one step of training.

Where a file's header can be filled in afterwards, the first pass writes and the second only hashes.
A tensor on a device is then summed there, before and after, so its bytes cross the bus only once.
Elsewhere the first pass takes the digests for the header, and the second writes.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator

from xxhash import xxh3_64_digest

from tensorpost.arrays.fingerprints import fingerprints
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.libraries import is_tensor
from tensorpost.buffers.access import ByteReader
from tensorpost.buffers.body import JoinedBody
from tensorpost.buffers.digests import digest_all
from tensorpost.buffers.memory import SMALL, Bytes
from tensorpost.buffers.threads import map_threads
from tensorpost.checkpoint.contents import Contents, ShardContents, source_of
from tensorpost.errors import EncodeError, brief
from tensorpost.options import Progress
from tensorpost.storage.folders import CallbackError
from tensorpost.transfer.download import reporter


def _is_on_device(leaf: Leaf) -> bool:
    return getattr(leaf.value, "is_cpu", True) is False and is_tensor(leaf.value)


def _digest_of(part: ByteReader) -> bytes:
    if part.size < SMALL:
        return xxh3_64_digest(part.view(0, part.size))
    return digest_all(JoinedBody([part]).views(0, part.size))


def _compare(names: list[str], before: list[bytes], after: list[bytes]) -> None:
    if before != after:
        name = next(name for name, a, b in zip(names, before, after, strict=True) if a != b)
        raise EncodeError(
            f"the array {brief(name)} changed while it was being saved; pause training during the "
            "save, or use save_in_background, which saves a copy"
        )


class Passes:
    """The two passes of one save. `pieces` is called for each shard, in order."""

    def __init__(
        self, contents: Contents, can_rewrite: bool, report: Callable[[int], object]
    ) -> None:
        self._contents, self._can_rewrite, self._report = contents, can_rewrite, report
        self._done = 0
        self._on_device: dict[str, Leaf] = {}  # by name
        if can_rewrite and not contents.is_snapshot:
            self._on_device = {
                name: source_of(leaf)
                for shard in contents.shards
                for name, leaf in zip(shard.names, shard.leaves, strict=True)
                if _is_on_device(leaf)
            }
        self._sums = self._device_sums()

    def pieces(self, shard: ShardContents, header: bytes) -> Iterator[Bytes]:
        """Yield the bytes of a file. If an array has changed, this raises before the last ends."""
        yield header
        digests = shard.digests
        for piece in shard.read():
            yield piece
            self._count(len(piece))
        if not self._can_rewrite:
            _compare(shard.names, digests, shard.digests)
        elif shard is self._contents.shards[-1] and not self._contents.is_snapshot:
            self._hash_again()

    def _count(self, nbytes: int) -> None:
        self._done += nbytes
        try:
            self._report(self._done)
        except Exception as error:
            raise CallbackError(error) from None

    def _device_sums(self) -> list[bytes]:
        return fingerprints(list(self._on_device.values())) if self._on_device else []

    def _hash_again(self) -> None:
        _compare(list(self._on_device), self._sums, self._device_sums())
        for shard in self._contents.shards:
            # Skip the leaves that read from a stored checkpoint, which the caller cannot change.
            # Such a leaf is its own `value`.
            names, at = shard.names, [i for i, x in enumerate(shard.leaves) if x.value is not x]
            if shard.produced or self._on_device:
                at = [i for i in at if i not in shard.produced and names[i] not in self._on_device]
            found = map_threads(_digest_of, [shard.parts[i] for i in at], shard.body.size)
            _compare([names[i] for i in at], [shard.digests[i] for i in at], found)


@contextlib.contextmanager
def two_passes(contents: Contents, can_rewrite: bool, progress: Progress) -> Iterator[Passes]:
    """Prepare to write the files. `can_rewrite` says whether a header can be written last."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contents.reading())
        report = stack.enter_context(reporter(progress, contents.size))
        if not can_rewrite:
            spool = stack.enter_context(tempfile.TemporaryFile()) if contents.produced else None
            for shard in contents.shards:
                if spool is not None:
                    shard.spool(spool)
                for _ in shard.read():
                    pass
        yield Passes(contents, can_rewrite, report)
    contents.close()
