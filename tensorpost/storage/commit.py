"""`Commit`: replace a set of files in one step, and remove the files that this makes useless."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping

from tensorpost.errors import ConflictError, MissingFileError, printable
from tensorpost.storage.folders import (
    Folder,
    Location,
    Permissions,
    file_errors,
    show_location,
)
from tensorpost.storage.opening import open_folder
from tensorpost.transfer.provider import conflict

_ADVICE = "check the location, its free space and your access to it"


class Commit:
    """One attempt to replace the index in a folder, and with it the files that the index names.

    Make it before the first data file is written, and give the data files names that no other
    writer uses. Of two attempts that overlap, the first to finish wins.

    Args:
        folder: A folder's path, or an fsspec URL.
        index: The name of the index in that folder.
        storage_options: Options for fsspec's file system, such as credentials.

    Raises:
        TransferError: The index cannot be read. One that does not exist yet is no error.

    Example:
        ```python
        commit = Commit("run", "latest")
        name = f"part-{uuid.uuid4().hex}.safetensors"
        tp.save(state, f"run/{name}")
        commit.finish(name.encode(), files=[name], owns=lambda n: n.startswith("part-"))
        ```
    """

    previous: bytes | None
    """The index as it was when this attempt began, or None if there was none."""

    def __init__(
        self,
        folder: Location | Folder,
        index: str,
        *,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        if not isinstance(folder, Folder):
            folder = open_folder(folder, storage_options)
        self._folder, self._index = folder, index
        self._shown = show_location(folder.path(index))
        with file_errors(f"read {self._shown}", _ADVICE):
            self.previous = folder.read_index(index)

    def finish(
        self,
        data: bytes | None,
        *,
        files: Collection[str],
        owns: Callable[[str], object],
        permissions: Permissions | None = None,
    ) -> None:
        """Replace the index, and then remove the data files of earlier and rival attempts.

        Args:
            data: The new index, or None to remove it.
            files: The data files that the new index names.
            owns: Tells whether a file's name is that of a data file of this index. No other file
                is ever removed.
            permissions: The mode and group for the index on a disk. By default, the old one's.

        Raises:
            ConflictError: Another writer has replaced the index meanwhile. `files` are removed.
            FileNotFoundError: One of `files` is not in the folder. The others are removed.
            TransferError: The folder failed. Either index may be in place, so all files stay.
        """
        folder = self._folder
        with file_errors(f"write {self._shown}", _ADVICE):
            # The listing comes first. Whoever wrote a listed file read the index before our
            # replacement, and so can no longer commit. A later file may be the next writer's.
            listed = {file.name for file in folder.files()}
            try:
                self._check_present(set(files) - listed)
                folder.replace(self._index, data, self.previous, permissions=permissions)
            except (ConflictError, MissingFileError):
                self.abandon(files)
                raise
        if data != self.previous:  # an unchanged index stops no rival
            self.abandon(filter(owns, listed - {self._index, *files}))

    def abandon(self, files: Iterable[str]) -> None:
        """Remove data files that no index names, as after a failure. Errors are ignored."""
        for name in files:
            with contextlib.suppress(Exception):  # the next commit tries again
                self._folder.remove(name)

    def _check_present(self, missing: set[str]) -> None:
        if not missing:
            return
        if self._folder.read_index(self._index) != self.previous:  # the winner has removed them
            raise conflict(self._index)
        raise MissingFileError(
            f"{printable(min(missing))} is not in the folder of {self._shown}, so nothing was "
            "committed; all ranks must write to one shared folder"
        )
