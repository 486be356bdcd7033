"""One copy of the arrays for all the sites that are sent the same ones.

Frameworks build a task for each site, under an ID of its own, and may copy the payload for it. So
equal arrays are found by their digests, not by their identity or their task.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Iterable

from tensorpost.buffers.buffer import Buffer
from tensorpost.engine import EncodeConfig
from tensorpost.mailbox.outbox import Delivery
from tensorpost.mailbox.server import Server
from tensorpost.message.encoder import encode_with
from tensorpost.transfer.provider import Provider
from tensorpost.wire.message import open_message


class Snapshots:
    """Sends snapshots of arrays, and shares those that a delivery still holds."""

    def __init__(self) -> None:
        self._held: dict[Hashable, weakref.WeakSet[Delivery]] = {}
        self._lock = threading.Lock()  # sites that ask together must not each make a copy

    def send(
        self,
        server: Server,
        arrays: list[object],
        task: str,
        peers: Iterable[str] | str | None,
        config: EncodeConfig,
    ) -> Delivery:
        names, fingerprint = server._recipients(peers), _fingerprint(arrays, config)
        with self._lock:
            for key, users in tuple(self._held.items()):
                if not any(user._mail for user in users):
                    del self._held[key]
            users = self._held.setdefault(fingerprint, weakref.WeakSet())
            shared = (server._routes.outbox.post_again(user, task, names) for user in tuple(users))
            delivery = next(filter(None, shared), None) or server._send(
                arrays, task, names, config.replace(snapshot=True), keep_open=False
            )
            users.add(delivery)
            return delivery


class _Nowhere(Provider):
    """Keeps nothing, so that encoding with it only computes the digests."""

    def offer(self, ref: str, body: Buffer, receivers: int | None) -> None:
        pass

    def withdraw(self, ref: str) -> None:
        pass


def _fingerprint(arrays: list[object], config: EncodeConfig) -> Hashable:
    """Return all that a message of `arrays` says, except for its random reference ID."""
    # The encodings give equal bytes for equal arrays, so their cost is spared.
    plain = config.replace(snapshot=False, compress=False, quantize=None, split=None, key=None)
    message = open_message(encode_with(arrays, plain.replace(provider=_Nowhere(), inline_limit=0)))
    entries = tuple((entry.spec.packed, entry.offset) for entry in message.table.entries)
    return (
        bytes(message.tree),
        message.table.types,
        entries,
        tuple(body.digests for body in message.table.bodies),
    )
