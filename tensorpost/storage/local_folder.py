"""A folder on a disk, which several machines may share.

A file is written under a temporary name, flushed to the disk, and renamed. Its writer holds a lock
on it, so a temporary file that can be locked was abandoned. On GPFS, Lustre and NFS a lock may be
seen by one machine only, so temporary names hold the ID of their machine, and another machine's
files are judged by their age too.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterable

from tensorpost.buffers.memory import Bytes
from tensorpost.storage.folders import (
    CLAIM,
    PARTIAL,
    Content,
    Folder,
    Listed,
    Permissions,
    ReplacedError,
    absolute,
    machine_id,
    partial_name,
)
from tensorpost.storage.local_file import STALE_TRIES, LocalReader
from tensorpost.storage.locks import try_lock
from tensorpost.transfer.provider import conflict

_WRITE_BEHIND = 16 << 20


class LocalFolder(Folder):
    """A directory, which is created by the first write."""

    is_local = True
    can_rewrite_start = True

    def __init__(self, root: str) -> None:
        self._root = absolute(root)

    def path(self, name: str) -> str:
        return os.path.join(self._root, name)

    def reader(self, name: str) -> LocalReader:
        return LocalReader(self.path(name))

    def read_latest(self, name: str, most: int | None = None) -> bytes:
        def read() -> bytes:
            reader = self.reader(name)
            return bytes(reader.read(0, most or reader.size))

        for _ in range(STALE_TRIES):
            with contextlib.suppress(ReplacedError):  # on NFS, by another machine
                return read()
        return read()

    def is_folder(self, name: str) -> bool:
        return os.path.isdir(self.path(name))

    def link_target(self, name: str) -> str | None:
        if not name or not os.path.islink(self.path(name)):
            return None
        with contextlib.suppress(FileNotFoundError):
            os.stat(self.path(name))  # raises for a loop of links
        return os.path.realpath(self.path(name))

    def permissions(self, names: Iterable[str]) -> Permissions | None:
        found = None
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self.path(name))
                mode, group = found or (0o7777, status.st_gid)
                found = Permissions(mode & stat.S_IMODE(status.st_mode), group)
        return found

    def write(
        self,
        name: str,
        pieces: Iterable[Bytes],
        size: int,
        *,
        final_start: Callable[[], bytes] | None = None,
        permissions: Permissions | None = None,
        exclusive: bool = False,
    ) -> None:
        self._store(name, pieces, final_start, permissions, _create if exclusive else os.replace)
        self.sync()

    def _store(
        self,
        name: str,
        pieces: Iterable[Bytes],
        final_start: Callable[[], bytes] | None,
        permissions: Permissions | None,
        rename: Callable[[str, str], None],
    ) -> None:
        os.makedirs(self._root, exist_ok=True)
        partial, final = self.path(partial_name()), self.path(name)
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(os.stat(final).st_mode):
                raise OSError(errno.EEXIST, "it is not a regular file", final)
        permissions = permissions or self.permissions([name])
        mode = 0o666 if permissions is None else 0o600  # private until it is complete
        try:
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
                try_lock(file.fileno())
                _write_behind(file, pieces)
                if final_start is not None:
                    file.seek(0)
                    file.write(final_start())
                file.flush()
                if permissions is not None:
                    _set_permissions(partial, permissions)
                flush_to_disk(file.fileno())
                if sys.platform == "win32":  # pragma: no cover - it renames no open file
                    file.close()
                rename(partial, final)
        except BaseException:
            with contextlib.suppress(OSError):
                os.remove(partial)
            raise

    def _stake(self, claim: str, content: Content | None, permissions: Permissions | None) -> None:
        if content is None:  # the file is moved into this folder, which fails once it is revoked
            os.mkdir(self.path(claim))
        else:
            self._store(claim, content.pieces(), content.final_start, permissions, os.replace)

    def _redeem(self, claim: str, name: str, content: Content | None) -> None:
        if content is None:
            os.replace(self.path(name), os.path.join(self.path(claim), "removed"))
        else:
            os.replace(self.path(claim), self.path(name))
        self.sync()

    def _revoke(self, claim: str) -> None:
        if not self.is_folder(claim):
            return self.remove(claim)
        try:
            os.rmdir(self.path(claim))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                raise
            shutil.rmtree(self.path(claim), ignore_errors=True)  # it has been redeemed

    def _names(self) -> list[str]:
        return os.listdir(self._root)

    def sync(self) -> None:
        """Make renames and removals outlast a power cut, where the system can."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self._root, os.O_RDONLY)
            try:
                flush_to_disk(descriptor)
            finally:
                os.close(descriptor)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(self.path(name))

    def files(self) -> list[Listed]:
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self._root) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):  # it has just gone, or is a broken link
                    if entry.is_file():
                        status = entry.stat()
                        found.append(Listed(entry.name, status.st_size, status.st_mtime))
        return found

    def folders(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return [n for n in self._names() if self.is_folder(n) and not CLAIM.fullmatch(n)]
        return []

    def child(self, name: str) -> Folder:
        return LocalFolder(self.path(name))

    def _remove_folder(self) -> None:
        os.rmdir(self._root)

    def drop_abandoned(self, before: float, *, grace: float = 0) -> int:
        dropped, here = 0, machine_id()
        for name, size, modified in self.files():
            partial = PARTIAL.fullmatch(name)
            # An empty one may belong to a writer that has not locked it yet.
            if partial is None or modified >= (before if size else before - 60):
                continue
            with contextlib.suppress(OSError):
                with open(self.path(name), "r+b") as file:
                    locked = try_lock(file.fileno())
                is_dead = locked and partial["machine"] == here
                if is_dead or (locked is not False and modified < before - grace):
                    os.remove(self.path(name))
                    dropped += 1
        return dropped


def _create(partial: str, final: str) -> None:
    """Rename a file, unless its new name is taken."""
    try:
        try:
            os.link(partial, final)
        except FileExistsError:
            raise
        except OSError:  # FAT and most FUSE file systems have no hard links
            open(final, "xb").close()
            return os.replace(partial, final)
    except FileExistsError:
        raise conflict(os.path.basename(final)) from None
    os.remove(partial)


def _set_permissions(path: str, permissions: Permissions) -> None:
    """Set a file's group and mode, unless the file system gives all files the same."""
    mode = permissions.mode
    if os.stat(path).st_gid != permissions.group:
        try:
            os.chown(path, -1, permissions.group)
        except OSError:  # our own group must not gain what the old one had
            mode &= ~0o070 | (mode & 0o007) << 3
    with contextlib.suppress(OSError):
        os.chmod(path, mode)


def _write_behind(file: io.BufferedWriter, pieces: Iterable[Bytes]) -> None:
    started = written = 0
    for piece in pieces:
        written += file.write(piece)
        if written - started >= _WRITE_BEHIND and hasattr(os, "posix_fadvise"):
            # On dirty pages this only starts the write to disk, which leaves fsync little to do.
            os.posix_fadvise(file.fileno(), started, written - started, os.POSIX_FADV_DONTNEED)
            started = written


def flush_to_disk(descriptor: int) -> None:
    """Return when the data would outlast a power cut."""
    if sys.platform == "darwin":  # its fsync leaves the data in the drive's cache
        import fcntl

        with contextlib.suppress(OSError):  # network file systems have only fsync
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)
