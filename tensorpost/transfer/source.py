"""`Source`: where a receiver gets bodies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Protocol

from tensorpost.buffers.body import Body
from tensorpost.buffers.memory import Bytes, copy_into
from tensorpost.buffers.threads import thread_count


class Stream(Protocol):
    """What `Source.open` returns. That method describes the optional parts."""

    def readinto(self, buffer: Any, /) -> int | None: ...


class Source(ABC):
    """The receiving half of a transport: it answers "bytes `start` to `stop` of `ref`".

    Only `open` is required. Checksums, retries, progress and timeouts are the download's job.
    The built-in sources use nothing but what is described here.
    """

    is_local: bool = False
    """True if reads never wait for another machine, and trying one again cannot help.

    Its errors are then raised as they are, a short stream is a `CorruptError`, and a read that has
    begun is waited for, whatever `timeout=` and `cancel=` say.
    """

    damage_advice: str = (
        "the provider's copy is damaged, or the sender changed an array after encode, "
        "which is safe only with snapshot=True"
    )
    """The end of the `CorruptError` for bytes that keep failing their digest."""

    tensor_device: Any = None
    """The torch device in whose memory `read_tensor` delivers, if this transport carries any."""

    @abstractmethod
    def open(self, ref: str, start: int, stop: int) -> Stream:
        """Return a stream of these bytes: an object with `readinto(buffer)`, like a binary file.

        The stream may also have these methods:

        - `close()` is called after use.
        - `interrupt()` is called from another thread, perhaps often, when the download ends early.
          It must make a blocked `readinto` return or raise.
        - `wait_readable()` blocks until the next `readinto` can return without waiting.

        A stream with either of the last two reads straight into the receiver's arrays, and a
        download that ends early waits for its `readinto`. Any other stream costs one more copy,
        and is left behind if it blocks.

        Raises:
            ExpiredError: `ref` is unknown. Any `TensorpostError`, from here or from the stream, is
                final. After other errors, the rest of the range is asked for again.
        """

    def read_tensor(self, ref: str, start: int, tensor: Any) -> None:
        """Fill `tensor` with the bytes from `start` on of what `Provider.offer_tensors` was given.

        `tensor` is flat, of uint8, on `tensor_device`, and often the receiver's own memory. The
        work may be left queued on the current stream. Within one download these calls come last,
        in rising order of `start`, and on the caller's thread. None is verified or tried again.
        """
        raise NotImplementedError("a Source with a tensor_device must define read_tensor")

    def done(self, ref: str, receiver_id: str) -> None:  # noqa: B027 - optional
        """Learn that this receiver needs `ref` no more. It may say so more than once."""

    def view(self, ref: str) -> memoryview | None:
        """Return the whole body as memory that `decode(copy=False)` may hand out, or None.

        Writing to it must not change the body: make it read-only, or copy-on-write.
        """
        return None

    def stream_count(self, nbytes: int) -> int:
        """Return how many streams to read at once for about `nbytes`. By default, it is one.

        With more, `open` is called from several threads, each for its own range.
        """
        return 1


class LocalSource(Source):
    """A source that the caller handed over with the message."""

    is_local = True
    damage_advice = "it is damaged, so get it again"

    def stream_count(self, nbytes: int) -> int:
        return thread_count(nbytes)


class OneWaySource(LocalSource):
    """A source that gives each byte once, and in order."""

    def stream_count(self, nbytes: int) -> int:
        return 1


class PieceStream:
    """Pieces of memory as a stream. Only getting the next piece can block."""

    def __init__(self, pieces: Iterator[Bytes]) -> None:
        self.pieces = pieces
        self._rest = memoryview(b"")

    def wait_readable(self) -> None:
        if not len(self._rest):
            self._rest = memoryview(next(self.pieces, b""))

    def readinto(self, buffer: Any, /) -> int:
        self.wait_readable()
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
