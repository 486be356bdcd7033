"""Messages that the server has sent, until each peer has said how it went."""

from __future__ import annotations

import os
import threading
import time

from tensorpost.errors import TransferError, check_seconds, printable
from tensorpost.transfer.log import log
from tensorpost.transfer.memory import MemoryProvider
from tensorpost.transfer.retry import DEFAULT_TIMEOUT
from tensorpost.wire.message import open_message

TAKEN, DONE, FAILED = "taken", "done", "failed"


class Delivery:
    """One `server.send`. Its arrays must not change until `wait` has returned."""

    def __init__(self, outbox: Outbox, task_id: str, peers: list[str], message: bytes) -> None:
        self._outbox, self._task_id, self._peers, self._message = outbox, task_id, peers, message
        self._id = os.urandom(16).hex()
        self._refs = open_message(message).table.refs()
        self._untaken = set(peers)
        self._outcomes: dict[str, TransferError | None] = {}
        self._reported_at = time.monotonic()

    def wait(self, *, timeout: float = DEFAULT_TIMEOUT) -> dict[str, TransferError | None]:
        """Each peer's outcome: None if it has the value, else an error. This ends the delivery."""
        check_seconds("timeout", timeout)
        began = time.monotonic()
        with self._outbox.changed:
            while len(self._outcomes) < len(self._peers):
                left = max(began, self._active_at()) + timeout - time.monotonic()
                if left <= 0:
                    break
                self._outbox.changed.wait(left)
            self._outbox.end(self, f"it timed out after {timeout:g} s of silence")
            return {peer: self._outcomes[peer] for peer in self._peers}

    def _active_at(self) -> float:
        return max([self._reported_at, *map(self._outbox.provider._active_at, self._refs)])

    def _fail(self, peer: str, why: str) -> None:
        task = printable(repr(self._task_id))
        self._outcomes[peer] = TransferError(
            f"{printable(repr(peer))} did not get the task {task}: {why}"
        )


class Outbox:
    def __init__(self, provider: MemoryProvider) -> None:
        self.provider = provider
        self.changed = threading.Condition()
        self._deliveries: dict[str, Delivery] = {}
        self._closed = False

    def post(self, task_id: str, peers: list[str], message: bytes) -> Delivery:
        delivery = Delivery(self, task_id, peers, message)
        with self.changed:
            self._deliveries[delivery._id] = delivery
            self.changed.notify_all()
        return delivery

    def peek(self, task_id: str, peer: str, wait: float) -> tuple[str, bytes] | None:
        """A message stays until the peer reports, so a lost answer loses nothing."""

        def find() -> Delivery | None:
            waiting = [
                d for d in self._deliveries.values() if d._task_id == task_id and peer in d._untaken
            ]
            # One that the peer failed to decode must not hold up a newer one.
            return min(waiting, key=lambda delivery: peer in delivery._outcomes, default=None)

        with self.changed:
            self.changed.wait_for(lambda: self._closed or find(), wait)
            delivery = find()
            return (delivery._id, delivery._message) if delivery else None

    def report(self, delivery_id: str, peer: str, state: str, why: str) -> None:
        with self.changed:
            delivery = self._deliveries.get(delivery_id)
            if delivery is None or peer not in delivery._peers:
                return
            delivery._reported_at = time.monotonic()
            if state == FAILED:
                if delivery._outcomes.get(peer, True) is not None:
                    delivery._fail(peer, printable(why, 1000))
            else:
                delivery._untaken.discard(peer)
                if state == DONE:
                    delivery._outcomes[peer] = None
                elif delivery._outcomes.get(peer):
                    del delivery._outcomes[peer]
            if sum(outcome is None for outcome in delivery._outcomes.values()) == len(
                delivery._peers
            ):
                self.end(delivery, "")
            self.changed.notify_all()

    def end(self, delivery: Delivery, why: str) -> None:
        with self.changed:
            if self._deliveries.pop(delivery._id, None) is not None:
                for peer in delivery._peers:
                    if peer not in delivery._outcomes:
                        delivery._fail(peer, why)
                    if (outcome := delivery._outcomes[peer]) is not None:
                        log().warning("%s", outcome)
                for ref in delivery._refs:
                    self.provider.withdraw(ref)
                delivery._message = b""
                self.changed.notify_all()

    def drop_older(self, ttl: float) -> None:
        for delivery in tuple(self._deliveries.values()):
            if delivery._active_at() < time.monotonic() - ttl:
                self.end(delivery, "it did not come for it within the server's ttl")

    def close(self) -> None:
        with self.changed:
            self._closed = True
            for delivery in tuple(self._deliveries.values()):
                self.end(delivery, "the server was closed")
            self.changed.notify_all()
