"""A body that another provider holds: each chunk is fetched when first asked for, and only once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator

from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.body import Body
from tensorpost.buffers.memory import Bytes
from tensorpost.errors import ExpiredError, TransferError
from tensorpost.transfer.chunks import Job
from tensorpost.transfer.download import Controls, download
from tensorpost.transfer.lease import Hold
from tensorpost.transfer.retry import BusyError
from tensorpost.transfer.source import Source
from tensorpost.transfer.spool import SpillPolicy, Spool
from tensorpost.wire.table import BodyInfo, Entry

_READ_AHEAD = 16 << 20


class _SpoolWriter(ByteWriter):
    """Takes one whole chunk, and tells its readers."""

    __slots__ = ("_arrived", "_start")

    def __init__(self, spool: Spool, start: int, arrived: Callable[[], None]) -> None:
        super().__init__(spool, None)
        self._start, self._arrived = start, arrived

    def write(self, offset: int, data: Bytes) -> None:
        self.value.write(self._start + offset, data)
        self._arrived()


class ForwardedBody(Body):
    """Chunks that none of `entries` touches read as zeros, and are never fetched."""

    def __init__(
        self,
        info: BodyInfo,
        entries: Iterable[Entry],
        source: Source,
        holds: list[Hold],
        policy: SpillPolicy,
        timeout: float,
    ) -> None:
        self.size = info.size
        self._info, self._source, self._holds = info, source, holds
        self._controls = Controls(timeout=timeout)
        self._spool = Spool(info.size, policy)
        self._shared = {
            chunk
            for entry in entries
            if entry.size
            for chunk in self._chunks(entry.offset, entry.offset + entry.size)
        }
        self._missing = set(self._shared)
        self._coming: set[int] = set()
        self._failure: Exception | None = None
        self._changed = threading.Condition()

    def _chunks(self, start: int, stop: int) -> range:
        return range(start // self._info.chunk_size, -(-stop // self._info.chunk_size))

    def views(self, start: int, stop: int) -> Iterator[Bytes]:
        size, chunks = self._info.chunk_size, self._chunks(start, stop)
        for chunk in chunks:
            first, last = max(start, chunk * size), min(stop, (chunk + 1) * size)
            if chunk in self._shared:
                self._await(range(chunk, min(chunks.stop, chunk + 1 + _READ_AHEAD // size)))
                yield from self._spool.views(first, last)
            else:
                yield bytes(last - first)

    def _await(self, ahead: range) -> None:
        """Return once the first of these chunks is here. The others are fetched behind it."""
        chunk = ahead.start
        with self._changed:
            if chunk in self._missing and chunk not in self._coming:
                batch = [c for c in ahead if c in self._missing and c not in self._coming]
                name = "tensorpost-relay"
                threading.Thread(target=self._fetch, args=(batch,), name=name, daemon=True).start()
                self._coming.update(batch)  # only now: a thread that never started gives none up
            # The download has a timeout of its own, and gives up its chunks when it ends.
            self._changed.wait_for(lambda: chunk not in self._missing or chunk not in self._coming)
            if chunk in self._missing:
                failure = self._failure
                kind: type[Exception] = (
                    ExpiredError if isinstance(failure, ExpiredError) else TransferError
                )
                if failure is not None and isinstance(failure.__cause__, OSError):
                    kind = BusyError  # the receiver's own timeout says how long to go on
                raise kind(f"the relay could not get the data from upstream: {failure}")

    def _fetch(self, batch: list[int]) -> None:
        size = self._info.chunk_size
        targets = [
            (c * size, min((c + 1) * size, self.size), self._writer(c * size, c)) for c in batch
        ]
        try:
            download([Job(self._info, self._source, targets)], self._controls)
        except Exception as error:
            self._failure = error.with_traceback(None)
        finally:
            with self._changed:
                self._coming.difference_update(batch)
                self._changed.notify_all()
        if not self._missing:
            for upstream in self._holds:
                upstream.release()

    def _writer(self, start: int, chunk: int) -> ByteWriter:
        def arrived() -> None:
            with self._changed:
                self._missing.discard(chunk)
                self._changed.notify_all()

        return _SpoolWriter(self._spool, start, arrived)
