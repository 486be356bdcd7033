"""A peer's end of the inbox: upload the arrays, then post the message that refers to them."""

from __future__ import annotations

import os
from collections.abc import Mapping

from tensorpost.buffers.buffer import Buffer, buffer_of
from tensorpost.engine import EncodeConfig
from tensorpost.errors import TransferError
from tensorpost.message.encoder import encode_with
from tensorpost.transfer.http.client import Call, Client
from tensorpost.transfer.http.protocol import SAFE_REQUEST_SIZE
from tensorpost.transfer.http.uploader import abandon, upload
from tensorpost.transfer.provider import Provider
from tensorpost.transfer.retry import Retry


class _TaskUploads(Provider):
    """The uploads of one `send`. The server is told their task, which may be closed."""

    def __init__(self, client: Client, task: str) -> None:
        self._client, self._task = client, task
        self.refs: set[str] = set()

    def offer(self, ref: str, body: Buffer, receivers: int | None) -> None:
        upload(self._client, ref, body, receivers, self._task)
        self.refs.add(ref)

    def withdraw(self, ref: str) -> None:
        self.refs.discard(ref)
        abandon(self._client, ref)


def send(client: Client, task: str, obj: object, config: EncodeConfig) -> None:
    """Return once the server has all of `obj`. A failure leaves nothing there."""
    uploads, message_id, query = _TaskUploads(client, task), os.urandom(16).hex(), {"task": task}
    try:
        message = encode_with(obj, config.replace(provider=uploads, receivers=1))
        if len(message) > SAFE_REQUEST_SIZE:
            uploads.offer(message_id, buffer_of(message), None)
            message, query["uploaded"] = b"", "1"
        command(client, "the send", "PUT", f"inbox/{message_id}", query, message)
    except BaseException:
        for ref in tuple(uploads.refs):  # or they would hold the quota
            uploads.withdraw(ref)
        raise


def command(
    client: Client,
    what: str,
    method: str,
    path: str,
    query: Mapping[str, object] | None = None,
    body: bytes = b"",
    timeout: float | None = None,
) -> None:
    """Make a request that is safe to repeat, and has no answer but its status."""
    reasons: list[str] = []

    def attempt() -> None:
        with Call(client, timeout) as call:
            call.start(method, path, query, {"Content-Length": str(len(body))}, [body])
            if call.response.status == 409:
                reasons.append(call.reason())
                # Damage to the version could read like that once, but not twice.
                if sum("upgrade" in reason for reason in reasons) > 1:
                    raise TransferError(f"the server cannot read the message: {reasons[-1]}")
                raise ConnectionError(f"the server could not read the message: {reasons[-1]}")
            call.expect(204)

    Retry(what, timeout or client.timeout, awaits_server=method == "PUT").call(attempt)
