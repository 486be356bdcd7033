"""Reading a file on a disk."""

from __future__ import annotations

import contextlib
import errno
import io
import mmap
import os
import stat
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from tensorpost.buffers.memory import scratch
from tensorpost.storage.folders import Reader, replaced
from tensorpost.transfer.source import Stream


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _is_scarce(descriptor: int) -> bool:
    """A new descriptor is the lowest free one, so its number says how many are in use."""
    if sys.platform == "win32":  # pragma: no cover - its limit is 8,192
        return descriptor > 2048
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 0 < limit < 3 * descriptor  # mapping a file takes another, and the program needs some


class LocalReader(Reader):
    """A file that is held open, so that it keeps its content if it is replaced."""

    def __init__(self, path: str) -> None:
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, "it is a folder", path)
        if not stat.S_ISREG(mode):  # opening a pipe would block
            raise OSError(errno.ESPIPE, "it is not a regular file, so use tensorpost.read", path)
        self._path, self._file = path, io.FileIO(path)
        weakref.finalize(self, self._file.close)
        status = os.fstat(self._file.fileno())
        self.size, self._version = status.st_size, _version(status)
        self._seeking = threading.Lock()

    def is_current(self) -> bool:
        try:
            return _version(os.stat(self._path)) == self._version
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
        """One read, which may be short. Several threads may call it at once."""
        with self._opened() as file:
            try:
                if hasattr(os, "preadv"):
                    return os.preadv(file.fileno(), [buffer], offset)
                with self._seeking:
                    file.seek(offset)
                    return file.readinto(buffer) or 0
            except OSError as error:
                if error.errno == errno.ESTALE:  # NFS keeps no file that another machine removed
                    raise replaced() from error
                raise

    def _fill(self, start: int, buffer: memoryview) -> int:
        done = 0
        while done < len(buffer) and (count := self.read_at(start + done, buffer[done:])):
            done += count
        return done

    @contextlib.contextmanager
    def _opened(self) -> Iterator[io.FileIO]:
        if not self._file.closed:
            yield self._file
            return
        try:
            file = io.FileIO(self._path)
        except FileNotFoundError:
            raise replaced() from None
        with file:
            if _version(os.fstat(file.fileno())) != self._version:
                raise replaced()
            yield file


class _Range:
    """Some of a file as a stream."""

    def __init__(self, reader: LocalReader, start: int, stop: int) -> None:
        self._reader, self._offset, self._stop = reader, start, stop

    def wait_readable(self) -> None:
        """A file always is. Having this method lets a download read it in place."""

    def readinto(self, buffer: Any, /) -> int:
        n = self._reader.read_at(self._offset, memoryview(buffer)[: self._stop - self._offset])
        self._offset += n
        return n
