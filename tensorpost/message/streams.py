"""`write` and `read`: one message after another on a binary stream."""

from __future__ import annotations

import contextlib
import inspect
import io
from typing import Any

from tensorpost import engine
from tensorpost.buffers.memory import SMALL, Bytes, scratch
from tensorpost.engine import (
    DEFAULT_DECODE,
    DEFAULT_ENCODE,
    DecodeConfig,
    DecodeOptions,
    EncodeConfig,
    EncodeOptions,
    Layout,
    WriteContainer,
)
from tensorpost.errors import DecodeError, FileError, TransferCancelledError, UsageError, restate
from tensorpost.options import Unpack
from tensorpost.storage.folders import file_errors
from tensorpost.transfer.download import QUIET
from tensorpost.transfer.source import OneWaySource, Stream
from tensorpost.wire.header import HEADER_SIZE, head_size, truncated
from tensorpost.wire.limits import Limits
from tensorpost.wire.message import Message, open_head

_STEP = 1 << 20
_KNOWN_STREAMS = (io.BytesIO, io.BufferedReader, io.BufferedWriter, io.BufferedRWPair, io.FileIO)
STREAM_ADVICE = "the stream may now be in the middle of a message, so open a new one"


def write(obj: object, stream: Any, **options: Unpack[EncodeOptions]) -> None:
    """Write one message, and flush. The message is never whole in memory.

    Args:
        obj: The value.
        stream: A blocking binary stream, such as `open(path, "wb")` or `sock.makefile("wb")`.
        **options: Those of `encode`.

    Raises:
        EncodeError: The value cannot travel. Nothing has been written.
        TransferError: The stream failed.
    """
    write_with(obj, stream, EncodeConfig.of(options, call="write") if options else DEFAULT_ENCODE)


def write_with(obj: object, stream: Any, config: EncodeConfig) -> None:
    """Do what `write` does, for a caller that has checked its options."""
    check_stream(stream, "write", "write")
    engine.write(obj, config, _InStream(stream, config.snapshot))


class _InStream(WriteContainer[None]):
    def __init__(self, stream: Any, snapshot: bool) -> None:
        self._stream, self._snapshot = stream, snapshot

    def store(self, layout: Layout) -> None:
        try:
            for piece in layout.pieces(False, self._snapshot):
                write_all(self._stream, piece)
            if hasattr(self._stream, "flush"):
                self._stream.flush()
        except Exception:  # entering the block costs as much as a small message, so it is put off
            with file_errors("write the message", STREAM_ADVICE):
                raise


def write_all(stream: Any, data: Bytes) -> None:
    """Write all of `data`, however little the stream takes at a time."""
    view = memoryview(data)
    while len(view):
        n = stream.write(view)
        if n is None and not isinstance(stream, io.RawIOBase):  # it takes all, and does not count
            return
        if not n:
            raise FileError("the stream takes no more bytes; it must be open and blocking")
        view = view[n:]


def read(stream: Any, **options: Unpack[DecodeOptions]) -> Any:
    """Read one message, and nothing after it.

    A read that blocks ends only by the stream's own timeout.

    Args:
        stream: A blocking binary stream, such as `open(path, "rb")` or `sock.makefile("rb")`.
        **options: Those of `decode`, apart from `lazy`.

    Raises:
        EOFError: The stream ended between two messages.
        DecodeError: The message cannot be decoded, or the stream ended inside it.
        TransferError: The stream failed.
    """
    return read_with(stream, DecodeConfig.of(options, call="read") if options else DEFAULT_DECODE)


def read_with(stream: Any, config: DecodeConfig) -> Any:
    """Do what `read` does, for a caller that has checked its options."""
    check_stream(stream, "read", "readinto", "read")
    if config.lazy:
        raise UsageError("a stream cannot go back for a Lazy; use tensorpost.load on a file")
    source = _StreamSource(stream)
    try:
        message = read_head(source, config.limits, config.key)
    except DecodeError as error:
        raise restate(error, f"{error}. The stream cannot be read further") from None
    size, source.position = message.table.attached_size(), 0
    if size < SMALL and config.controls is QUIET:  # setting up a download would cost more
        body = _read_up_to(source, size)
        if len(body) < size:
            raise truncated(message.head_size + len(body), message.head_size + size)
        return engine.read(
            message.with_bodies(memoryview(body if config.copy else bytearray(body))), config
        )
    message = message.with_bodies(source)
    try:
        value = engine.read(message, config)
    except (DecodeError, UsageError):
        with contextlib.suppress(DecodeError, FileError):  # so that the next message can be read
            source.skip_to(size)
        raise
    except TransferCancelledError as error:
        raise restate(error, f"{error}; {STREAM_ADVICE}") from None
    source.skip_to(size)
    return value


def read_head(stream: Stream, limits: Limits, key: bytes | None) -> Message:
    """Read and check all of a message that comes before its attached body."""
    head = _read_up_to(stream, HEADER_SIZE)
    if not head:
        raise EOFError("the stream has no more messages")
    size = head_size(head, limits, None)
    head += _read_up_to(stream, size - HEADER_SIZE)
    if len(head) < size:
        raise truncated(len(head), size)
    return open_head(memoryview(head), limits, key)


def _read_up_to(stream: Stream, size: int) -> bytes:
    """Memory is taken as the bytes come, not as they are announced."""
    pieces, step = [], memoryview(bytearray(min(_STEP, size)))
    while size and (n := stream.readinto(step[:size])):
        pieces.append(step[:n].tobytes())
        size -= n
    return b"".join(pieces)


def check_stream(stream: Any, verb: str, *methods: str) -> None:
    """Raise UsageError unless it is a blocking binary stream that has one of these methods."""
    if type(stream) in _KNOWN_STREAMS:
        return
    if (
        inspect.iscoroutinefunction(stream)
        or any(inspect.iscoroutinefunction(getattr(stream, n, None)) for n in (*methods, "drain"))
        or (hasattr(stream, "__aiter__") and not any(hasattr(stream, name) for name in methods))
    ):
        raise UsageError(
            f"this is an asyncio stream, and tensorpost.{verb} blocks; "
            f"use `await tensorpost.{verb}_async(...)`"
        )
    if isinstance(stream, io.TextIOBase) or not any(hasattr(stream, name) for name in methods):
        raise UsageError(
            'expected a binary stream, such as open(path, "rb" or "wb") or sock.makefile("rwb")'
        )


class _StreamSource(OneWaySource):
    """The attached body, as it comes. It can only go forward."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.position = 0

    def open(self, ref: str, start: int, stop: int) -> Stream:
        self.skip_to(start)
        return self

    def skip_to(self, position: int) -> None:
        while self.position < position:
            if not self.readinto(scratch(min(_STEP, position - self.position))):
                raise truncated(self.position, position)

    def readinto(self, buffer: memoryview, /) -> int:
        try:
            if hasattr(self._stream, "readinto"):
                n: int | None = self._stream.readinto(buffer)
            elif (data := self._stream.read(len(buffer))) is None:
                n = None
            else:
                n = len(data)
                buffer[:n] = data
        except Exception:
            with file_errors("read the message", STREAM_ADVICE):
                raise
        if n is None:
            raise FileError("the stream has no bytes ready; it must be blocking")
        self.position += n
        return n
