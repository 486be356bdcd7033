"""The bytes under a pickle: ranges of files, compressed streams, and a cursor over either."""

from __future__ import annotations

import importlib
import io
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Protocol

from tensorpost.buffers.memory import Bytes
from tensorpost.errors import CorruptError, TensorpostError, require
from tensorpost.transfer.source import PieceStream, Stream
from tensorpost.wire.limits import Limits, exceeded

STEP = 1 << 20
LONG_RUN = 4096  # shorter runs of bytes cost less to keep than to read again
_BUFFER = 64 << 10
_REMOTE_FAILURES = ConnectionError, TimeoutError, PermissionError, FileNotFoundError


class File(Protocol):
    """Bytes that can be read at any offset, by several threads at once."""

    @property
    def size(self) -> int: ...

    def open(self, start: int, stop: int) -> Stream: ...

    def read(self, start: int, n: int) -> Bytes | bytearray: ...


@dataclass(frozen=True, slots=True, eq=False)
class Extent:
    """A range of a file that has not been read. It is a `File` itself."""

    file: File
    offset: int
    size: int

    def part(self, offset: int, size: int) -> Extent:
        """A range inside this one. Raises ValueError if it does not fit."""
        if offset < 0 or size < 0 or offset + size > self.size:
            raise ValueError("its data lies outside its storage")
        return Extent(self.file, self.offset + offset, size)

    def open(self, start: int, stop: int) -> Stream:
        return self.file.open(self.offset + start, self.offset + stop)

    def read(self, start: int, n: int) -> Bytes:
        """These bytes, or fewer at the end of the range."""
        n = min(n, self.size - start)
        data = memoryview(self.file.read(self.offset + start, n) if n > 0 else b"")
        if len(data) < n:
            raise cut_off()
        return data

    def content(self) -> bytes:
        return bytes(self.read(0, self.size))


def close(stream: Stream) -> None:
    """Close a stream, if it has that optional method."""
    getattr(stream, "close", lambda: None)()


def whole(file: File) -> Extent:
    return Extent(file, 0, file.size)


def in_steps(file: File, start: int, stop: int) -> Stream:
    """A stream over a file that can only `read`."""
    steps = range(start, stop, STEP)
    return PieceStream(memoryview(file.read(at, min(STEP, stop - at))) for at in steps)


def cut_off() -> CorruptError:
    return CorruptError("it is truncated: its download or copy was cut off, so get it again")


@contextmanager
def damage_as(text: str) -> Iterator[None]:
    """Turn the errors of `zipfile` and the decompressors, which each has its own, into ours."""
    try:
        yield
    except (TensorpostError, MemoryError):
        raise
    except EOFError:
        raise cut_off() from None
    except Exception as error:
        # A failure of the disk has a number, and one of a server a class of its own.
        if getattr(error, "errno", None) or isinstance(error, _REMOTE_FAILURES):
            raise
        raise CorruptError(f"{text}; get it again") from error


class MemoryFile:
    """Bytes that the pickle held among its opcodes."""

    def __init__(self, data: Bytes) -> None:
        self._data, self.size = memoryview(data), len(data)

    def open(self, start: int, stop: int) -> Stream:
        return PieceStream(iter([self._data[start:stop]]))

    def read(self, start: int, n: int) -> Bytes:
        return self._data[start : start + n]


class Spool:
    """A temporary file for data that comes from a stream, which cannot be read twice."""

    def __init__(self, limits: Limits) -> None:
        self._file = tempfile.SpooledTemporaryFile(8 * STEP)  # noqa: SIM115 - it outlives the call
        weakref.finalize(self, self._file.close)
        self._limits, self._lock, self.size = limits, threading.Lock(), 0

    def append(self, read: Callable[[int], bytes], size: int | None = None) -> Extent:
        """Copy `size` bytes to the end, or all. Space is taken as they come, not as announced."""
        start = self.size
        self._check(start + (size or 0))
        while piece := read(STEP if size is None else min(STEP, start + size - self.size)):
            self._check(self.size + len(piece))
            with self._lock:
                self._file.seek(self.size)
                self.size += self._file.write(piece)
        if size is not None and self.size < start + size:
            raise cut_off()
        return Extent(self, start, self.size - start)

    def _check(self, size: int) -> None:
        if size > self._limits.max_bytes:
            raise exceeded(self._limits, "max_bytes", size)

    def open(self, start: int, stop: int) -> Stream:
        return in_steps(self, start, stop)

    def read(self, start: int, n: int) -> Bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(n)


