"""The client's end of an upload. `uploads.py` describes the protocol.

A proxy may limit a request's size, and does not say to what. So requests start below the usual
limit and grow, and a 413 sets the limit for the client's later uploads too.
"""

from __future__ import annotations

import time
from collections.abc import Iterator

from tensorpost.buffers.body import views_of
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.digests import DIGEST_SIZES, XXH3, new_hasher
from tensorpost.buffers.memory import Bytes
from tensorpost.errors import ExpiredError, TensorpostError, TransferError
from tensorpost.transfer.http.client import Call, Client
from tensorpost.transfer.http.protocol import OFFSET, PIECE_SIZE, PROTOCOL, SAFE_REQUEST_SIZE
from tensorpost.transfer.log import log
from tensorpost.transfer.retry import COURTESY_TIMEOUT, Retry

_GROWTH = 4
_CLEAN_UP_TIMEOUT = 1.0


def upload(
    client: Client, ref: str, body: Buffer, receivers: int | None, task: str | None = None
) -> None:
    """Copy `body` to the server, resuming after faults. `task` is the mailbox task it is for."""
    began = time.monotonic()
    query: dict[str, object] = {"size": body.size, "receivers": receivers or 0}
    if task is not None:
        query["task"] = task
    sender = _Sender(client, ref, body, query)
    try:
        sender.retry.call(sender.send_the_rest)
    except BaseException:
        if sender.opened:
            abandon(client, ref)
        raise
    log().info("uploaded %d bytes in %.3f s", body.size, time.monotonic() - began)


def abandon(client: Client, ref: str) -> None:
    """Give a failed upload's quota back, if the server can be reached at once."""
    for _ in range(2):  # a kept-alive connection may have been closed
        try:
            with Call(client, _CLEAN_UP_TIMEOUT) as call:
                return call.start("DELETE", f"uploads/{ref}", headers={"Content-Length": "0"})
        except (TensorpostError, TimeoutError):
            return
        except OSError:
            continue


class _Sender:
    """One upload, and how far it has come."""

    def __init__(self, client: Client, ref: str, body: Buffer, query: dict[str, object]) -> None:
        self._client, self._path, self._body, self._query = client, f"uploads/{ref}", body, query
        self._reached = 0
        self.opened = False
        self.retry = Retry("the upload", client.timeout, awaits_server=True)

    def send_the_rest(self) -> None:
        client, offset = self._client, self._ask_offset()
        while True:
            size = client.request_size
            stop = min(offset + size, self._body.size)
            try:
                accepted = self._put(offset, stop)
            except OSError:  # a proxy may have reset the connection before its 413 was read
                client.request_size = min(client.request_size, SAFE_REQUEST_SIZE)
                raise
            if not accepted:
                smaller = max(1, (stop - offset) // PIECE_SIZE // _GROWTH) * PIECE_SIZE
                client.request_size = client.request_limit = smaller
            elif stop == self._body.size:
                return
            else:
                offset = self._note(stop)
                client.request_size = min(size * _GROWTH, client.request_limit)

    def _note(self, offset: int) -> int:
        if offset > self._reached:
            self._reached = offset
            self.retry.progressed()
        return offset

    def _ask_offset(self, timeout: float | None = None) -> int:
        """Open the upload, or find it again."""
        with Call(self._client, timeout) as call:
            call.start("POST", self._path, self._query, {"Content-Length": "0"})
            try:
                call.expect(204)
            except ExpiredError as error:
                if call.response.status == 410 and call.header(PROTOCOL):  # its task is closed
                    raise
                raise TransferError(f"{error}; only a tensorpost server takes uploads") from None
            self.opened = True
            offset = call.header(OFFSET)
        if not offset.isdecimal() or len(offset) > 18 or int(offset) > self._body.size:
            raise ConnectionError("the server did not say how much it has")
        return self._note(int(offset))

    def _put(self, start: int, stop: int) -> bool:
        """Send a range in one request. False if it was too large for a proxy."""
        size, more = stop - start, stop < self._body.size
        headers = {"Content-Length": str(size + -(-size // PIECE_SIZE) * DIGEST_SIZES[XXH3])}
        query = {"offset": start, "more": int(more)}
        with Call(self._client) as call:
            try:
                call.start("PUT", self._path, query, headers, self._with_digests(start, stop))
            except TimeoutError:
                self._ask_offset(COURTESY_TIMEOUT)  # a slow link may have been emptying its buffers
                raise
            if call.response.status == 413 and size > PIECE_SIZE:
                return False
            if call.response.status == 409:
                raise ConnectionError(call.reason() or "a piece was damaged or out of place")
            call.expect(204)
            return True

    def _with_digests(self, start: int, stop: int) -> Iterator[Bytes]:
        for offset in range(start, stop, PIECE_SIZE):
            hasher = new_hasher(XXH3)
            for view in views_of(self._body, offset, min(offset + PIECE_SIZE, stop)):
                hasher.update(view)
                yield view
            yield hasher.digest()
