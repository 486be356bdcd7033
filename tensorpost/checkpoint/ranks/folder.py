"""The steps of a save to a folder of ranks, and reading or removing one a file at a time."""

from __future__ import annotations

import contextlib
import io
import os
import re
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager

from tensorpost.checkpoint.container import READ_ADVICE, Checkpoint
from tensorpost.checkpoint.locating import refuse_other_checkpoint
from tensorpost.checkpoint.naming import DCP_INDEX, DEFAULT_NAME, INDEX_SUFFIX, RANK_INDEX
from tensorpost.checkpoint.options import SaveConfig, StorageOptions
from tensorpost.checkpoint.ranks.container import (
    MARKER,
    JoinedRanks,
    digest_of,
    open_rank,
    open_ranks,
    read_index,
)
from tensorpost.checkpoint.ranks.index import OWN_NAME, RANK_FILE, RankFile, RankIndex
from tensorpost.checkpoint.safetensors_files import open_safetensors
from tensorpost.checkpoint.saving import save_with
from tensorpost.engine import DEFAULT_DECODE, DecodeConfig, read
from tensorpost.errors import DecodeError
from tensorpost.registry.registry import Registry
from tensorpost.storage.commit import Commit
from tensorpost.storage.folders import Location, absolute, file_errors, show_location
from tensorpost.storage.opening import open_folder
from tensorpost.wire.limits import DEFAULT_LIMITS, Limits

_TORCH_FILE = re.compile(r"__[0-9]+_[0-9]+\.distcp")
_WRITE_ADVICE = "the old checkpoint is unchanged; check the path, its free space and your access"


