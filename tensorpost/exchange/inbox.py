"""Messages that peers have sent to the server, until it receives them."""

from __future__ import annotations

import threading
import time
from bisect import insort
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from tensorpost.errors import TransferCancelledError, TransferError, printable
from tensorpost.transfer.download import Flag

_REMEMBERED = 65536
_POLL = 0.1


@dataclass(eq=False)
class Envelope:
    task_id: str
    peer: str
    message: bytes
    failures: int = 0
    posted_at: float = field(default_factory=time.monotonic)


class Inbox:
    def __init__(self) -> None:
        self._letters: dict[str, list[Envelope]] = {}
        self._seen: OrderedDict[tuple[str, str], None] = OrderedDict()
        self._changed = threading.Condition()
        self._closed = False

    def has_seen(self, peer: str, letter_id: str) -> bool:
        return (peer, letter_id) in self._seen

    def post(self, letter: Envelope, letter_id: str) -> None:
        """A letter that is posted again, because the answer was lost, is dropped."""
        with self._changed:
            if not self.has_seen(letter.peer, letter_id):
                self._seen[letter.peer, letter_id] = None
                if len(self._seen) > _REMEMBERED:
                    self._seen.popitem(last=False)
                self.put_back(letter)

    def put_back(self, letter: Envelope) -> None:
        with self._changed:
            insort(
                self._letters.setdefault(letter.task_id, []),
                letter,
                key=lambda item: item.posted_at,
            )
            self._changed.notify_all()

    def take(
        self,
        task_id: str,
        peer: str | None,
        timeout: float,
        cancel: Flag | None,
        active_at: Callable[[], float],
    ) -> Envelope:
        began = time.monotonic()
        with self._changed:
            while not self._closed:
                waiting = self._letters.get(task_id, [])
                # Each peer's letters keep their order, and one that failed holds up no other peer.
                # If a second try fails too, the peer's later letters may be the remedy.
                ordered = sorted(waiting, key=lambda item: max(item.failures, 1))
                firsts = {
                    item.peer: item for item in reversed(ordered) if peer in (None, item.peer)
                }
                letter = min(
                    firsts.values(), key=lambda item: (item.failures, item.posted_at), default=None
                )
                if letter is not None:
                    self._remove(letter)
                    return letter
                if cancel is not None and cancel.is_set():
                    raise TransferCancelledError("the wait for a message was cancelled")
                if time.monotonic() > max(began, active_at()) + timeout:
                    sender = "any peer" if peer is None else printable(repr(peer))
                    raise TransferError(
                        f"timed out: nothing came from {sender} for the task "
                        f"{printable(repr(task_id))} in {timeout:g} s; wait again or raise timeout="
                    )
                self._changed.wait(min(_POLL, timeout))
        raise TransferError("the server is closed")

    def _remove(self, letter: Envelope) -> None:
        self._letters[letter.task_id].remove(letter)
        if not self._letters[letter.task_id]:
            del self._letters[letter.task_id]

    def take_all(self, task_id: str) -> list[Envelope]:
        with self._changed:
            return self._letters.pop(task_id, [])

    def drop_older(self, ttl: float) -> None:
        horizon = time.monotonic() - ttl
        with self._changed:
            for letter in [item for waiting in self._letters.values() for item in waiting]:
                if letter.posted_at < horizon:
                    self._remove(letter)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._letters.clear()
            self._changed.notify_all()
