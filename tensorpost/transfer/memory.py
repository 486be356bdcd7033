"""`MemoryProvider`: bodies held in this process, and the ways in which their references end."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tensorpost.buffers.body import views_of
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.digests import digest
from tensorpost.buffers.memory import Bytes
from tensorpost.buffers.threads import thread_count
from tensorpost.errors import (
    ExpiredError,
    ForbiddenError,
    TransferError,
    TransferTimeoutError,
    check_seconds,
    printable,
)
from tensorpost.options import DEFAULT_TIMEOUT
from tensorpost.transfer.log import log
from tensorpost.transfer.provider import Provider, conflict, is_kept
from tensorpost.transfer.source import PieceStream, Source
from tensorpost.wire.message import open_message

DEFAULT_TTL = 3600.0
_CLOSING = 0.1
_STALLED = 0.3  # seconds, after which a download of a released body is cut off
_providers: weakref.WeakSet[MemoryProvider] = weakref.WeakSet()


def expired(ref: str) -> ExpiredError:
    return ExpiredError(
        f"the provider does not have the reference {printable(ref, 8)}: it was released, all its "
        "receivers were done, its ttl ran out, or source= is another provider; send the value again"
    )


def index_tag(data: bytes | None) -> str:
    """Return the tag by which a writer names the index that it expects to replace."""
    return "none" if data is None else digest(data).hex()


@dataclass(eq=False)
class _Held:
    """A body, and what is known of its receivers."""

    body: Buffer
    receivers: int | None
    done: set[str] = field(default_factory=set)
    peer: str | None = None  # who uploaded it, unless this process offered it
    readers: int = 0
    # What cuts off each of `readers` that is remote. One that freezes keeps its stream open.
    remote: list[Callable[[], None]] = field(default_factory=list)
    sent: int = 0
    failed_at: int | None = None
    active_at: float = field(default_factory=time.monotonic)


class MemoryProvider(Provider, Source):
    """A provider and source in one, for receivers in this process.

    It holds the sender's arrays and copies none of them, so they must not change until `wait`
    returns, unless they were encoded with `snapshot=True`.

    Args:
        ttl: A reference that nobody has read for this many seconds ends.

    Example:
        ```python
        provider = tp.MemoryProvider()
        message = tp.encode(weights, provider=provider, receivers=1)
        got = tp.decode(message, source=provider)
        ```
    """

    def __init__(self, *, ttl: float = DEFAULT_TTL) -> None:
        check_seconds("ttl", ttl)
        self._ttl = ttl
        self._held: dict[str, _Held] = {}
        self._start_without_threads()
        _providers.add(self)

    def _start_without_threads(self) -> None:
        self._changed = threading.Condition()
        self._reaping = False
        self._emptied = threading.Event()
        weakref.finalize(self, self._emptied.set).atexit = False

    def offer(self, ref: str, body: Buffer, receivers: int | None) -> None:
        with self._changed:
            self._held[ref] = _Held(body, receivers)
            if not self._reaping and not is_kept(ref):
                arguments = weakref.ref(self), self._emptied
                threading.Thread(
                    target=_reap, args=arguments, name="tensorpost-ttl", daemon=True
                ).start()
                self._reaping = True

    def withdraw(self, ref: str) -> None:
        self._end(ref, "released")

    def open(self, ref: str, start: int, stop: int) -> HeldStream:
        with self._changed:
            held = self._find(ref)
            if not 0 <= start <= stop <= held.body.size:
                raise TransferError(
                    f"bytes {start} to {stop} are outside a body of {held.body.size}"
                )
            held.readers += 1
            held.active_at = time.monotonic()
        return HeldStream(self, ref, held, start, stop)

    def done(self, ref: str, receiver_id: str) -> None:
        with self._changed:
            held = self._held.get(ref)
            if held is not None and held.receivers is not None and len(held.done) < held.receivers:
                held.done.add(receiver_id)
                held.active_at = time.monotonic()
                if len(held.done) == held.receivers:  # its own last stream may still be closing
                    self._changed.wait_for(lambda: not held.readers, _CLOSING)
                self._end_if_served(ref, held)

    def wait(self, message: Bytes, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Return once the message's references have ended, and its arrays may change again.

        Raises:
            TransferTimeoutError: Nobody read the message for `timeout` seconds.
        """
        check_seconds("timeout", timeout)
        began = time.monotonic()
        for ref in open_message(message).table.refs():
            with self._changed:
                while held := self._held.get(ref):
                    left = max(began, self._active_at(ref)) + timeout - time.monotonic()
                    if left <= 0:
                        raise _still_wanted(held, timeout)
                    self._changed.wait(left)

    def stats(self) -> dict[str, int]:
        """Return the number of live `references`, and their `bytes`."""
        with self._changed:
            sizes = [held.body.size for held in tuple(self._held.values())]
        return {"references": len(sizes), "bytes": sum(sizes)}

    def stream_count(self, nbytes: int) -> int:
        return thread_count(nbytes)

    def _replace(self, ref: str, body: Buffer | None, tag: str, peer: str | None = None) -> None:
        """Replace or remove a topic's index, if it still is the one that `tag` names.

        A peer may replace only its own indexes. This process, as `peer` None, may replace any.
        """
        with self._changed:
            held = self._held.get(ref)
            if held is not None and peer not in (None, held.peer):
                raise ForbiddenError("this topic has another publisher; choose another topic")
            if index_tag(None if held is None else bytes(held.body)) != tag:
                raise conflict("the topic's index")
            if body is None:
                self.withdraw(ref)
            else:
                self._offer_for(peer, ref, body, None)

    def _offer_for(self, peer: str | None, ref: str, body: Buffer, receivers: int | None) -> None:
        with self._changed:
            self.offer(ref, body, receivers)
            self._held[ref].peer = peer

    def _find(self, ref: str) -> _Held:
        held = self._held.get(ref)
        if held is None:
            raise expired(ref)
        return held

    def _active_at(self, ref: str) -> float:
        held = self._held.get(ref)
        if held is None:
            return 0.0
        return time.monotonic() if held.readers > len(held.remote) else held.active_at

    def _end_if_served(self, ref: str, held: _Held) -> None:
        if not held.readers and len(held.done) == held.receivers and self._held.get(ref) is held:
            self._end(ref, "received by all")

    def _end(self, ref: str, why: str) -> None:
        with self._changed:
            held = self._held.pop(ref, None)
            if held is not None and not is_kept(ref):
                # Senders stop by themselves at their next piece, and keep their connections if they
                # have finished. One that is blocked would go on reading the caller's memory.
                self._changed.wait_for(lambda: not held.remote, _STALLED)
                for cut_off in held.remote:
                    cut_off()
            if not self._held:
                self._emptied.set()
            self._changed.notify_all()
        if held is not None:
            text = "reference %s... %s: %d bytes, %d sent"
            log().info(text, printable(ref[:8]), why, held.body.size, held.sent)

    def _end_idle(self) -> float | None:
        """Return how long until a reference can next be idle for too long, if there is one."""
        with self._changed:
            now = time.monotonic()
            idle_since = []
            for ref, held in tuple(self._held.items()):
                if is_kept(ref):
                    continue
                if not held.readers and now - held.active_at >= self._ttl:
                    self._end(ref, "expired")
                else:
                    idle_since.append(now if held.readers else held.active_at)
            self._emptied.clear()
            self._reaping = bool(idle_since)
            return min(idle_since) + self._ttl - now if idle_since else None


