"""A folder on a disk."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from tensorpost.buffers.memory import Bytes
from tensorpost.errors import FileError, printable
from tensorpost.storage.folders import PARTIAL, Folder, Listed, Reader, partial_name
from tensorpost.transfer.source import Stream

_WRITE_BEHIND = 16 << 20


class LocalReader(Reader):
    def __init__(self, path: str) -> None:
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, "it is a folder", path)
        if not stat.S_ISREG(mode):  # opening a pipe would block
            raise OSError(errno.ESPIPE, "it is not a regular file, so use tensorpost.read", path)
        self.file = io.FileIO(path)
        weakref.finalize(self, self.file.close)
        self.size = os.fstat(self.file.fileno()).st_size
        self._seeking = threading.Lock()

    def open(self, start: int, stop: int) -> Stream:
        return _Range(self, start, stop)

    def read_at(self, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.file.fileno(), [buffer], offset)
        with self._seeking:
            self.file.seek(offset)
            return self.file.readinto(buffer) or 0


class _Range:
    def __init__(self, reader: LocalReader, start: int, stop: int) -> None:
        self._reader, self._offset, self._stop = reader, start, stop

    def wait_readable(self) -> None:
        """A file always is. Having this method lets a download read it in place."""

    def readinto(self, buffer: Any, /) -> int:
        n = self._reader.read_at(self._offset, memoryview(buffer)[: self._stop - self._offset])
        self._offset += n
        return n


class LocalFolder(Folder):
    is_local = True

    def __init__(self, root: str) -> None:
        self._root = os.path.join(os.getcwd(), os.path.expanduser(root))

    def path(self, name: str) -> str:
        return os.path.join(self._root, name)

    def reader(self, name: str) -> LocalReader:
        return LocalReader(self.path(name))

    def is_folder(self, name: str) -> bool:
        return os.path.isdir(self.path(name))

    def write(self, name: str, pieces: Iterable[Bytes], size: int) -> None:
        os.makedirs(self._root, exist_ok=True)
        partial, final = self.path(partial_name()), self.path(name)
        try:
            with open(partial, "xb") as file:
                _try_lock(file.fileno())
                with contextlib.suppress(FileNotFoundError):
                    if not stat.S_ISREG(mode := os.stat(final).st_mode):
                        raise OSError(errno.EEXIST, "it is not a regular file", final)
                    os.chmod(partial, stat.S_IMODE(mode))
                _write_durably(file, pieces)
                if sys.platform == "win32":  # pragma: no cover - it renames no open file
                    file.close()
                os.replace(partial, final)
        except BaseException:
            with contextlib.suppress(OSError):
                os.remove(partial)
            raise
        self.sync()

    @contextlib.contextmanager
    def sole_writer(self, name: str) -> Iterator[None]:
        os.makedirs(self._root, exist_ok=True)
        path = self.path(f".{name}.lock")
        with open(path, "ab") as file:
            # The holder removes the file, so a lock on one that is gone counts for nothing.
            if not _try_lock(file.fileno()) or not os.fstat(file.fileno()).st_nlink:
                raise FileError(
                    f"another save to {printable(name)} is running; let one process save at a time"
                )
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    os.remove(path)

    def sync(self) -> None:
        """Make renames and removals outlast a power cut, where the system can."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self._root, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(self.path(name))

    def files(self) -> list[Listed]:
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self._root) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if entry.is_file():
                        found.append(
                            Listed(entry.name, entry.stat().st_size, entry.stat().st_mtime)
                        )
        return found

    def drop_abandoned(self, before: float) -> int:
        dropped = 0
        for name, size, modified in self.files():
            # An empty one may belong to a writer that has not locked it yet.
            if PARTIAL.fullmatch(name) and modified < (before if size else before - 60):
                with contextlib.suppress(OSError):
                    with open(self.path(name), "rb") as file:
                        abandoned = _try_lock(file.fileno(), without_locks=False)
                    if abandoned:
                        os.remove(self.path(name))
                        dropped += 1
        return dropped


def _write_durably(file: io.BufferedWriter, pieces: Iterable[Bytes]) -> None:
    started = written = 0
    for piece in pieces:
        written += file.write(piece)
        if written - started >= _WRITE_BEHIND and hasattr(os, "posix_fadvise"):
            # On dirty pages this only starts the write to disk, which leaves fsync little to do.
            os.posix_fadvise(file.fileno(), started, written - started, os.POSIX_FADV_DONTNEED)
            started = written
    file.flush()
    os.fsync(file.fileno())


def _try_lock(descriptor: int, without_locks: bool = True) -> bool:
    """A writer holds this lock for as long as it lives."""
    if sys.platform == "win32":  # pragma: no cover - there an open file cannot be removed anyway
        return True
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some network file systems have no locks
        return without_locks and not isinstance(error, BlockingIOError)
    return True
