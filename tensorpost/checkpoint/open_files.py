"""A file that the caller has opened, in place of a path.

It is read from its current position, and left just after the value, so several values can follow
each other. A file that cannot seek is copied to a spool as far as it is read, and no further.
"""

from __future__ import annotations

import contextlib
import io
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from functools import cached_property
from typing import IO, TYPE_CHECKING

from tensorpost.buffers.body import CHUNK_SIZE
from tensorpost.buffers.memory import copy_into
from tensorpost.errors import FileError
from tensorpost.storage.folders import Location, Reader, file_errors
from tensorpost.transfer.source import Stream

if TYPE_CHECKING:
    from typing_extensions import TypeIs

NAME = "the file"  # for errors

_SPOOLED_IN_MEMORY = 32 << 20
_ENDLESS = 1 << 62
# Their files can seek, but to go back they decompress everything again.
_COMPRESSORS = ("gzip", "bz2", "lzma", "zipfile", "compression")


def is_open_file(path: Location | IO[bytes]) -> TypeIs[IO[bytes]]:
    has_methods = any(hasattr(path, method) for method in ("read", "readinto", "write"))
    return has_methods and not isinstance(path, (str, os.PathLike))


def _can_seek(file: IO[bytes]) -> bool:
    if type(file).__module__.partition(".")[0] in _COMPRESSORS:
        return False
    return file.seekable() if hasattr(file, "seekable") else False


def _read_into(file: IO[bytes], buffer: memoryview) -> int:
    """Fill `buffer`, or read up to the end of the file. Return how many bytes came."""
    done = 0
    while done < len(buffer):
        if hasattr(file, "readinto"):
            count = file.readinto(buffer[done:])
        elif (data := file.read(min(CHUNK_SIZE, len(buffer) - done))) is None:
            count = None
        else:
            count = len(data)
            copy_into(buffer, done, data)
        if count is None:
            raise FileError("the file has no bytes ready; it must be blocking")
        if not count:
            break
        done += count
    return done


class OpenFile(Reader):
    """Any range of an open file, counted from where the file stood. Any thread may read it."""

    def __init__(self, file: IO[bytes]) -> None:
        if hasattr(file, "readable") and not file.readable():
            raise io.UnsupportedOperation("it is not readable")
        self._given, self._lock = file, threading.Lock()
        self._stream = None if _can_seek(file) else file  # while it may have more to give
        self._file = file if self._stream is None else io.BytesIO()
        self._start = self._file.tell()

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        """Unless `end_at` has been called, the value is all the rest of the file."""
        self.end_at(_ENDLESS)
        return self.size

    def end_at(self, stop: int) -> None:
        """Make `size` this, or less if the file ends before, and leave the file there."""
        with self._lock:
            self.size = min(stop, self._available(stop))
            self._stream = None
            self._file.seek(self._start + self.size)

    def hand_back(self, start: int) -> IO[bytes]:
        """Return the caller's file, at `start`. Nothing after that may have been read."""
        self.end_at(start)
        return self._given

    def is_current(self) -> bool:
        return True

    def read(self, start: int, n: int) -> bytearray:
        with self._lock:
            data = bytearray(max(0, min(n, self._available(start + n) - start)))
        del data[self.read_at(start, memoryview(data)) :]
        return data

    def open(self, start: int, stop: int) -> Stream:
        return _Range(self, start, stop)

    def read_at(self, offset: int, buffer: memoryview) -> int:
        advice = "keep it open until its Lazys are fetched"
        with self._lock, file_errors("read the file", advice), self._position_kept():
            self._file.seek(self._start + offset)
            return _read_into(self._file, buffer)

    @contextlib.contextmanager
    def _position_kept(self) -> Iterator[None]:
        """A Lazy may be fetched when the caller has gone on to the next value."""
        position = self._file.tell()
        try:
            yield
        finally:
            self._file.seek(position)

    def _available(self, stop: int) -> int:
        """Return how many bytes can be read. A stream is first spooled up to `stop`."""
        with self._position_kept():
            self._file.seek(0, io.SEEK_END)
            size = self._file.tell() - self._start
        while self._stream is not None and size < stop:
            piece = memoryview(bytearray(min(CHUNK_SIZE, stop - size)))
            count = _read_into(self._stream, piece)
            if size + count > _SPOOLED_IN_MEMORY and isinstance(self._file, io.BytesIO):
                spooled, self._file = self._file.getvalue(), tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                self._file.write(spooled)
            self._file.seek(size)
            size += self._file.write(piece[:count])
            if count < len(piece):
                self._stream = None
        return size


class _Range:
    def __init__(self, file: OpenFile, start: int, stop: int) -> None:
        self._file, self._offset, self._stop = file, start, stop

    def wait_readable(self) -> None:
        """A file always is. Having this method lets a download read it in place."""

    def readinto(self, buffer: memoryview, /) -> int:
        count = self._file.read_at(self._offset, memoryview(buffer)[: self._stop - self._offset])
        self._offset += count
        return count
