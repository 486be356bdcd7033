"""The server's end of an upload. A body comes in pieces, each followed by its digest.

`POST uploads/<ref>` opens an upload, or finds it again, and answers with the bytes so far. One or
more `PUT uploads/<ref>` carry the rest. After any fault the sender starts again at the POST.

An upload is charged to the quotas in full when it opens, and until its spool is freed. A sender
that fails withdraws its upload. One that was killed cannot, so its upload is dropped after a while,
or as soon as another needs the room.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorpost.buffers.digests import DIGEST_SIZES, XXH3, digest
from tensorpost.buffers.memory import scratch
from tensorpost.transfer.http.protocol import OFFSET, PIECE_SIZE
from tensorpost.transfer.http.request import RefusalError, Request, whole_number
from tensorpost.transfer.memory import MemoryProvider
from tensorpost.transfer.spool import Budget, SpillPolicy, Spool

_LEAST_CHARGE = 64 << 10  # so that a quota also bounds the number of uploads and messages
_DIGEST_SIZE = DIGEST_SIZES[XXH3]
_RESUME_WITHIN = 2.0  # seconds in which a living sender comes back after a fault


@dataclass(eq=False)
class _Upload:
    """An upload, from its first request until a while after its reference has ended."""

    peer: str
    size: int
    receivers: int | None
    task: str | None  # the mailbox task that it is for
    spool: Spool | None  # None once it belongs to the provider, or has been dropped
    offset: int = 0
    requests: int = 0  # that are being read now
    broken_off: bool = False
    active_at: float = field(default_factory=time.monotonic)
    writing: threading.Lock = field(default_factory=threading.Lock)


class Uploads:
    """A server's uploads and quotas. A body is offered to `provider` only once it is whole."""

    def __init__(
        self,
        provider: MemoryProvider,
        quota: Budget,
        spill: SpillPolicy,
        patience: float,
        peer_quota: int | Mapping[str, int] | None = None,
    ) -> None:
        self._provider, self._quota, self._spill, self._patience = provider, quota, spill, patience
        self._peer_quota = dict(peer_quota) if isinstance(peer_quota, Mapping) else peer_quota
        self._peer_budgets: dict[str, Budget] = {}
        self._uploads: dict[str, _Upload] = {}
        self._unfinished: dict[str, _Upload] = {}  # not whole yet, or still without their message
        self._lock = threading.RLock()

    def charge(self, peer: str, size: int, holder: object) -> None:
        """Count `size` bytes against the quotas for as long as `holder` lives, or refuse."""
        charge = max(size, _LEAST_CHARGE)
        with self._lock:
            budgets = {"the server's upload_quota": self._quota, **self._own_budget(peer)}
            for name, budget in budgets.items():
                if not self._make_room(budget, charge, peer):
                    raise RefusalError(
                        413,
                        f"{size:,} more bytes do not fit in {name} of {budget.size:,}; "
                        "raise it, or send again when earlier uploads have been received",
                    )
            for budget in budgets.values():
                budget.lend(charge, holder)

    def _own_budget(self, peer: str) -> dict[str, Budget]:
        quota = self._peer_quota
        size = quota.get(peer) if isinstance(quota, dict) else quota
        if size is None:
            return {}
        return {"this peer's peer_quota": self._peer_budgets.setdefault(peer, Budget(size))}

    def _make_room(self, budget: Budget, size: int, peer: str) -> bool:
        """Drop uploads whose senders have gone, until `size` bytes fit."""
        if budget.has_room(size) or size > budget.size:
            return budget.has_room(size)
        may_come_back = False
        for ref, found in tuple(self._unfinished.items()):
            idle = time.monotonic() - found.active_at
            # A peer that starts anew has likely restarted. Another may only be behind a slow proxy.
            broken = found.spool is not None and (found.broken_off or found.peer == peer)
            frees_room = budget is self._quota or found.peer == peer
            if found.requests or not frees_room or not (broken or idle > self._patience / 4):
                continue
            if idle < _RESUME_WITHIN:
                may_come_back = True
                continue
            self._drop(ref)
            if budget.has_room(size):
                return True
        if may_come_back:
            text = "an unfinished upload holds the upload_quota or peer_quota for now"
            raise RefusalError(503, text, {"Retry-After": "1"})
        return False

    def owner(self, ref: str) -> str | None:
        found = self._provider._held.get(ref) or self._uploads.get(ref)
        return found.peer if found else None

    def active_at(self, task: str, peer: str | None) -> float:
        """Return when data for this task last came from `peer`, or from anyone."""
        with self._lock:
            return max(
                (
                    found.active_at
                    for found in self._unfinished.values()
                    if found.task == task and peer in (None, found.peer)
                ),
                default=0.0,
            )

    def begin(self, request: Request, ref: str) -> None:
        """Answer `POST uploads/<ref>`."""
        size = whole_number(request.query.get("size"), "size")
        receivers = whole_number(request.query.get("receivers"), "receivers") or None
        with self._lock:
            found = self._uploads.get(ref)
            if found is None and ref not in self._provider._held:
                spool = self._spool(request.peer, size)
                found = _Upload(request.peer, size, receivers, request.query.get("task"), spool)
                self._uploads[ref] = self._unfinished[ref] = found
        if found is None or (found.peer, found.size) != (request.peer, size):
            raise RefusalError(403, "this reference is taken")
        found.active_at, found.broken_off = time.monotonic(), False
        request.reply(204, headers={OFFSET: str(found.offset)})

    def _spool(self, peer: str, size: int) -> Spool:
        spool = Spool(size, self._spill)
        self.charge(peer, size, spool)
        return spool

    def take(self, request: Request, ref: str) -> None:
        """Answer `PUT uploads/<ref>`."""
        offset = whole_number(request.query.get("offset"), "offset")
        with self._lock:
            found = self._uploads.get(ref)
            if found is None or found.peer != request.peer:
                raise RefusalError(409, "no such upload is open")
            found.requests += 1
        try:
            self._read_pieces(request, ref, found, offset)
        except OSError:
            found.broken_off = True
            raise
        finally:
            with self._lock:
                found.requests -= 1
        if request.query.get("more") != "1":
            self._finish(ref, found)
        request.reply(204)

    def _read_pieces(self, request: Request, ref: str, found: _Upload, offset: int) -> None:
        memory = scratch(PIECE_SIZE + _DIGEST_SIZE)
        while request.unread:
            size = min(PIECE_SIZE, found.size - offset)
            if size <= 0:
                raise RefusalError(409, "the request is longer than the upload")
            request.readinto(memory[: size + _DIGEST_SIZE])
            if digest(memory[:size]) != memory[size : size + _DIGEST_SIZE]:
                raise RefusalError(409, "a piece does not match its digest")
            with found.writing:  # a connection that its sender gave up on may still be delivering
                if self._uploads.get(ref) is not found:
                    raise RefusalError(409, "the upload was dropped")
                if offset > found.offset or offset % PIECE_SIZE:
                    raise RefusalError(409, "the piece is out of place")
                if offset == found.offset and found.spool is not None:
                    found.spool.write(offset, memory[:size])
                    found.offset += size
                found.active_at = time.monotonic()
            offset += size

    def _finish(self, ref: str, found: _Upload) -> None:
        with self._lock, found.writing:
            if found.offset < found.size or self._uploads.get(ref) is not found:
                raise RefusalError(409, "the upload is not whole")
            if found.spool is not None:
                with self._provider._changed:
                    if ref in self._provider._held:  # a topic's index may have appeared meanwhile
                        raise RefusalError(403, "this reference is taken")
                    self._provider._offer_for(found.peer, ref, found.spool, found.receivers)
                found.spool = None
            if found.task is None:
                self._unfinished.pop(ref, None)

    def replace_index(self, request: Request, ref: str) -> None:
        """Answer `PUT indexes/<ref>` and `DELETE indexes/<ref>`."""
        spool = None
        if request.command == "PUT":
            spool = self._spool(request.peer, request.unread)
            spool.write(0, request.read(request.unread))
        self._provider._replace(ref, spool, request.query.get("replaces", ""), request.peer)
        request.reply(204)

    def claim(self, peer: str, refs: list[str]) -> None:
        """Hand these uploads over to the message that refers to them, which is now their owner."""
        with self._lock:
            if any(self.owner(ref) != peer or ref not in self._provider._held for ref in refs):
                raise RefusalError(
                    403,
                    "a message may refer only to its sender's own uploads; "
                    "if the server has restarted, send the value again",
                )
            for ref in refs:
                self._unfinished.pop(ref, None)

    def withdraw(self, peer: str, ref: str) -> None:
        """Drop an upload, whole or not, if it is this peer's."""
        with self._lock:
            if ref in self._uploads and self._uploads[ref].peer == peer:
                self._drop(ref)

    def _drop(self, ref: str) -> None:
        found = self._uploads.pop(ref)
        self._unfinished.pop(ref, None)
        with found.writing:
            found.spool = None  # now, though a stalled request may still refer to the upload
        with self._provider._changed:
            if self.owner(ref) == found.peer:  # or another has written an index of this name since
                self._provider.withdraw(ref)

    def drop_task(self, task: str) -> None:
        """Drop what is on its way for a task."""
        with self._lock:
            for ref, found in tuple(self._unfinished.items()):
                if found.task == task:
                    self._drop(ref)

    def forget_idle(self, everything: bool = False) -> None:
        """Drop idle uploads. An ended one is kept for a while, so that a late retry finds it."""
        horizon = time.monotonic() - self._patience
        with self._lock:
            for ref, found in tuple(self._uploads.items()):
                unwanted = ref in self._unfinished or ref not in self._provider._held
                if everything or (unwanted and found.active_at < horizon):
                    self._drop(ref)
