"""Messages that the server has sent, until each peer has said how it went.

A poll only looks at a message, so a lost answer loses nothing. The peer's report moves it on:

    waiting -> taken (the peer has the structure, and will fetch lazily) -> done
    waiting -> failed (the message stays, behind those that have not failed) -> taken or done

A delivery ends when every peer is done, unless it is kept open. It is then offered once to each
*session*, the random ID that a `Connection` sends, so a site that restarts gets it again.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Final, Literal

from tensorpost.errors import TransferError, TransferTimeoutError, printable
from tensorpost.mailbox.arguments import check_wait
from tensorpost.mailbox.tasks import TaskId, show_task, task_text, task_type
from tensorpost.options import DEFAULT_TIMEOUT
from tensorpost.transfer.log import log
from tensorpost.transfer.memory import MemoryProvider
from tensorpost.wire.message import open_message

State = Literal["waiting", "taken", "done", "failed"]
WAITING: Final = "waiting"
TAKEN: Final = "taken"
DONE: Final = "done"
FAILED: Final = "failed"


@dataclass(frozen=True)
class Mail:
    """What a poll is answered with."""

    id: str
    task: str
    task_type: str
    message: bytes


class Delivery:
    """One `Server.send`, and how far each peer has come with it.

    Unless it was sent with `snapshot=True`, its arrays must not change until it has ended.
    """

    def __init__(self, outbox: Outbox, mail: Mail, peers: list[str], keep_open: bool) -> None:
        self._outbox, self._id, self._task, self._keep_open = outbox, mail.id, mail.task, keep_open
        self._mail: Mail | None = mail  # None once it has ended
        self._refs = open_message(mail.message).table.refs()
        self._states: dict[str, State] = dict.fromkeys(peers, WAITING)
        self._counts = Counter(self._states.values())
        self._errors: dict[str, TransferError] = {}
        self._sessions: set[tuple[str, str]] = set()  # (peer, session) of those that have it
        self._reported_at = time.monotonic()

    def state(self) -> dict[str, State]:
        """Return each peer's state now. This neither waits nor ends the delivery.

        | state | the peer |
        | --- | --- |
        | `"waiting"` | has not received it yet |
        | `"taken"` | has received it with `lazy=True`, and has not fetched everything |
        | `"done"` | has the value |
        | `"failed"` | could not decode it and may try again, or the delivery ended without it |
        """
        with self._outbox.changed:
            return dict(self._states)

    def wait(self, *, timeout: float = DEFAULT_TIMEOUT) -> dict[str, TransferError | None]:
        """Wait until every peer is done or has failed, and end the delivery.

        Args:
            timeout: Give up on the remaining peers after this many seconds in which none of them
                got anywhere. 0 ends the delivery at once.

        Returns:
            For each peer, None if it has the value, and else the error, which is not raised.
            A peer that was given up on has a `TransferTimeoutError`.
        """
        check_wait("timeout", timeout)
        began = time.monotonic()
        with self._outbox.changed:
            while self._counts[WAITING] or self._counts[TAKEN]:
                left = max(began, self._active_at()) + timeout - time.monotonic()
                if left <= 0:
                    break
                self._outbox.changed.wait(left)
            why = f"it timed out after {timeout:g} s of silence"
            self._outbox.end(self, why, TransferTimeoutError)
            return {peer: self._errors.get(peer) for peer in self._states}

    def _active_at(self) -> float:
        return max([self._reported_at, *map(self._outbox.provider._active_at, self._refs)])

    def _move(self, peer: str, state: State) -> None:
        self._counts[self._states[peer]] -= 1
        self._counts[state] += 1
        self._states[peer] = state
        self._errors.pop(peer, None)

    def _fail(self, peer: str, why: str, kind: type[TransferError] = TransferError) -> None:
        self._move(peer, FAILED)
        text = f"{printable(repr(peer))} did not get {show_task(self._task)}: {why}"
        self._errors[peer] = kind(text)


@dataclass(eq=False)
class _PeerQueues:
    """What one peer may be offered, oldest first: under each task, and all of it under None."""

    arrived: threading.Condition
    queues: dict[str | None, OrderedDict[Delivery, None]] = field(default_factory=dict)

    def add(self, delivery: Delivery) -> None:
        for key in (None, delivery._task):
            self.queues.setdefault(key, OrderedDict())[delivery] = None
        self.arrived.notify_all()

    def remove(self, delivery: Delivery) -> None:
        for key in (None, delivery._task):
            if (queue := self.queues.get(key)) is not None:
                queue.pop(delivery, None)
                if not queue:
                    del self.queues[key]


class Outbox:
    """The deliveries that have not ended. Several may share one message and its references."""

    def __init__(self, provider: MemoryProvider) -> None:
        self.provider = provider
        self._lock = threading.RLock()
        self.changed = threading.Condition(self._lock)  # a delivery's states have
        self._deliveries: dict[str, Delivery] = {}
        self._peers: dict[str, _PeerQueues] = {}
        self._users: Counter[str] = Counter()  # of each reference

    def post(
        self, task_id: TaskId, peers: list[str], message: bytes, keep_open: bool = False
    ) -> Delivery:
        mail = Mail(os.urandom(16).hex(), task_text(task_id), task_type(task_id), message)
        delivery = Delivery(self, mail, peers, keep_open)
        with self._lock:
            self._deliveries[mail.id] = delivery
            self._users.update(delivery._refs)
            for peer in peers:
                self._queues_of(peer).add(delivery)
        return delivery

    def post_again(self, earlier: Delivery, task_id: TaskId, peers: list[str]) -> Delivery | None:
        """Post the message of `earlier`, with no copy of its arrays. None if that has ended."""
        with self._lock:
            mail = earlier._mail
            return None if mail is None else self.post(task_id, peers, mail.message)

    def _queues_of(self, peer: str) -> _PeerQueues:
        if peer not in self._peers:
            self._peers[peer] = _PeerQueues(threading.Condition(self._lock))
        return self._peers[peer]

    def peek(
        self, peer: str, task: str | None, session: str, skipped: Container[str], wait: float
    ) -> Mail | None:
        """Wait up to `wait` seconds for the peer's next message of `task`, or of any task."""

        def find() -> Mail | None:
            second_choice = None
            for delivery in mine.queues.get(task, ()):
                if delivery._id in skipped or (peer, session) in delivery._sessions:
                    continue
                if delivery._states[peer] != FAILED:
                    return delivery._mail
                second_choice = second_choice or delivery._mail
            return second_choice

        with self._lock:
            mine = self._queues_of(peer)
            return mine.arrived.wait_for(find, wait)

    def report(self, delivery_id: str, peer: str, session: str, state: State, why: str) -> None:
        with self._lock:
            delivery = self._deliveries.get(delivery_id)
            if delivery is None or peer not in delivery._states:
                return
            delivery._reported_at = time.monotonic()
            if state != FAILED and delivery._keep_open:
                delivery._sessions.add((peer, session))
            elif state != FAILED:
                self._peers[peer].remove(delivery)
            if delivery._states[peer] == DONE:  # a late or repeated report takes nothing back
                return
            if state == FAILED:
                delivery._fail(peer, printable(why, 1000))
            else:
                delivery._move(peer, state)
            if delivery._counts[DONE] == len(delivery._states) and not delivery._keep_open:
                self.end(delivery, "")
            self.changed.notify_all()

    def end(
        self,
        delivery: Delivery,
        why: str,
        kind: type[TransferError] = TransferError,
        level: int = logging.WARNING,
    ) -> None:
        """Fail the peers that are not done with `why`, and free the arrays."""
        with self._lock:
            if self._deliveries.pop(delivery._id, None) is None:
                return
            for peer, state in tuple(delivery._states.items()):
                self._peers[peer].remove(delivery)
                if state in (WAITING, TAKEN):
                    delivery._fail(peer, why, kind)
                if state != DONE:
                    log().log(level, "%s", delivery._errors[peer])
            for ref in delivery._refs:
                self._users[ref] -= 1
                if not self._users[ref]:
                    del self._users[ref]
                    self.provider.withdraw(ref)
            delivery._mail = None
            self.changed.notify_all()

    def end_task(self, task: str) -> None:
        for delivery in self._open_deliveries():
            if delivery._task == task:  # stragglers are expected here, so they get no warning
                self.end(delivery, "the task was closed", level=logging.INFO)

    def end_idle(self, ttl: float) -> None:
        for delivery in self._open_deliveries():
            if delivery._active_at() < time.monotonic() - ttl:
                why = "it did not come for it within the server's ttl"
                self.end(delivery, why, TransferTimeoutError)

    def close(self) -> None:
        for delivery in self._open_deliveries():
            self.end(delivery, "the server was closed")

    def _open_deliveries(self) -> list[Delivery]:
        with self._lock:
            return list(self._deliveries.values())
