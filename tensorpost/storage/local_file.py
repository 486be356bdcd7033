"""Reading a file on a disk."""

from __future__ import annotations

import errno
import io
import mmap
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from tensorpost.buffers.memory import scratch
from tensorpost.storage.folders import Reader, replaced
from tensorpost.transfer.source import Stream

T = TypeVar("T")

STALE_TRIES = 8


def _despite_stale_handles(attempt: Callable[[], T]) -> T:
    """Try again after ESTALE, with which NFS says that a file it had cached was replaced."""
    for _ in range(STALE_TRIES):
        try:
            return attempt()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    raise replaced()


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _is_scarce(descriptor: int) -> bool:
    """Tell whether descriptors are running out. A new one's number is how many are in use."""
    if sys.platform == "win32":  # pragma: no cover - its limit is 8,192
        return descriptor > 2048
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 0 < limit < 3 * descriptor  # mapping a file takes another, and the program needs some


class LocalReader(Reader):
    """A file that is held open, so that it keeps its content if it is replaced."""

    def __init__(self, path: str) -> None:
        self._path, self._seeking = path, threading.Lock()
        _despite_stale_handles(self._open)

    def _open(self) -> None:
        path = self._path
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, "it is a folder", path)
        if not stat.S_ISREG(mode):  # opening a pipe would block
            raise OSError(errno.ESPIPE, "it is not a regular file, so use tensorpost.read", path)
        self._file = io.FileIO(path)
        weakref.finalize(self, self._file.close)
        status = os.fstat(self._file.fileno())
        self.size, self.version = status.st_size, _version(status)

    def is_current(self) -> bool:
        try:
            return _version(os.stat(self._path)) == self.version
        except FileNotFoundError:
            return False

    def spare_descriptor(self) -> None:
        if _is_scarce(self._file.fileno()):
            self._file.close()

    def open(self, start: int, stop: int) -> Stream:
        return _Range(self, start, stop)

    def read(self, start: int, n: int) -> bytearray:
        data = bytearray(max(0, min(n, self.size - start)))
        del data[self._fill(start, memoryview(data)) :]
        return data

    def map(self) -> memoryview:
        if self._file.closed:  # a mapping would keep a descriptor too
            copy = scratch(self.size)
            return copy[: self._fill(0, copy)]
        return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY))

    def read_at(self, offset: int, buffer: memoryview) -> int:
        """Read once, perhaps fewer bytes than fit. Several threads may call this at once."""
        if not self._file.closed:
            try:
                return self._read_from(self._file, offset, buffer)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        return _despite_stale_handles(lambda: self._read_by_name(offset, buffer))

    def _read_from(self, file: io.FileIO, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(file.fileno(), [buffer], offset)
        with self._seeking:
            file.seek(offset)
            return file.readinto(buffer) or 0

    def _read_by_name(self, offset: int, buffer: memoryview) -> int:
        """Open the file again for one read, which is refused unless it is still the same file."""
        try:
            file = io.FileIO(self._path)
        except FileNotFoundError:
            raise replaced() from None
        with file:
            if _version(os.fstat(file.fileno())) != self.version:
                raise replaced()
            return self._read_from(file, offset, buffer)

    def _fill(self, start: int, buffer: memoryview) -> int:
        done = 0
        while done < len(buffer) and (count := self.read_at(start + done, buffer[done:])):
            done += count
        return done


class _Range:
    """Some of a file as a stream."""

    def __init__(self, reader: LocalReader, start: int, stop: int) -> None:
        self._reader, self._offset, self._stop = reader, start, stop

    def wait_readable(self) -> None:
        """Return at once. Having this method lets a download read the file in place."""

    def readinto(self, buffer: memoryview, /) -> int:
        n = self._reader.read_at(self._offset, memoryview(buffer)[: self._stop - self._offset])
        self._offset += n
        return n
