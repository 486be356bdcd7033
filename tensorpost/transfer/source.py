"""`Source`: where a receiver gets bodies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Protocol

from tensorpost.buffers.body import Body
from tensorpost.buffers.memory import Bytes, copy_into
from tensorpost.buffers.threads import thread_count


class Stream(Protocol):
    def readinto(self, buffer: Any, /) -> int | None: ...


class Source(ABC):
    """Answers "bytes `start` to `stop` of `ref`". Checks and retries are not its job."""

    _damage_advice = (
        "the provider's copy is damaged, or the sender changed an array after encode, "
        "which is safe only with snapshot=True"
    )

    @abstractmethod
    def open(self, ref: str, start: int, stop: int) -> Stream:
        """A stream of these bytes, which is closed after use if it has `close`.

        Raise `ExpiredError` if `ref` is unknown. A `TensorpostError` is final; others are retried.
        """

    def done(self, ref: str, receiver_id: str) -> None:  # noqa: B027 - optional
        """This receiver needs `ref` no more. It may say so more than once."""

    def _stream_count(self, nbytes: int) -> int:
        """How many streams to read at once."""
        return 1


class LocalSource(Source):
    """A source that the caller handed over with the message: trying again cannot help."""

    _damage_advice = "it is damaged, so get it again"

    def _stream_count(self, nbytes: int) -> int:
        return thread_count(nbytes)


class PieceStream:
    """Pieces of memory as a stream."""

    def __init__(self, pieces: Iterator[Bytes]) -> None:
        self.pieces = pieces
        self._rest = memoryview(b"")

    def readinto(self, buffer: Any, /) -> int:
        if not len(self._rest):
            self._rest = memoryview(next(self.pieces, b""))
        target = memoryview(buffer)
        n = min(len(target), len(self._rest))
        copy_into(target, 0, self._rest[:n])
        self._rest = self._rest[n:]
        return n


class FrameSource(LocalSource):
    """An attached body that arrived in frames."""

    def __init__(self, body: Body) -> None:
        self._body = body

    def open(self, ref: str, start: int, stop: int) -> Stream:
        return PieceStream(self._body.views(start, stop))