class _RawExtent(io.RawIOBase):
    """An extent as a raw binary file, for the standard library's readers."""

    def __init__(self, extent: Extent) -> None:
        self._extent, self._position = extent, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._extent.size)[whence]
        if position < 0:
            raise OSError("a position lies before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._extent.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def as_stream(extent: Extent) -> IO[bytes]:
    return io.BufferedReader(_RawExtent(extent), _BUFFER)


class _Inflater(io.RawIOBase):
    """A zlib stream as a file. The standard library has such a class only for gzip."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._state = stream, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        state, data = self._state, b""
        while not data and not state.eof:
            compressed = state.unconsumed_tail or self._stream.read(_BUFFER)
            data = state.decompress(compressed, len(buffer))
            if not compressed and not data and not state.eof:
                raise EOFError
        buffer[: len(data)] = data
        return len(data)


def _opener(module: str, extra: str | None = None) -> Callable[[IO[bytes]], IO[bytes]]:
    def open_stream(stream: IO[bytes]) -> IO[bytes]:
        purpose = f"a file that is compressed with {module.partition('.')[0]}"
        library = require(module, extra, purpose) if extra else importlib.import_module(module)
        return io.BufferedReader(library.open(stream, "rb"), _BUFFER)

    return open_stream


# By their first bytes, the compressions that joblib and pandas write.
DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], IO[bytes]]] = {
    b"\x1f\x8b": _opener("gzip"),
    b"BZh": _opener("bz2"),
    b"\xfd7zXZ": _opener("lzma"),
    b"\x5d\x00\x00": _opener("lzma"),
    b"\x04\x22\x4d\x18": _opener("lz4.frame", "compress"),
    b"\x28\xb5\x2f\xfd": _opener("zstandard", "compress"),
    **dict.fromkeys(
        (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"),
        lambda stream: io.BufferedReader(_Inflater(stream), _BUFFER),
    ),
}


class Cursor:
    """Reads a pickle from start to end, and sets its long runs of bytes aside as extents.

    Args:
        stream: The bytes, at the position where the pickle starts.
        origin: The extent that `stream` reads, or the spool to use if it cannot seek.
        count: Is told of all bytes that are read into memory, and may refuse them.
    """

    def __init__(
        self, stream: IO[bytes] | io.RawIOBase, origin: Extent | Spool, count: Callable[[int], None]
    ) -> None:
        self._stream, self._origin, self._count = stream, origin, count
        self._has_crlf: bool | None = None

    def read(self, n: int) -> bytes:
        """Exactly `n` bytes."""
        if n <= STEP:
            data = self._stream.read(n)
            if len(data) != n:
                raise cut_off()
            self._count(n)
            return data
        # In steps, so that a forged length takes no memory beyond the bytes that are there.
        return b"".join([self.read(min(STEP, n - done)) for done in range(0, n, STEP)])

    def readline(self) -> bytes:
        pieces = [b""]
        while not pieces[-1].endswith(b"\n"):
            pieces.append(self._stream.readline(STEP))
            if not pieces[-1]:
                raise cut_off()
            self._count(len(pieces[-1]))
        line = b"".join(pieces)
        # On Windows, Python 2 wrote protocol 0 to text files, which end each line with CR LF.
        if self._has_crlf is None:
            self._has_crlf = line.endswith(b"\r\n")
        return line.removesuffix(b"\r\n") + b"\n" if self._has_crlf else line

    def skip(self, n: int) -> Extent:
        """Step over `n` bytes, and return where they can be read later."""
        if isinstance(self._origin, Spool):
            return self._origin.append(self._stream.read, n)
        start = self._stream.tell()
        if not 0 <= n <= self._origin.size - start:
            raise cut_off()
        self._stream.seek(n, io.SEEK_CUR)
        return self._origin.part(start, n)

    def at_end(self) -> bool:
        """Whether nothing follows. A compressed stream checks its own checksum here."""
        return not self._stream.read(_BUFFER).strip()  # an editor may add a line break
