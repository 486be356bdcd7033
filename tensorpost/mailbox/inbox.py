"""Messages that peers have sent to the server, until it receives them.

A task has one queue for each peer, and the peers take turns by the age of their first messages.
Decoding may fail for a reason that the receiver can mend, so such a message is put back:

- After one failure it keeps its place in its peer's queue, but other peers go first.
- After more, its peer's later messages go first too, as they may be the correction.

Posting and taking cost O(log n), however many messages and peers wait.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush

from tensorpost.errors import TransferCancelledError, TransferError
from tensorpost.mailbox.tasks import RecentSet, closed_task
from tensorpost.options import Flag

_CANCEL_CHECK = 0.1
_serials = itertools.count()


@dataclass(eq=False)
class Envelope:
    """A message in the inbox. It holds its share of the quota for as long as it lives."""

    task: str
    peer: str
    message: bytes
    failures: int = 0
    serial: int = 0  # the order of arrival
    posted_at: float = 0.0


_Turn = tuple[int, int, str]  # a peer's first message: its failures, its serial, the peer


@dataclass(eq=False)
class _TaskQueue:
    """One task's messages."""

    by_peer: dict[str, list[tuple[int, int, Envelope]]] = field(default_factory=dict)  # heaps
    turns: list[_Turn] = field(default_factory=list)  # a heap; outdated items are skipped

    def __iter__(self) -> Iterator[Envelope]:
        return (item[-1] for queue in self.by_peer.values() for item in queue)

    def push(self, envelope: Envelope) -> None:
        queue = self.by_peer.setdefault(envelope.peer, [])
        heappush(queue, (max(envelope.failures, 1), envelope.serial, envelope))
        if queue[0][-1] is envelope:
            self._queue_turn(envelope.peer)

    def pop(self, peer: str) -> Envelope:
        envelope = heappop(self.by_peer[peer])[-1]
        if self.by_peer[peer]:
            self._queue_turn(peer)
        else:
            del self.by_peer[peer]
        return envelope

    def first(self, peer: str) -> Envelope:
        return self.by_peer[peer][0][-1]

    def next_peer(self, excluded: Container[str], posted_by: float) -> str | None:
        found, passed_over = None, set()
        while self.turns and found is None:
            peer = self.turns[0][-1]
            if peer not in self.by_peer or self.turns[0] != self._turn(peer):
                heappop(self.turns)
            elif peer in excluded or self.first(peer).posted_at > posted_by:
                passed_over.add(heappop(self.turns))
            else:
                found = peer
        for turn in passed_over:
            heappush(self.turns, turn)
        return found

    def _turn(self, peer: str) -> _Turn:
        first = self.first(peer)
        return first.failures, first.serial, peer

    def _queue_turn(self, peer: str) -> None:
        heappush(self.turns, self._turn(peer))
        if len(self.turns) > 2 * len(self.by_peer):  # taking by name never visits the heap
            self.turns = [self._turn(name) for name in self.by_peer]
            heapify(self.turns)


class Inbox:
    """Every task's messages. It also knows which tasks are closed."""

    def __init__(self) -> None:
        self._letters: dict[str, _TaskQueue] = {}
        self._seen = RecentSet()
        self._closed_tasks = RecentSet()
        self._changed = threading.Condition()
        self._closed = False

    def has_seen(self, peer: str, message_id: str) -> bool:
        return (peer, message_id) in self._seen

    def check_open(self, task: str) -> None:
        if task in self._closed_tasks:
            raise closed_task(task)

    def post(self, envelope: Envelope, message_id: str) -> None:
        """Add a message, unless it is being posted again because our answer was lost."""
        with self._changed:
            if not self.has_seen(envelope.peer, message_id):
                self.check_open(envelope.task)
                self._seen.add((envelope.peer, message_id))
                envelope.serial, envelope.posted_at = next(_serials), time.monotonic()
                self.put_back(envelope)

    def put_back(self, envelope: Envelope) -> bool:
        """Queue a message at its old place. Return False if its task has been closed."""
        with self._changed:
            if self._closed or envelope.task in self._closed_tasks:
                return False
            self._letters.setdefault(envelope.task, _TaskQueue()).push(envelope)
            self._changed.notify_all()
            return True

    def take(
        self,
        task: str,
        deadline: Callable[[], float],
        cancel: Flag | None,
        *,
        peer: str | None = None,
        excluded: Container[str] = (),
        posted_by: float = math.inf,
    ) -> Envelope | None:
        """Wait for the next message. Return None after `deadline()`, which may move on."""
        until = 0.0
        with self._changed:
            while not self._closed:
                self.check_open(task)
                if queue := self._letters.get(task):
                    sender = queue.next_peer(excluded, posted_by) if peer is None else peer
                    if sender is not None and sender in queue.by_peer:
                        envelope = queue.pop(sender)
                        if not queue.by_peer:
                            del self._letters[task]
                        return envelope
                if cancel is not None and cancel.is_set():
                    raise TransferCancelledError("the wait for a message was cancelled")
                now = time.monotonic()
                if now >= until and now >= (until := deadline()):
                    return None
                self._changed.wait(min(_CANCEL_CHECK, until - now))
        raise TransferError("the server is closed")

    def take_all(self, task: str, *, close: bool = False) -> list[Envelope]:
        with self._changed:
            if close:
                self._closed_tasks.add(task)
                self._changed.notify_all()
            return list(self._letters.pop(task, ()))

    def reopen(self, task: str) -> None:
        with self._changed:
            self._closed_tasks.discard(task)

    def take_older(self, ttl: float) -> list[Envelope]:
        horizon, old = time.monotonic() - ttl, []
        with self._changed:
            for task, queue in tuple(self._letters.items()):
                if any(envelope.posted_at < horizon for envelope in queue):
                    for envelope in self._letters.pop(task):
                        if envelope.posted_at < horizon:
                            old.append(envelope)
                        else:
                            self.put_back(envelope)
        return old

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._letters.clear()
            self._changed.notify_all()
