"""The calls for asyncio.

Each runs its blocking twin on a thread, so the loop stays free, and does not end before that
thread does, however often its task is cancelled. Only a call that `brevity.py` finds to be brief
runs in the loop itself.

The twins of `read_async` and `write_async` get
a `_Bridge` for a stream: the task awaits the real stream for them, one bounded piece at a time.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import queue
import threading
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, Generic, TypeVar

from tensorpost.arrays.libraries import on_callers_stream
from tensorpost.buffers.memory import Bytes, flat_view
from tensorpost.engine import (
    DEFAULT_DECODE,
    DEFAULT_ENCODE,
    DecodeConfig,
    DecodeOptions,
    EncodeConfig,
    EncodeOptions,
)
from tensorpost.errors import (
    CALLER,
    TransferCancelledError,
    TransferTimeoutError,
    UsageError,
    find_caller,
    show_type,
)
from tensorpost.message.brevity import is_brief_to_encode, opened_if_brief
from tensorpost.message.decoder import decode_with
from tensorpost.message.encoder import encode_with
from tensorpost.message.streams import STREAM_ADVICE, read_with, write_with
from tensorpost.options import Flag, Unpack
from tensorpost.storage.folders import file_errors
from tensorpost.transfer.download import AnyFlag

T = TypeVar("T")

_PIECE = 1 << 20
_TICK = 0.05


async def encode_async(obj: object, **options: Unpack[EncodeOptions]) -> bytes:
    """Run `encode`, with the same options and errors, on a thread unless the value is tiny.

    Other tasks run meanwhile, and must not change `obj` until this returns. If the task is
    cancelled, it waits for the thread, and releases what was left with `provider`.
    """
    config = EncodeConfig.of(options) if options else DEFAULT_ENCODE
    if is_brief_to_encode(obj, config):
        return encode_with(obj, config)
    provider, call = config.provider, _Call(partial(encode_with, obj, config))
    try:
        return await call.in_executor()
    except asyncio.CancelledError:
        if provider is not None and call.succeeded():  # nobody else has the message
            with contextlib.suppress(Exception):
                await _Call(partial(provider.release, call.outcome.result())).uncancelled()
        raise


async def decode_async(data: object, **options: Unpack[DecodeOptions]) -> Any:
    """Run `decode`, with the same options and errors, on a thread unless the value is tiny.

    Cancelling the task stops the download. Once the task has ended, nothing writes to `into`.
    """
    config = DecodeConfig.of(options) if options else DEFAULT_DECODE
    if (message := opened_if_brief(data, config)) is not None:
        return decode_with(message, config)
    stop = threading.Event()
    config = config.replace(cancel=AnyFlag(config.cancel, stop))
    return await _Call(partial(decode_with, data, config), stop.set).in_executor()


async def write_async(obj: object, stream: Any, **options: Unpack[EncodeOptions]) -> None:
    """Write one message, in pieces of at most 1 MiB. Each waits until the last has been taken.

    Args:
        obj: The value. It must not change until this returns.
        stream: An `asyncio.StreamWriter`, an object with `async def write(data)`, or such an async
            function itself. Only one task at a time may write to it.
        **options: Those of `encode`.

    Raises:
        EncodeError: The value cannot travel. Nothing has been written.
        TransferError: The stream failed.

    Example:
        ```python
        reader, writer = await asyncio.open_connection(host, port)
        await tp.write_async({"weights": weights}, writer)
        reply = await tp.read_async(reader)
        ```
    """
    config = EncodeConfig.of(options)
    send = _sender(stream)
    if is_brief_to_encode(obj, config):
        message = encode_with(obj, config)
        with file_errors("write the message", STREAM_ADVICE):
            await send(message)
        return
    bridge = _WriteBridge(send)
    await bridge.serve(partial(write_with, obj, bridge, config))


async def read_async(stream: Any, **options: Unpack[DecodeOptions]) -> Any:
    """Read one message. The next call on the same stream reads the next one.

    It waits for a message to begin for as long as that takes, and cancelling it until then takes
    nothing from the stream. From there on, `timeout` applies.

    Args:
        stream: An `asyncio.StreamReader`, an object with `async def read(n)`, or an async iterator
            of bytes, such as Starlette's `request.stream()`.
        **options: Those of `decode`, apart from `lazy`.

    Raises:
        EOFError: The stream ended between two messages.
        DecodeError: The message cannot be decoded, or the stream ended inside it.
        TransferError: The stream failed, or the message stalled.
    """
    config = DecodeConfig.of(options)
    bridge = _ReadBridge(_receiver(stream), config.cancel, config.timeout)
    if not config.lazy:  # which `read` refuses
        await bridge.await_start()
    config = config.replace(cancel=AnyFlag(config.cancel, bridge.stopped))
    return await bridge.serve(partial(read_with, bridge, config))


class _Call(Generic[T]):
    """A blocking call for another thread. `stop` asks it to end early."""

    def __init__(self, work: Callable[[], T], stop: Callable[[], None] = lambda: None) -> None:
        self.outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        context = contextvars.copy_context()
        context.run(CALLER.set, find_caller())
        self._work = partial(context.run, on_callers_stream(work))
        self._stop = stop

    def run(self) -> None:
        if self.outcome.set_running_or_notify_cancel():
            try:
                self.outcome.set_result(self._work())
            except BaseException as error:
                self.outcome.set_exception(error)

    def succeeded(self) -> bool:
        return not self.outcome.cancelled() and self.outcome.exception() is None

    async def in_executor(self) -> T:
        loop = asyncio.get_running_loop()
        return await self.during(lambda: loop.run_in_executor(None, self.run))

    async def uncancelled(self) -> None:
        """Run it on a thread of its own: a cancel would drop it from the executor's queue."""
        threading.Thread(target=self.run, name="tensorpost-release").start()
        await self._wait()

    async def during(self, drive: Callable[[], Awaitable[object]]) -> T:
        """`drive` starts the call, and returns at its end. If it raises, outlast the call."""
        try:
            await drive()
        except asyncio.CancelledError:
            if self._ask_to_end():
                await self._wait()
            raise
        except BaseException:  # such as GeneratorExit, after which nothing may be awaited
            if self._ask_to_end():
                concurrent.futures.wait([self.outcome])
            raise
        return self.outcome.result()

    def _ask_to_end(self) -> bool:
        """Return whether the call had begun. If it had not, it never will."""
        self._stop()
        return not self.outcome.cancel()

    async def _wait(self) -> None:
        while not self.outcome.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(_TICK / 10)


