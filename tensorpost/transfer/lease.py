"""Telling a source, once, that a receiver is done with it."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import threading
from collections.abc import Callable
from functools import partial

from tensorpost.errors import TensorpostError, UsageError, printable, show_type
from tensorpost.transfer.log import log
from tensorpost.transfer.retry import COURTESY_TIMEOUT, Retry
from tensorpost.transfer.source import Source

SourceLike = Source | str | os.PathLike[str]

_outstanding: set[Lease] = set()


class Lease:
    """A receiver's hold on some references of a source."""

    def __init__(self, source: SourceLike, refs: list[str], timeout: float) -> None:
        self.source, self._close = _resolve(source, timeout)
        self.holds: set[int] = set()
        self._unsent = [refs]  # popped by whichever thread comes first
        self._patience = min(timeout, COURTESY_TIMEOUT)
        self._receiver_id = os.urandom(16).hex()
        self._pid = os.getpid()

    def send(self) -> None:
        """The data is safe here, so a failure only leaves the reference to its ttl."""
        try:
            refs = self._unsent.pop()
        except IndexError:
            return
        done = getattr(self.source, "done", None)
        if done is not None and os.getpid() == self._pid:  # a forked child is not the receiver
            for ref in refs:
                try:
                    Retry("saying done", self._patience).call(partial(done, ref, self._receiver_id))
                except TensorpostError as error:
                    log().warning("the provider was not told that a download is done: %s", error)
        self.abandon()

    def abandon(self) -> None:
        """Say nothing, so that the receiver can try again."""
        self._unsent.clear()
        self._close()
        _outstanding.discard(self)


class Hold:
    """A reason to hold a lease back. It is sent when the last is released or collected."""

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
    for lease in tuple(_outstanding):
        sender = threading.Thread(target=lease.send, daemon=True)
        try:
            sender.start()
        except RuntimeError:  # Python 3.12 starts no thread this late
            lease.send()
        else:
            sender.join(COURTESY_TIMEOUT)


def _resolve(source: SourceLike, timeout: float) -> tuple[Source, Callable[[], None]]:
    """A source, and how to close what was opened for it."""
    if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        from tensorpost.transfer.http.client import Client
        from tensorpost.transfer.http.source import HttpSource

        client = Client(source, timeout=timeout)
        return HttpSource(client), client.close
    if isinstance(source, (str, os.PathLike)):
        from tensorpost.storage.store import Store

        if "://" not in str(source) and not os.path.isdir(source):
            raise UsageError(
                f"source={printable(repr(str(source)))} is no folder; a server's URL starts with http://"
            )
        return Store(source), lambda: None
    if not callable(getattr(source, "open", None)):
        raise UsageError(f"source must be a URL or a Source, not a {show_type(type(source))}")
    return source, lambda: None
