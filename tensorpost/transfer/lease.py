"""Telling a source, once, that a receiver is done with it.

A `Lease` covers the references of one message. Each thing that still needs them, such as a running
`decode` or a `Lazy`, has a `Hold` on it. When the last hold ends, the source's `done` is called.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from tensorpost.errors import TensorpostError
from tensorpost.transfer.log import log
from tensorpost.transfer.retry import COURTESY_TIMEOUT, Retry
from tensorpost.transfer.source import Source

SourceLike = Source | str | os.PathLike[str]

_outstanding: set[Lease] = set()


class Lease:
    """A receiver's use of some references of a source, which it opens if given a URL or a path."""

    # Set by `storage.locations`, which knows every kind of source.
    open_location: ClassVar[
        Callable[[str | os.PathLike[str], float], tuple[Source, Callable[[], None]]]
    ]

    def __init__(self, source: SourceLike, refs: list[str], timeout: float) -> None:
        if isinstance(source, (str, os.PathLike)):
            self.source, self._close = Lease.open_location(source, timeout)
        else:
            self.source, self._close = source, lambda: None
        self.holds: set[int] = set()
        self._unsent = [refs]  # popped by whichever thread comes first
        self._patience = min(timeout, COURTESY_TIMEOUT)
        self._receiver_id = os.urandom(16).hex()
        self._pid = os.getpid()

    def send(self) -> None:
        """Call the source's `done`. A failure is logged, and leaves the reference to its ttl."""
        try:
            refs = self._unsent.pop()
        except IndexError:
            return
        done = getattr(self.source, "done", None)
        try:
            if done is not None and os.getpid() == self._pid:  # a forked child is not the receiver
                for ref in refs:
                    self._tell(done, ref)
        finally:
            self.abandon()

    def _tell(self, done: Callable[[str, str], object], ref: str) -> None:
        try:
            Retry("saying done", self._patience).call(partial(done, ref, self._receiver_id))
        except TensorpostError as error:
            log().warning("the provider was not told that a download is done: %s", error)

    def abandon(self) -> None:
        """End without calling `done`, so that the receiver can try again."""
        self._unsent.clear()
        self._close()
        _outstanding.discard(self)


class Hold:
    """Keeps a lease open. The lease is sent when its last hold is released or collected."""

    __slots__ = ("_lease",)

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        lease.holds.add(id(self))
        if lease._unsent:
            _outstanding.add(lease)

    def _was_last(self) -> bool:
        self._lease.holds.discard(id(self))
        return not self._lease.holds and bool(self._lease._unsent)

    def release(self) -> None:
        if self._was_last():
            self._lease.send()

    def __del__(self) -> None:
        if self._was_last():
            # This can run under any lock, even the threading module's own.
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                _thread.start_new_thread(self._lease.send, ())


@atexit.register
def send_outstanding() -> None:
    """Send the leases that are still open, and wait for those that other threads are sending."""
    for lease in tuple(_outstanding):
        deadline = time.monotonic() + COURTESY_TIMEOUT
        try:
            threading.Thread(target=lease.send, daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread this late
            lease.send()
        # An event would have a lock, which a fork could copy while it is held.
        while lease in _outstanding and lease._pid == os.getpid() and time.monotonic() < deadline:
            time.sleep(0.001)
