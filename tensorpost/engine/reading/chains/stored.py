"""The files of a chain as a reader sees them: their heads, and what it has of their bodies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.digests import BLAKE3, XXH3
from tensorpost.buffers.memory import Bytes, scratch
from tensorpost.engine.reading.chains.routes import File
from tensorpost.errors import (
    CorruptError,
    ExpiredError,
    TransferCancelledError,
    TransferError,
    restate,
)
from tensorpost.transfer.chunks import Job, Target
from tensorpost.transfer.download import Controls, download
from tensorpost.transfer.source import Source, Stream
from tensorpost.transfer.spool import SpillPolicy, Spool
from tensorpost.wire.limits import Limits, exceeded
from tensorpost.wire.message import Message, open_head
from tensorpost.wire.packing import malformed
from tensorpost.wire.table import BodyInfo, Entry

_FRAME = 64  # the most bytes that a head has beside its table and tree


def head_algorithm(key: bytes | None) -> str:
    """Return the algorithm of `File.head_digest`. A signed index needs one that resists forgery."""
    return XXH3 if key is None else BLAKE3


def unlike_the_index() -> CorruptError:
    return malformed("a stored version is not what the index says")


class _Attached(Source):
    """The body that follows a file's head."""

    damage_advice = "the stored version is damaged; the next full copy will replace it"

    def __init__(self, source: Source, file: File) -> None:
        self._source, self._file = source, file

    def open(self, ref: str, start: int, stop: int) -> Stream:
        skip = self._file.head_size
        return self._source.open(self._file.name, skip + start, skip + stop)

    def stream_count(self, nbytes: int) -> int:
        return self._source.stream_count(nbytes)


class _SpooledChunk(ByteWriter):
    """Takes one chunk, which the download loop gives whole and verified."""

    __slots__ = ("_held", "_spool", "_start")

    def __init__(self, spool: Spool, start: int, held: set[int]) -> None:
        super().__init__(None, None)
        self._spool, self._start, self._held = spool, start, held

    def write(self, offset: int, data: Bytes) -> None:
        self._spool.write(self._start, data)
        self._held.add(self._start)


class StoredMessage:
    """One file. Its `message` reads from the spool while there is one, and else from the source."""

    def __init__(self, remote: Message) -> None:
        self._remote = self.message = remote
        self.spool: Spool | None = None
        self._held: set[int] = set()  # the offsets of the chunks in the spool

    def jobs_for(self, entries: Iterable[Entry], spill: SpillPolicy) -> list[Job]:
        """Return what to download, so that the spool has these entries."""
        entries = [entry for entry in entries if entry.size]
        if not entries:
            return []
        body = self._remote.table.bodies[0]
        if self.spool is None:
            self.spool = Spool(body.size, spill)
            self.message = self._remote.with_bodies(self.spool)
        step, wanted = body.chunk_size, set[int]()
        for entry in entries:
            wanted.update(range(entry.offset // step * step, entry.offset + entry.size, step))
        targets: list[Target] = [
            (start, min(start + step, body.size), _SpooledChunk(self.spool, start, self._held))
            for start in wanted - self._held
        ]
        return [Job(body, self._remote.attached, targets)] if targets else []

    def drop_body(self) -> None:
        self.spool, self._held, self.message = None, set(), self._remote


class StoredFiles:
    """The files that one reader has opened. It notes those that have failed."""

    def __init__(self, source: Source, key: bytes | None, limits: Limits) -> None:
        self._source, self._key, self._limits = source, key, limits
        self._opened: dict[File, StoredMessage] = {}
        self.failed: set[File] = set()

    def __getitem__(self, file: File) -> StoredMessage:
        return self._opened[file]

    def open(self, file: File, controls: Controls) -> StoredMessage:
        """Download and check a file's head, unless that has been done."""
        if file not in self._opened:
            with self.reading(file):
                self._opened[file] = StoredMessage(self._head(file, controls))
        return self._opened[file]

    def _head(self, file: File, controls: Controls) -> Message:
        size = file.head_size
        if size > self._limits.max_tree_bytes + _FRAME:
            raise exceeded(self._limits, "max_tree_bytes", size)
        head = scratch(size)
        info = BodyInfo(file.name, size, size, head_algorithm(self._key), file.head_digest)
        job = Job(info, self._source, [(0, size, ByteWriter(None, head))])
        download([job], replace(controls, progress=None))
        message = open_head(head, self._limits, self._key)
        if message.table.refs() or size + message.table.attached_size() != file.size:
            raise unlike_the_index()
        return message.with_bodies(_Attached(self._source, file))

    @contextlib.contextmanager
    def reading(self, *files: File) -> Iterator[None]:
        """Blame these files for a fault in the block, so that the next try goes around them."""
        try:
            yield
        except (TransferError, CorruptError) as error:
            if not isinstance(error, TransferCancelledError):
                self.failed.update(files)
            if isinstance(error, ExpiredError):  # the source's advice is for a single message
                restate(error, "a file of it is missing; the next full copy will replace it")
            raise

    def keep_only(self, files: set[File]) -> None:
        self._opened = {file: found for file, found in self._opened.items() if file in files}

    def drop_bodies(self) -> None:
        for stored in self._opened.values():
            stored.drop_body()
