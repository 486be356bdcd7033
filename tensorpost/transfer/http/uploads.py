"""Uploads, at both ends. A body goes up in pieces, each followed by its digest.

`POST uploads/<ref>` opens an upload, or finds it again, and answers with the bytes so far.
`PUT uploads/<ref>` carries the rest. After any fault the sender starts again at the POST.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorpost.buffers.body import views_of
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.digests import DIGEST_SIZES, XXH3, digest, new_hasher
from tensorpost.buffers.memory import Bytes, scratch
from tensorpost.errors import ExpiredError, TransferError
from tensorpost.transfer.http.client import Call, Client
from tensorpost.transfer.http.request import RefusalError, Request, whole_number
from tensorpost.transfer.log import log
from tensorpost.transfer.memory import MemoryProvider
from tensorpost.transfer.retry import COURTESY_TIMEOUT, Retry
from tensorpost.transfer.spool import Budget, SpillPolicy, Spool

PIECE_SIZE = 256 << 10
LEAST_CHARGE = 64 << 10  # so that the quota also bounds the number of uploads

_DIGEST_SIZE = DIGEST_SIZES[XXH3]
_OFFSET = "Tensorpost-Offset"


def upload(client: Client, ref: str, body: Buffer, receivers: int | None) -> None:
    began, reached = time.monotonic(), 0
    retry = Retry("the upload", client.timeout, awaits_server=True)

    def ask_offset(timeout: float | None = None) -> int:
        nonlocal reached
        with Call(client, timeout) as call:
            query = {"size": body.size, "receivers": receivers or 0}
            call.start("POST", f"uploads/{ref}", query, {"Content-Length": "0"})
            call.expect(204)
            if not call.header(_OFFSET).isdecimal():
                raise ConnectionError("the server did not say how much it has")
            offset = int(call.header(_OFFSET))
        if offset > reached:
            reached = offset
            retry.progressed()
        return offset

    def attempt() -> None:
        offset = ask_offset()
        left = body.size - offset
        headers = {"Content-Length": str(left + -(-left // PIECE_SIZE) * _DIGEST_SIZE)}
        with Call(client) as call:
            try:
                call.start(
                    "PUT",
                    f"uploads/{ref}",
                    {"offset": offset},
                    headers,
                    _with_digests(body, offset),
                )
            except TimeoutError:
                ask_offset(COURTESY_TIMEOUT)  # a slow link may have been emptying its buffers
                raise
            if call.response.status == 409:
                raise ConnectionError("a piece was damaged or out of place")
            call.expect(204)

    try:
        retry.call(attempt)
    except ExpiredError as error:
        raise TransferError(f"{error}; only a tensorpost server takes uploads") from None
    log().info("uploaded %d bytes in %.3f s", body.size, time.monotonic() - began)


def _with_digests(body: Buffer, offset: int) -> Iterator[Bytes]:
    for start in range(offset, body.size, PIECE_SIZE):
        hasher = new_hasher(XXH3)
        for view in views_of(body, start, min(start + PIECE_SIZE, body.size)):
            hasher.update(view)
            yield view
        yield hasher.digest()


@dataclass(eq=False)
class _Upload:
    peer: str
    size: int
    receivers: int | None
    spool: Spool | None  # None once it is whole and belongs to the provider
    offset: int = 0
    active_at: float = field(default_factory=time.monotonic)
    writing: threading.Lock = field(default_factory=threading.Lock)


class Uploads:
    """The server's end. A body is offered to `provider` only once it is whole."""

    def __init__(
        self, provider: MemoryProvider, quota: Budget, room: SpillPolicy, patience: float
    ) -> None:
        self._provider, self.quota, self._spill, self._patience = provider, quota, room, patience
        self._uploads: dict[str, _Upload] = {}
        self._lock = threading.Lock()

    def owner(self, ref: str) -> str | None:
        found = self._uploads.get(ref)
        return found.peer if found else None

    def active_at(self, peer: str | None) -> float:
        found = tuple(self._uploads.values())
        return max((u.active_at for u in found if peer in (None, u.peer)), default=0.0)

    def begin(self, request: Request, ref: str) -> None:
        size = whole_number(request.query.get("size"), "size")
        receivers = whole_number(request.query.get("receivers"), "receivers") or None
        with self._lock:
            found = self._uploads.get(ref)
            if found is None and ref not in self._provider._held:
                found = _Upload(request.peer, size, receivers, self._spool(size))
                self._uploads[ref] = found
        if found is None or (found.peer, found.size) != (request.peer, size):
            raise RefusalError(403, "this reference is taken")
        found.active_at = time.monotonic()
        request.reply(204, headers={_OFFSET: str(found.offset)})

    def _spool(self, size: int) -> Spool:
        spool = Spool(size, self._spill)
        if not self.quota.lend(max(size, LEAST_CHARGE), spool):
            raise over_quota(size, self.quota)
        return spool

    def take(self, request: Request, ref: str) -> None:
        found = self._uploads.get(ref)
        if found is None or found.peer != request.peer:
            raise RefusalError(409, "no such upload is open")
        offset = whole_number(request.query.get("offset"), "offset")
        memory = scratch(PIECE_SIZE + _DIGEST_SIZE)
        while request.unread:
            size = min(PIECE_SIZE, found.size - offset)
            if size <= 0:
                raise RefusalError(409, "the request is longer than the upload")
            request.readinto(memory[: size + _DIGEST_SIZE])
            if digest(memory[:size]) != memory[size : size + _DIGEST_SIZE]:
                raise RefusalError(409, "a piece does not match its digest")
            self._append(found, offset, memory[:size])
            offset += size
        with found.writing:
            if found.offset < found.size or self._uploads.get(ref) is not found:
                raise RefusalError(409, "the upload is not whole")
            if found.spool is not None:
                self._provider.offer(ref, found.spool, found.receivers)
                found.spool = None
        request.reply(204)

    def _append(self, found: _Upload, offset: int, piece: memoryview) -> None:
        with found.writing:  # a connection that its sender gave up on may still be delivering
            if offset > found.offset or offset % PIECE_SIZE:
                raise RefusalError(409, "the piece is out of place")
            if offset == found.offset and found.spool is not None:
                found.spool.write(offset, piece)
                found.offset += len(piece)
            found.active_at = time.monotonic()

    def withdraw(self, request: Request, ref: str) -> None:
        if self.owner(ref) == request.peer:
            self._uploads.pop(ref, None)
            self._provider.withdraw(ref)
        request.reply(204)

    def forget_idle(self, everything: bool = False) -> None:
        """A finished upload is remembered for a while, so that a late retry is not a new one."""
        horizon = time.monotonic() - self._patience
        for ref, found in tuple(self._uploads.items()):
            if everything or (found.active_at < horizon and ref not in self._provider._held):
                self._uploads.pop(ref, None)


def over_quota(size: int, quota: Budget) -> RefusalError:
    return RefusalError(
        413,
        f"{size:,} more bytes do not fit in the server's upload_quota of {quota.size:,}; "
        "raise it, or send again when earlier uploads have been received",
    )
