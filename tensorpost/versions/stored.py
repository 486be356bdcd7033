"""A stored message, seen by a reader: its head, and as much of its body as has been downloaded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.digests import BLAKE3, XXH3
from tensorpost.buffers.memory import Bytes, scratch
from tensorpost.transfer.chunks import Job, Target
from tensorpost.transfer.download import Controls, download
from tensorpost.transfer.source import Source, Stream
from tensorpost.transfer.spool import SpillPolicy, Spool
from tensorpost.versions.index import File
from tensorpost.versions.places import Topic
from tensorpost.wire.limits import DEFAULT_LIMITS, exceeded
from tensorpost.wire.message import Message, open_head
from tensorpost.wire.packing import malformed
from tensorpost.wire.table import BodyInfo, Entry

_FRAME = 64  # a head's bytes beside its table and tree, at most


def head_algorithm(key: bytes | None) -> str:
    return XXH3 if key is None else BLAKE3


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
    __slots__ = ("_held", "_spool", "_start")

    def __init__(self, spool: Spool, start: int, held: set[int]) -> None:
        super().__init__(None, None)
        self._spool, self._start, self._held = spool, start, held

    def write(self, offset: int, data: Bytes) -> None:
        """It is given the whole chunk at once, verified."""
        self._spool.write(self._start, data)
        self._held.add(self._start)


class StoredMessage:
    """Making one downloads the head."""

    def __init__(self, topic: Topic, file: File, controls: Controls) -> None:
        limits, size, source = topic.limits or DEFAULT_LIMITS, file.head_size, topic.place.bodies
        if size > limits.max_tree_bytes + _FRAME:
            raise exceeded(limits, "max_tree_bytes", size)
        head = scratch(size)
        info = BodyInfo(file.name, size, size, head_algorithm(topic.key), file.head_digest)
        job = Job(info, source, [(0, size, ByteWriter(None, head))])
        download([job], replace(controls, progress=None))
        message = open_head(head, limits, topic.key)
        if message.table.refs() or size + message.table.attached_size() != file.size:
            raise malformed("a stored version is not what the index says")
        self._remote = self.message = message.with_bodies(_Attached(source, file))
        self._spool: Spool | None = None
        self._held: set[int] = set()  # the offsets of the chunks in the spool

    @property
    def is_spooled(self) -> bool:
        return self._spool is not None

    def spool(self, entries: Iterable[Entry], spill: SpillPolicy) -> list[Job]:
        """What to download, so that `message` can give these entries without the network."""
        entries = [entry for entry in entries if entry.size]
        if not entries:
            return []
        body = self._remote.table.bodies[0]
        if self._spool is None:
            self._spool = Spool(body.size, spill)
            self.message = self._remote.with_bodies(self._spool)
        step, wanted = body.chunk_size, set[int]()
        for entry in entries:
            wanted.update(range(entry.offset // step * step, entry.offset + entry.size, step))
        targets: list[Target] = [
            (start, min(start + step, body.size), _SpooledChunk(self._spool, start, self._held))
            for start in wanted - self._held
        ]
        return [Job(body, self._remote.attached, targets)] if targets else []

    def drop_body(self) -> Message:
        self._spool, self._held, self.message = None, set(), self._remote
        return self.message