class RankFolder:
    """A folder of ranks, which need not exist yet.

    In a save, one process calls `begin`, then every rank calls `write`, and then the first calls
    `finish` on what `begin` gave.
    """

    def __init__(
        self, location: Location, storage_options: StorageOptions = None, key: bytes | None = None
    ) -> None:
        self._location = absolute(location)
        self.folder = open_folder(self._location, storage_options)
        self.config = SaveConfig.of({"storage_options": storage_options, "key": key})

    def begin(self) -> RankCommit:
        """Begin a save. No rank may write its file before this has returned."""
        with self.writing():
            names = {file.name for file in self.folder.files()}
            refuse_other_checkpoint(self.folder, RANK_INDEX, names)
            return RankCommit(self, names)

    def write(
        self, rank: int, count: int, value: object, registry: Registry | None, allow_pickle: bool
    ) -> RankFile:
        """Save a rank's items of a flattened state."""
        config = self.config.replace(registry=registry, allow_pickle=allow_pickle)
        return self.write_with(rank, count, lambda path: save_with(value, path, config))

    def write_with(self, rank: int, count: int, save: Callable[[Location], None]) -> RankFile:
        """Have `save` write a rank's file, and return what the index must say about it."""
        name = f"rank-{rank:05}-of-{count:05}-{os.urandom(8).hex()}.safetensors"
        save(f"{self._location.rstrip('/')}/{name}")
        advice = "another save to this folder may have won a race with this one"
        with file_errors(f"finish the save to {show_location(self._location)}", advice):
            written = self._open(name, DEFAULT_LIMITS, None)
        return RankFile(name, written.spans[0][0].size, digest_of(written))

    def open(self, config: DecodeConfig) -> JoinedRanks:
        """Open the index and all files, for the engine to read."""
        with self._reading():
            index_file = self._open(RANK_INDEX, config.limits, config.key)
            return open_ranks(self.folder, index_file, config.limits, config.key)

    def read_index(self) -> RankIndex:
        """Read the index alone, and check its signature."""
        with self._reading():
            index_file = self._open(RANK_INDEX, DEFAULT_LIMITS, self.config.key)
            if index_file.message.signed and self.config.key is None:
                raise DecodeError("the checkpoint is signed; pass the writer's key= to read it")
            for name in (DEFAULT_NAME, DEFAULT_NAME + INDEX_SUFFIX):  # `load` would prefer these
                if self.folder.read_index(name, 1) is not None:
                    raise DecodeError(
                        f"{show_location(self._location)} holds both {name} and {RANK_INDEX}; "
                        "remove the one that is out of date"
                    )
            return read_index(self.folder, index_file, DEFAULT_LIMITS)

    def peek_index(self) -> RankIndex:
        """Read the index without a key, so that a wrong key does not make it look damaged."""
        with self._reading():
            index_file = self._open(RANK_INDEX, DEFAULT_LIMITS, None)
            return read_index(self.folder, index_file, DEFAULT_LIMITS)

    def lazy_content(
        self, file: RankFile, registry: Registry | None, allow_pickle: bool
    ) -> dict[object, object]:
        """Return the items of a flattened state that are in this file, with `Lazy` arrays."""
        key = self.config.key
        with self._reading():
            rank = open_rank(self.folder, file, DEFAULT_LIMITS, key)
        config = DEFAULT_DECODE.replace(
            lazy=True, key=key, registry=registry, allow_pickle=allow_pickle
        )
        content = read(rank, config)
        if type(content) is not dict:
            raise file.of_another_save()
        file.check_own_name(content.get(OWN_NAME))
        return content

    def remove(self) -> None:
        """Remove the checkpoint and the remains of killed saves, but no file that is not ours."""
        commit = Commit(self.folder, RANK_INDEX)
        names = {file.name for file in self.folder.files()}
        # The marker goes first. Without the index, it would show that a commit has been lost.
        if DCP_INDEX in names and not self.shows_torchs_files(names):
            self.folder.remove(DCP_INDEX)
        if commit.previous is None:
            commit.abandon(filter(RANK_FILE.fullmatch, names))
        else:
            commit.finish(None, files=[], owns=RANK_FILE.fullmatch)
        with contextlib.suppress(Exception):  # a bucket may not allow its uploads to be listed
            self.folder.drop_abandoned(time.time())
        self.folder.remove_if_empty()

    @staticmethod
    def shows_commit(names: Collection[str]) -> bool:
        """Tell by a folder's files whether a save was committed, even if its index is lost."""
        has_marker = DCP_INDEX in names and not RankFolder.shows_torchs_files(names)
        return RANK_INDEX in names or has_marker

    @staticmethod
    def shows_torchs_files(names: Collection[str]) -> bool:
        """Tell whether torch's own writer has saved here. A commit would replace that."""
        return any(map(_TORCH_FILE.fullmatch, names))

    def writing(self) -> AbstractContextManager[None]:
        return file_errors(f"save to {show_location(self._location)}", _WRITE_ADVICE)

    def _reading(self) -> AbstractContextManager[None]:
        return file_errors(f"read {show_location(self._location)}", READ_ADVICE)

    def _open(self, name: str, limits: Limits, key: bytes | None) -> Checkpoint:
        return open_safetensors(self.folder, name, self.folder.reader(name), limits, key)


class RankCommit:
    """One attempt to replace the checkpoint in a folder of ranks."""

    def __init__(self, ranks: RankFolder, names: Collection[str]) -> None:
        self._ranks = ranks
        self._commit = Commit(ranks.folder, RANK_INDEX)
        self._torch_files = list(filter(_TORCH_FILE.fullmatch, names))

    def finish(self, index: RankIndex) -> None:
        """Commit the save, and remove the files of the checkpoint that it replaces.

        Raises:
            ConflictError: Another save has been committed since this one began.
            FileNotFoundError: A rank's file is not in the folder.
        """
        folder, packed = self._ranks.folder, io.BytesIO()
        save_with(index.packed(), packed, self._ranks.config.replace(shared=False))
        files = [file.name for file in index.files]
        self._commit.finish(packed.getvalue(), files=files, owns=RANK_FILE.fullmatch)
        with file_errors(f"write {DCP_INDEX}", "the new checkpoint is committed; save it again"):
            folder.write(DCP_INDEX, [MARKER], len(MARKER))
        self._commit.abandon(self._torch_files)  # the marker has replaced their index
