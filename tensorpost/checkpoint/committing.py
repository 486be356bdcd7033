"""Replacing a checkpoint so that a whole one, the old or the new, is there at every moment.

`load` takes a single file before an index of the same name. So these orders are safe:

    to one file:  rename the file into place; remove the old index; remove the old shards
    to shards:    write shards under unused names; rename the index into place;
                  remove the single file; remove the old shards

A lock keeps a second writer of shards out. Where machines do not see each other's locks, a writer
that finds another at work takes random names, and removes only the shards that were in use.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensorpost.buffers.memory import Bytes
from tensorpost.checkpoint.contents import Contents, ShardContents, changed
from tensorpost.checkpoint.index import pack_index, read_index
from tensorpost.checkpoint.naming import (
    DEFAULT_NAME,
    INDEX_SUFFIX,
    SUFFIX,
    shard_names,
    shard_pattern,
)
from tensorpost.errors import TensorpostError, UsageError
from tensorpost.options import Progress
from tensorpost.storage.folders import (
    CallbackError,
    Folder,
    Location,
    Permissions,
    file_errors,
    machine_id,
    show_location,
    split_location,
)
from tensorpost.storage.opening import open_folder, open_parent
from tensorpost.transfer.download import reporter
from tensorpost.wire.limits import DEFAULT_LIMITS

_ADVICE = "the old checkpoint is unchanged; check the path, its free space and your access to it"
_GRACE = 3600  # seconds without a write, after which another machine's save is taken to have died


def commit(
    contents: Contents,
    path: Location,
    *,
    may_shard: bool,
    progress: Progress,
    storage_options: Mapping[str, Any] | None,
) -> None:
    """Write `contents`, and make it the checkpoint at `path`."""
    with (
        reporter(progress, contents.size) as report,
        file_errors(f"save to {show_location(path)}", _ADVICE),
        contents.reading(),
    ):
        folder, name = _place(path, may_shard, storage_options)
        if folder.is_local:  # what a killed save left may be what fills the disk
            folder.drop_abandoned(time.time(), grace=_GRACE)
        _Save(contents, folder, name, report).run()


def _place(
    path: Location, may_shard: bool, options: Mapping[str, Any] | None
) -> tuple[Folder, str]:
    parent, name = split_location(path)
    folder = open_folder(parent, options)
    if not name or (not name.endswith(SUFFIX) and (may_shard or folder.is_folder(name))):
        if name and folder.is_local and os.path.isfile(folder.path(name)):
            raise UsageError(
                f"{show_location(path)} is a file, and shards need a folder or a name that ends in "
                f"{SUFFIX}; choose one of those, or leave out max_shard_size="
            )
        return open_folder(path, options), DEFAULT_NAME
    target = folder.link_target(name)
    # Shards are named after their checkpoint, so its name must be a safetensors file's.
    if target is not None and (target.endswith(SUFFIX) or not may_shard):
        return open_parent(target)
    return folder, name


class _Save:
    """One save to one name in a folder."""

    def __init__(
        self, contents: Contents, folder: Folder, name: str, report: Callable[[int], object]
    ) -> None:
        self._contents, self._folder, self._report = contents, folder, report
        self._name, self._index = name, name + INDEX_SUFFIX
        self._permissions: Permissions | None = None
        self._sample = contents.sample()
        self._done = 0

    def run(self) -> None:
        folder, shards = self._folder, self._contents.shards
        if len(shards) == 1 and not self._sharded_files():
            self._write(shards[0], self._name)
            return
        with folder.sole_writer(self._name):
            # Asked on both sides of the listing, since a rival may start or finish during it.
            had_rival, existing = self._has_rival(), self._sharded_files()
            has_rival = had_rival or self._has_rival()
            stale = existing & self._shards_in_use() if has_rival else existing - {self._index}
            self._permissions = folder.permissions([self._name, *existing])
            if len(shards) == 1:
                self._write(shards[0], self._name)
                with contextlib.suppress(Exception):  # the next save tries again
                    if not self._has_rival():  # or it may remove our file, and we its index
                        folder.reader(self._name)  # raises if one has done so already
                        for name in (self._index, *stale):
                            folder.remove(name)
                return
            names = shard_names(self._name, len(shards))
            if has_rival or not existing.isdisjoint(names):
                names = shard_names(self._name, len(shards), os.urandom(4).hex())
            self._write_sharded(names)
            folder.remove(self._name)
            self._discard(stale)

    def _has_rival(self) -> bool:
        return bool(self._folder.writers(self._name) - {machine_id()})

    def _sharded_files(self) -> set[str]:
        """The index, and its shards, with those that a killed save left."""
        shard, names = shard_pattern(self._name), (file.name for file in self._folder.files())
        return {name for name in names if name == self._index or shard.fullmatch(name)}

    def _shards_in_use(self) -> set[str]:
        try:
            reader = self._folder.reader(self._index)
            return set(read_index(reader, self._index, DEFAULT_LIMITS).files)
        except (OSError, TensorpostError):
            return set()

    def _discard(self, names: set[str]) -> None:
        for name in names:
            with contextlib.suppress(Exception):  # the next save tries again
                self._folder.remove(name)

    def _write_sharded(self, names: list[str]) -> None:
        contents, weight_map = self._contents, {}
        try:
            for shard, name in zip(contents.shards, names, strict=True):
                self._write(shard, name)
                weight_map.update(dict.fromkeys(shard.specs, name))
            text = pack_index(weight_map, names, contents.size, contents.message())
        except BaseException:
            self._discard(set(names))
            raise
        # If this raises, the index may be in place all the same, so the shards must stay.
        self._folder.write(self._index, [text], len(text), permissions=self._permissions)

    def _write(self, shard: ShardContents, name: str) -> None:
        contents, folder = self._contents, self._folder
        if not folder.can_rewrite_start:  # the digests must be known first, so read twice
            for _ in shard.read():
                pass
        header, digests = contents.header(shard), shard.body.digests

        def pieces() -> Iterator[Bytes]:
            yield header
            for piece in shard.read():
                yield piece
                self._count(len(piece))
            if not folder.can_rewrite_start and shard.body.digests != digests:
                raise changed()
            if shard is contents.shards[-1] and contents.sample() != self._sample:
                raise changed()

        folder.write(
            name,
            pieces(),
            len(header) + shard.body.size,
            final_start=(lambda: contents.header(shard)) if folder.can_rewrite_start else None,
            permissions=self._permissions,
        )

    def _count(self, nbytes: int) -> None:
        self._done += nbytes
        try:
            self._report(self._done)
        except Exception as error:
            raise CallbackError(error) from None
