"""Replace a checkpoint so that a whole one, the old or the new, is there at every moment.

`load` takes a single file before an index of the same name. So these orders are safe:

    to one file:  rename the file into place; remove the old index; remove the old shards
    to shards:    write shards under unused names; swap the index; remove the old shards;
                  remove the single file

Two saves of shards race for the index, and the commit protocol tells the loser. A single file needs
no index, so it wins over every save of shards that was running when it appeared. Such a save sees a
file that it did not see at its start, and withdraws. It removes only the single file that it did
see, and the save of a single file stops any such removal before it takes the index away.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from functools import partial

from tensorpost.buffers.memory import Bytes
from tensorpost.checkpoint.changes import Passes, two_passes
from tensorpost.checkpoint.contents import Contents, ShardContents
from tensorpost.checkpoint.index import pack_index, parse_index
from tensorpost.checkpoint.locating import refuse_other_checkpoint
from tensorpost.checkpoint.naming import (
    DCP_INDEX,
    DEFAULT_NAME,
    INDEX_SUFFIX,
    RANK_INDEX,
    SUFFIX,
    shard_names,
    shard_pattern,
)
from tensorpost.checkpoint.options import SaveConfig
from tensorpost.checkpoint.parts import RankParts
from tensorpost.checkpoint.safetensors_header import MAX_HEADER_SIZE
from tensorpost.errors import ConflictError, DecodeError, MissingFileError, UsageError
from tensorpost.storage.commit import Commit
from tensorpost.storage.folders import (
    Content,
    Folder,
    Location,
    Reader,
    file_errors,
    show_location,
    split_location,
)
from tensorpost.storage.opening import open_folder, open_parent

_ADVICE = "the old checkpoint is unchanged; check the path, its free space and your access to it"
_GRACE = 3600  # seconds without a write, after which another machine's save is taken to have died
_CROWD, _LISTED_EVERY = 200, 60  # a folder of so many files is listed once in so many seconds

# By folder: when it is next listed. Otherwise n saves of one file each would take n**2 steps.
_crowded_until: dict[str, float] = {}


def commit(contents: Contents, path: Location, config: SaveConfig) -> None:
    """Write `contents`, and make it the checkpoint at `path`."""
    with file_errors(f"save to {show_location(path)}", _ADVICE):
        folder, name = _place(path, config)
        # What a killed save left may be what fills the disk.
        if folder.is_local and not _is_crowded(folder):
            folder.drop_abandoned(time.time(), grace=_GRACE)
        save = _Save(contents, folder, name)
        with two_passes(contents, folder.can_rewrite_start, config.progress) as passes:
            save.run(passes)


def _is_crowded(folder: Folder) -> bool:
    return time.monotonic() < _crowded_until.get(folder.path(""), 0)


def _place(path: Location, config: SaveConfig) -> tuple[Folder, str]:
    """Return the folder, and the name that the checkpoint has there if it is one file."""
    parent, name = split_location(path)
    folder, may_shard = open_folder(parent, config.storage_options), bool(config.max_shard_size)
    if not name or (not name.endswith(SUFFIX) and (may_shard or folder.is_folder(name))):
        if name and folder.is_local and os.path.isfile(folder.path(name)):
            raise UsageError(
                f"{show_location(path)} is a file, and shards need a folder or a name that ends in "
                f"{SUFFIX}; choose one of those, or leave out max_shard_size="
            )
        return open_folder(path, config.storage_options), DEFAULT_NAME
    target = folder.link_target(name)
    # Shards are named after their checkpoint, so its name must be a safetensors file's.
    if target is not None and (target.endswith(SUFFIX) or not may_shard):
        return open_parent(target)
    return folder, name


class _ShardCommit(Commit):
    """A commit of shards, whose plain names another save may have taken since they were ours."""

    def named(self) -> list[str]:
        """Return the shards that the index names now."""
        index = self._folder.read_index(self._index)
        try:
            return [] if index is None else parse_index(index, self._index).files
        except DecodeError:
            return []

    def abandon(self, files: Iterable[str]) -> None:
        with contextlib.suppress(Exception):  # the next save tries again
            super().abandon(set(files).difference(self.named()))


class _Save:
    """One save to one name in a folder."""

    def __init__(self, contents: Contents, folder: Folder, name: str) -> None:
        self._contents, self._folder = contents, folder
        self._name, self._index = name, name + INDEX_SUFFIX
        self._is_shard = shard_pattern(name).fullmatch
        self._parts = RankParts(contents.flat)
        contents.metadata |= self._parts.metadata
        # The old version is read before the checks, so the swap fails if they are out of date.
        self._commit = _ShardCommit(folder, self._index) if len(contents.shards) > 1 else None
        self._old_header = self._read_header() if self._parts.is_partial else None
        self._old_files = self._look()
        self._permissions = folder.permissions([name, *self._old_files])

    def _read_header(self) -> bytes | None:
        """A header holds the digests of all its file, so it stands for that file's version."""
        start = self._folder.read_index(self._name, 8)
        size = min(8 + int.from_bytes(start or b"", "little"), MAX_HEADER_SIZE)
        return self._folder.read_index(self._name, size) if start else start

    def _look(self) -> set[str]:
        """Check that this save may go on, and return the index and all shards that are there."""
        names = self._listing()
        refuse_other_checkpoint(self._folder, self._name, names)
        self._parts.check(self._folder, self._name)
        return {name for name in names if name == self._index or self._is_shard(name)}

    def _listing(self) -> set[str]:
        """A single file in a crowded folder needs no listing, unless there is an index to heed."""
        indexes = [self._index, *([RANK_INDEX, DCP_INDEX] if self._name == DEFAULT_NAME else [])]
        is_exempt = self._commit is None and _is_crowded(self._folder)
        if is_exempt and not any(self._reader(name) for name in indexes):
            return set()
        names = {file.name for file in self._folder.files()}
        if len(names) > _CROWD:
            _crowded_until[self._folder.path("")] = time.monotonic() + _LISTED_EVERY
        return names

    def run(self, passes: Passes) -> None:
        if self._commit is None:
            self._write_single(passes)
        else:
            self._write_shards(passes, self._commit)

    def _write_single(self, passes: Passes) -> None:
        file, old = self._content(passes, self._contents.shards[0]), self._old_header
        if not self._parts.is_partial:
            self._write(self._name, file, exclusive=False)
        else:  # ranks that save together have all seen the same old file, and only one may win
            try:
                most = len(old or b"") or 8
                self._folder.replace(
                    self._name, file, old, most=most, permissions=self._permissions
                )
            except ConflictError:
                raise self._parts.conflict(self._folder, self._name) from None
        if self._old_files:
            with contextlib.suppress(Exception):  # the next save tries again
                self._remove_shards()

    def _remove_shards(self) -> None:
        """Only files that were there before ours may go: their saves are over, or have lost."""
        self._folder.revoke_claims(self._name)
        if self._reader(self._name) is None:
            return  # a save of shards has taken the place of ours
        commit = _ShardCommit(self._folder, self._index)
        if any(self._is_shard(name) and name not in self._old_files for name in commit.named()):
            return  # a later save has committed already
        if commit.previous is not None:
            commit.finish(None, files=(), owns=lambda _: False)
        commit.abandon(self._old_files - {self._index})

    def _write_shards(self, passes: Passes, commit: Commit) -> None:
        contents, single = self._contents, self._reader(self._name)
        # Only a first save of shards has the plain names that transformers gives them.
        tag = os.urandom(4).hex() if self._old_files or commit.previous is not None else ""
        names, written = shard_names(self._name, len(contents.shards), tag), []
        shards = list(zip(contents.shards, names, strict=True))
        weight_map = {tensor: name for shard, name in shards for tensor in shard.names}
        contents.message()  # a value past the reader's limits is refused now, and not at the end
        try:
            for shard, name in shards:
                self._write(name, self._content(passes, shard), exclusive=not tag)
                written.append(name)
            index = pack_index(weight_map, names, contents.size, contents.message())
            if self._has_new_single_file(single):
                raise self._lost()
        except BaseException as error:
            commit.abandon(written)
            if isinstance(error, ConflictError) and not self._parts.is_partial:
                raise self._lost() from None
            raise
        try:
            commit.finish(index, files=names, owns=self._is_shard, permissions=self._permissions)
        except (ConflictError, MissingFileError):  # the winner may have removed our shards
            raise self._lost() from None
        with contextlib.suppress(Exception):  # a killed save's claim may hold an old single file
            self._folder.revoke_claims(self._name)
        if single is not None:
            self._folder.remove_version(self._name, single)
        if self._has_new_single_file(single):
            with contextlib.suppress(ConflictError):  # the other save has removed it already
                self._folder.replace(self._index, None, index)
            commit.abandon(names)
            raise self._lost()

    def _reader(self, name: str) -> Reader | None:
        try:
            return self._folder.reader(name)
        except (FileNotFoundError, IsADirectoryError):
            return None

    def _has_new_single_file(self, seen: Reader | None) -> bool:
        return self._reader(self._name) is not None and not (seen and seen.is_current())

    def _lost(self) -> ConflictError:
        return ConflictError(
            f"another save to {show_location(self._folder.path(self._name))} ran at the same time, "
            "and this one was dropped; let one process save at a time"
        )

    def _content(self, passes: Passes, shard: ShardContents) -> Content:
        contents, header = self._contents, self._contents.header(shard)
        tries = itertools.count()

        def pieces() -> Iterator[Bytes]:
            if next(tries):  # a rival has disturbed the first try, and a Deferred is made only once
                raise self._lost()
            yield from passes.pieces(shard, header)
            if shard is contents.shards[-1]:  # a save may take minutes, so check once more
                self._old_files = self._look()

        # The header is given again once its digests are known, to be written over the first one.
        final_start = partial(contents.header, shard) if self._folder.can_rewrite_start else None
        return Content(pieces, len(header) + shard.body.size, final_start)

    def _write(self, name: str, file: Content, exclusive: bool) -> None:
        self._folder.write(
            name,
            file.pieces(),
            file.size,
            final_start=file.final_start,
            permissions=self._permissions,
            exclusive=exclusive,
        )