def _reap(reference: weakref.ref[MemoryProvider], emptied: threading.Event) -> None:
    """Runs while a provider has references, without keeping it alive."""
    while (provider := reference()) and (pause := provider._end_idle()) is not None:
        del provider
        emptied.wait(max(pause, 0.01))


def _after_fork() -> None:
    """Make new locks, since the parent's threads are gone and may have held the old ones."""
    for provider in tuple(_providers):
        provider._start_without_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _still_wanted(held: _Held, timeout: float) -> TransferError:
    if held.receivers is None:
        advice = "encode with receivers=N so that it can end by itself, or call release(message)"
    else:
        advice = (
            f"{len(held.done)} of {held.receivers} receivers are done (a named peer counts once); "
            "wait again, or release it"
        )
    return TransferTimeoutError(
        f"timed out: nobody has read the message for {timeout:g} s; {advice}"
    )


class HeldStream(PieceStream):
    """While it is open, its reference ends only by being released."""

    def __init__(self, provider: MemoryProvider, ref: str, held: _Held, start: int, stop: int):
        super().__init__(_pieces(provider, ref, held, start, stop))
        self._hold = [(provider, ref, held)]

    def close(self) -> None:
        while self._hold:
            provider, ref, held = self._hold.pop()
            self.pieces, self._rest = iter(()), memoryview(b"")
            with provider._changed:
                held.readers -= 1
                held.active_at = time.monotonic()
                provider._end_if_served(ref, held)
                provider._changed.notify_all()

    __del__ = close


def _pieces(
    provider: MemoryProvider, ref: str, held: _Held, start: int, stop: int
) -> Iterator[Bytes]:
    if held.failed_at is not None and start <= held.failed_at < stop:
        # Over HTTP a fault can be told only before the first byte, so a retry meets it first.
        next(views_of(held.body, held.failed_at, stop), None)
        held.failed_at = None
    pieces = views_of(held.body, start, stop)
    while start < stop:
        # Once it is released, the sender may be changing the arrays.
        if provider._held.get(ref) is not held and not is_kept(ref):
            raise expired(ref)
        try:
            piece = next(pieces, b"")
        except Exception:
            held.failed_at = start
            raise
        if not len(piece):
            return
        start += len(piece)
        held.sent += len(piece)
        held.active_at = time.monotonic()
        yield piece
