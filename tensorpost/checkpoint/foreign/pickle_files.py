"""One pickled value in a file, whichever tool wrote it and however it is compressed."""

from __future__ import annotations

import io
import re
from typing import IO

from tensorpost.checkpoint.foreign.archives import ZIP_MAGICS, Archive
from tensorpost.checkpoint.foreign.files import (
    DECOMPRESSORS,
    LONG_RUN,
    Cursor,
    Extent,
    Spool,
    as_stream,
    damage_as,
    whole,
)
from tensorpost.checkpoint.foreign.records import Name
from tensorpost.checkpoint.foreign.torch_files import LEGACY_MAGIC, read_archive, read_legacy
from tensorpost.checkpoint.foreign.unpickling import record
from tensorpost.errors import DecodeError, LimitError
from tensorpost.wire.budget import Budget
from tensorpost.wire.foreign import is_safetensors, recognise
from tensorpost.wire.limits import Limits, exceeded

SNIFFED = 64  # how many of a file's first bytes tell its kind
_FREE_BYTES = 4 << 20
_MOST_INFLATION = 200  # the opcodes of honest pickles shrink by a few times, rarely by a hundred

# Protocols 0 and 1 have no mark of their own. These are the ways in which their pickles start.
_OLD_START = re.compile(
    rb"[(\]})]+[(\]}dlqpcitKMJGIFLSVXUTN.]|[ci][\w.]+\r?\n|[IFL]-?[\d.eEinfaL+-]+\r?\n|"
    rb"S['\"]|V[^\n]*\np\d|V[^\n]{60}|L-?\d{60}|"
    rb"N\.$|X....(?:.*q\x00|.{50})|K.\.$|M..\.$|J....\.$|G........\.$",
    re.DOTALL,
)


def _starts_pickle(start: bytes) -> bool:
    if start[:1] == b"\x80":
        return start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")
    return _OLD_START.match(start) is not None


def is_pickle_file(start: bytes) -> bool:
    """Whether a file with these first bytes is a pickle, or an archive that may hold one."""
    is_packed = start.startswith((*ZIP_MAGICS, *DECOMPRESSORS))
    return not is_safetensors(start) and (is_packed or _starts_pickle(start))


class _Resumed(io.RawIOBase):
    """A stream with its first bytes put back. It reads nothing before it is asked to."""

    def __init__(self, start: bytes, stream: IO[bytes]) -> None:
        self._start, self._stream = io.BytesIO(start), stream

    def read(self, size: int = -1, /) -> bytes:
        data = self._start.read(size)
        while len(data) < size and (more := self._stream.read(size - len(data))):
            data += more
        return data


class PickleReader:
    """Reads the pickles of one checkpoint, and collects what is known about them.

    Attributes:
        names: Every name that they ask for.
        has_checksums: Whether all of them were in archives or streams that have checksums.
        size: How many bytes of files they took.
    """

    def __init__(self, limits: Limits, budget: Budget) -> None:
        self.names: dict[str, Name] = {}
        self.has_checksums, self.size = True, 0
        self._limits, self._budget, self._spool = limits, budget, Spool(limits)
        self._held = self._next_check = 0

    def _hold(self, size: int) -> None:
        """Count opcodes and their arguments. They become objects, and earn the budget for that."""
        self._held += size
        if self._held < self._next_check:
            return
        if self._held > self._limits.max_tree_bytes:
            raise exceeded(self._limits, "max_tree_bytes", max(self._held, self.size))
        if self._held > _FREE_BYTES + _MOST_INFLATION * self.size:
            raise LimitError(
                f"its pickle is over {_MOST_INFLATION} times the size of the compressed file; "
                "if you trust it, decompress it first"
            )
        self._budget.allow(self._held, self.size + self._spool.size)
        self._next_check = min(self._held + LONG_RUN, self._limits.max_tree_bytes + 1)

    def read(self, extent: Extent) -> object:
        """Return the record of the one value that fills `extent`."""
        self.size, self._next_check = self.size + extent.size, 0
        start = bytes(extent.read(0, SNIFFED))
        if start.startswith(ZIP_MAGICS):
            return self._read_zip(Archive(extent, self._spool))
        for magic, decompress in DECOMPRESSORS.items():
            if start.startswith(magic):
                return self._read_compressed(decompress(as_stream(extent)))
        self.has_checksums = False
        return self._read_all(Cursor(as_stream(extent), extent, self._hold))

    def read_next(self, stream: IO[bytes], start: bytes) -> object:
        """Return the record of the next value in a stream, of which `start` has been read."""
        rest = _Resumed(start, stream)
        if start.startswith((*ZIP_MAGICS, *DECOMPRESSORS)):  # these end only with the file
            return self.read(self._spool.append(rest.read))

        def count(size: int) -> None:
            self.size += size
            self._hold(size)

        self.has_checksums = False
        return self._read_one(Cursor(rest, self._spool, count))

    def _read_zip(self, archive: Archive) -> object:
        self.has_checksums &= archive.has_crcs
        if len(archive.names) == 1:  # as pandas writes to a name that ends in .zip
            inner = whole(archive.record(archive.names[0], verified=True))
            if _starts_pickle(bytes(inner.read(0, SNIFFED))):
                return self._read_all(Cursor(as_stream(inner), inner, self._hold))
        return read_archive(archive, self.names, self._hold)

    def _read_compressed(self, stream: IO[bytes]) -> object:
        with damage_as("its compressed data is damaged"):
            start = stream.peek(SNIFFED)[:SNIFFED]  # type: ignore[attr-defined]
            if start.startswith(ZIP_MAGICS):  # its directory is at its end
                return self._read_zip(Archive(self._spool.append(stream.read), self._spool))
            if is_safetensors(start) or not _starts_pickle(start):
                found = recognise(start) or "no pickle"
                raise DecodeError(f"decompress it first: what it holds is {found}")
            return self._read_all(Cursor(stream, self._spool, self._hold))

    def _read_one(self, cursor: Cursor) -> object:
        value = record(cursor, self.names)
        is_legacy = type(value) is int and value == LEGACY_MAGIC
        return read_legacy(cursor, self.names) if is_legacy else value

    def _read_all(self, cursor: Cursor) -> object:
        value = self._read_one(cursor)
        if not cursor.at_end():
            raise DecodeError(
                'more follows its first pickle; open it with open(path, "rb"), and call '
                "tensorpost.load on that file once for each value"
            )
        return value