class _Bridge:
    """A blocking stream for a thread, whose steps are awaited by the task that started it."""

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self._loop = asyncio.get_running_loop()
        self._steps: asyncio.Queue[Callable[[], Awaitable[object]] | None] = asyncio.Queue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()

    async def serve(self, work: Callable[[], T]) -> T:
        call = _Call(work, self._stop)

        def run() -> None:
            call.run()
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                self._loop.call_soon_threadsafe(self._steps.put_nowait, None)

        async def drive() -> None:
            # Not the loop's executor: a few slow peers would take all its threads.
            threading.Thread(target=run, name="tensorpost-stream", daemon=True).start()
            while step := await self._steps.get():
                try:
                    self._replies.put(await step())
                except Exception as error:
                    self._replies.put(error)

        return await call.during(drive)

    def _stop(self) -> None:
        self.stopped.set()
        self._replies.put(None)

    def _ask(self, step: Callable[[], Awaitable[T]]) -> T:
        """On the thread: have the task await `step()`."""
        if not self.stopped.is_set():
            self._loop.call_soon_threadsafe(self._steps.put_nowait, step)
            reply: T | Exception = self._replies.get()
        if self.stopped.is_set():
            raise TransferCancelledError("the transfer was cancelled")
        if isinstance(reply, Exception):
            raise reply
        return reply


class _WriteBridge(_Bridge):
    """It sends copies: a transport may keep what it is given until after the call."""

    def __init__(self, send: Callable[[bytes], Awaitable[object]]) -> None:
        super().__init__()
        self._send = send
        self._pieces: list[bytes] = []
        self._size = 0

    def write(self, data: memoryview) -> int:
        piece = bytes(data[: _PIECE - self._size])
        self._pieces.append(piece)
        self._size += len(piece)
        if self._size == _PIECE:
            self.flush()
        return len(piece)

    def flush(self) -> None:
        data, self._pieces, self._size = b"".join(self._pieces), [], 0
        if data:
            self._ask(partial(self._send, data))


