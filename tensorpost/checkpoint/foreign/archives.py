"""Zip archives whose records are read a range at a time, with their CRCs checked.

`zipfile` reads the directory. Its own streams are not used for stored records, because they cannot
read into an array, or be read by several threads at once.
"""

from __future__ import annotations

import struct
import threading
import zipfile
from bisect import bisect_left, bisect_right
from functools import cached_property

from zlib_ng import zlib_ng

from tensorpost.buffers.memory import Bytes
from tensorpost.checkpoint.foreign.files import (
    STEP,
    Extent,
    File,
    Spool,
    as_stream,
    close,
    cut_off,
    damage_as,
)
from tensorpost.errors import CorruptError, DecodeError, printable
from tensorpost.transfer.source import Stream

ZIP_MAGICS = b"PK\x03\x04", b"PK\x05\x06"  # the second is an empty archive

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1


class Archive:
    """The directory of a zip archive."""

    def __init__(self, extent: Extent, spool: Spool) -> None:
        text = "it is a zip archive that is truncated or damaged: its directory cannot be read"
        with damage_as(text):
            self._zip = zipfile.ZipFile(as_stream(extent))
        self._extent, self._spool = extent, spool
        # macOS adds a folder of its own to what it compresses.
        members = (m for m in self._zip.infolist() if not m.filename.startswith("__MACOSX/"))
        self._members = {
            member.filename: member for member in members if member.filename[-1:] != "/"
        }
        self.names = list(self._members)
        # After `set_crc32_options(False)`, torch writes 0 for every record.
        self.has_crcs = any(member.CRC for member in self._members.values())
        if sum(member.compress_size for member in self._members.values()) > extent.size:
            raise CorruptError("its records overlap, or do not fit in it; get it again")

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def describe(self) -> str:
        """What this archive is, if torch.save did not write it, and how to read it."""
        if all(name.endswith(".npy") for name in self.names):
            return "an .npz archive; read it with numpy.load, or run `tensorpost convert`"
        if any(
            name.endswith(("/archive_format", "serialized_state_dict.pt")) for name in self.names
        ):
            return "a torch.export archive, which holds a program; read it with torch.export.load"
        if any("/.data/" in name for name in self.names):
            return "a torch.package archive, which holds code; read it with torch.package"
        return "a zip archive that torch.save did not write; unpack it, and name a file in it"

    def record(self, name: str, verified: bool = False) -> File:
        """A member's bytes. If it must be `verified`, all of them are checked first."""
        member = self._members[name]
        if member.flag_bits & _ENCRYPTED:
            raise DecodeError("it is a zip archive with a password; unpack it first")
        if member.compress_type != zipfile.ZIP_STORED:
            return self._inflated(member)
        found = Record(self._extent, member, self.has_crcs)
        if verified:
            found.verify()
        return found

    def _inflated(self, member: zipfile.ZipInfo) -> File:
        text = f"its record {printable(member.filename)} is damaged"
        with damage_as(text), self._zip.open(member) as stream:
            return self._spool.append(stream.read, member.file_size)


def _damaged(member: zipfile.ZipInfo) -> CorruptError:
    return CorruptError(f"its record {printable(member.filename)} is damaged; get it again")


class Record:
    """A stored member. Its CRC is checked as soon as its reads, in any order, have covered it."""

    def __init__(self, archive: Extent, member: zipfile.ZipInfo, has_crc: bool) -> None:
        self._archive, self._member, self._has_crc = archive, member, has_crc
        self.size = member.file_size
        self._lock, self._is_damaged = threading.Lock(), False
        # The start, the stop and the CRC of each range that has been read, in order and apart.
        self._ranges: list[tuple[int, int, int]] = []

    @cached_property
    def extent(self) -> Extent:
        """Where its bytes are. This takes a read, so it waits until they are wanted."""
        start = self._member.header_offset
        try:
            header = self._archive.part(start, _LOCAL_HEADER.size).content()
            magic, name_size, extra_size = _LOCAL_HEADER.unpack(header)
            if magic == ZIP_MAGICS[0] and self.size == self._member.compress_size:
                return self._archive.part(start + len(header) + name_size + extra_size, self.size)
        except ValueError:
            raise cut_off() from None
        raise _damaged(self._member)

    def open(self, start: int, stop: int) -> Stream:
        stream = self.extent.open(start, stop)
        return _Summing(stream, self, start) if self._has_crc else stream

    def read(self, start: int, n: int) -> Bytes:
        data = self.extent.read(start, n)
        if self._has_crc:
            self.note(start, data)
        return data

    def verify(self) -> None:
        """Read all of it for the check alone."""
        for start in range(0, self.size if self._has_crc else 0, STEP):
            self.read(start, STEP)

    def note(self, start: int, data: Bytes) -> None:
        """Count bytes that have been read. Raises CorruptError if the record turns out bad."""
        view, stop = memoryview(data), start + len(data)
        crc = zlib_ng.crc32(view)  # outside the lock, so that threads do it side by side
        with self._lock:
            ranges = self._ranges
            first = bisect_left(ranges, start, key=lambda known: known[1])
            last = bisect_right(ranges, stop, key=lambda known: known[0])
            # Join the ranges that this one touches. Of the new bytes, only those in gaps count.
            begin = position = min(start, ranges[first][0]) if first < last else start
            joined = 0
            for known_start, known_stop, known_crc in [*ranges[first:last], (stop, stop, 0)]:
                if position < known_start:
                    gap = view[position - start : known_start - start]
                    gap_crc = crc if len(gap) == len(view) else zlib_ng.crc32(gap)
                    joined = zlib_ng.crc32_combine(joined, gap_crc, len(gap))
                joined = zlib_ng.crc32_combine(joined, known_crc, known_stop - known_start)
                position = max(position, known_stop)
            ranges[first:last] = [(begin, position, joined)]
            if (begin, position) == (0, self.size):
                self._is_damaged |= joined != self._member.CRC
                ranges.clear()  # so that the next reading is checked too
            if self._is_damaged:
                raise _damaged(self._member)


class _Summing:
    """A stream that hands what it reads to its record, in pieces that are still in the cache."""

    def __init__(self, stream: Stream, record: Record, start: int) -> None:
        self._stream, self._record, self._position = stream, record, start

    def close(self) -> None:
        close(self._stream)

    def readinto(self, buffer: memoryview, /) -> int | None:
        piece = memoryview(buffer)[: STEP // 2]
        if n := self._stream.readinto(piece):
            self._record.note(self._position, piece[:n])
            self._position += n
        return n