class _ReadBridge(_Bridge):
    """It never asks for more than its reader does, so it takes nothing of the next message."""

    def __init__(
        self, receive: Callable[[int], Awaitable[Bytes]], cancel: Flag | None, timeout: float
    ) -> None:
        super().__init__()
        self._receive, self._cancel, self._timeout = receive, cancel, timeout
        self._first: Bytes | None = None
        self._active_at = 0.0

    async def await_start(self) -> None:
        """An idle stream takes no thread."""
        with file_errors("read the message", STREAM_ADVICE):
            if self._cancel is None:
                self._first = await self._receive(1)
            else:
                self._first = b"".join(await self._watch(1, float("inf")))

    def readinto(self, buffer: memoryview) -> int:
        if self._first is not None:
            pieces, self._first = [self._first], None
        else:
            pieces = self._ask(partial(self._watch, min(len(buffer), _PIECE), self._timeout))
        done = 0
        for piece in pieces:
            buffer[done : done + len(piece)] = piece
            done += len(piece)
        return done

    async def _gather(self, n: int) -> list[Bytes]:
        pieces: list[Bytes] = []
        while n and len(pieces) < 1024 and len(piece := await self._receive(n)):
            pieces.append(piece)
            n -= len(piece)
            self._active_at = time.monotonic()
        return pieces

    async def _watch(self, n: int, timeout: float) -> list[Bytes]:
        self._active_at = time.monotonic()
        task = asyncio.ensure_future(self._gather(n))
        try:
            while not (await asyncio.wait([task], timeout=_TICK))[0]:
                if self._cancel is not None and self._cancel.is_set():
                    raise TransferCancelledError("the transfer was cancelled")
                if time.monotonic() - self._active_at > timeout:
                    raise TransferTimeoutError(
                        f"the read timed out: no data came for {timeout:g} s; {STREAM_ADVICE}"
                    )
            return task.result()
        finally:
            task.cancel()


def _sender(stream: Any) -> Callable[[bytes], Awaitable[object]]:
    write: Callable[[bytes], Any] = getattr(stream, "write", stream)
    if callable(write) and hasattr(stream, "drain") and not inspect.iscoroutinefunction(write):

        async def send(data: bytes) -> None:
            write(data)
            await stream.drain()

        return send
    if not inspect.iscoroutinefunction(write):
        raise UsageError(
            "expected an asyncio.StreamWriter, an object with `async def write`, or an async "
            f"function, not a {show_type(type(stream))}; "
            "for a blocking stream, use tensorpost.write"
        )
    return write


def _receiver(stream: Any) -> Callable[[int], Awaitable[Bytes]]:
    """Return a function that gives at most `n` bytes, and none only at the end."""
    read = getattr(stream, "read", None)
    if inspect.iscoroutinefunction(read):
        return read
    if hasattr(stream, "__anext__"):
        return partial(_read_iterator, stream)
    advice = (
        "pass aiter(stream), and keep that for the next message"
        if hasattr(stream, "__aiter__")
        else "for a blocking stream, use tensorpost.read"
    )
    raise UsageError(
        "expected an asyncio.StreamReader, an object with `async def read`, or an async iterator "
        f"of bytes, not a {show_type(type(stream))}; {advice}"
    )


# An iterator's piece may reach into the next message. By the iterator's id: the rest of that piece,
# and a reference that either holds the iterator or removes the entry when it is collected.
_unread: dict[int, tuple[memoryview, object]] = {}


async def _read_iterator(iterator: AsyncIterator[Bytes], n: int) -> Bytes:
    key = id(iterator)
    rest = _unread.pop(key)[0] if key in _unread else memoryview(b"")
    while not len(rest):
        try:
            rest = flat_view(await anext(iterator))
        except StopAsyncIteration:
            return b""
        if not rest.readonly:  # the iterator may fill the same buffer again
            rest = memoryview(bytes(rest))
    if len(rest) > n:
        try:
            _unread[key] = rest[n:], weakref.ref(iterator, lambda _: _unread.pop(key, None))
        except TypeError:  # its class has __slots__
            _unread[key] = rest[n:], iterator
    return rest[:n]
