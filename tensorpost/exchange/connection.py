"""`connect`: a server, seen from a peer that only dials out."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from tensorpost.buffers.buffer import Buffer
from tensorpost.decoder import decode
from tensorpost.encoder import encode
from tensorpost.errors import (
    CorruptError,
    TensorpostError,
    TransferError,
    printable,
    show_error,
)
from tensorpost.exchange.outbox import DONE, FAILED, TAKEN
from tensorpost.exchange.routes import LETTER_ID, LONGEST_POLL, MAX_REPORT_SIZE
from tensorpost.exchange.tasks import TaskId, task_text
from tensorpost.transfer.download import Controls, Flag
from tensorpost.transfer.http.client import Call, Client
from tensorpost.transfer.http.source import HttpSource
from tensorpost.transfer.http.tls import File
from tensorpost.transfer.http.uploads import upload
from tensorpost.transfer.log import log
from tensorpost.transfer.provider import Provider
from tensorpost.transfer.retry import COURTESY_TIMEOUT, DEFAULT_TIMEOUT, Retry
from tensorpost.wire.limits import DEFAULT_LIMITS, Limits, exceeded
from tensorpost.wire.message import open_message


def connect(
    url: str,
    *,
    token: str | None = None,
    certfile: File = None,
    keyfile: File = None,
    cafile: File = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Connection:
    """Nothing is dialled until it is needed. Any thread may use the result."""
    return Connection(
        Client(url, timeout=timeout, token=token, certfile=certfile, keyfile=keyfile, cafile=cafile)
    )


class Connection(HttpSource, Provider):
    """What `connect` returns: a source, and a provider that uploads."""

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the kept-alive connections."""
        self._client.close()

    def offer(self, ref: str, body: Buffer, receivers: int | None) -> None:
        upload(self._client, ref, body, receivers)

    def withdraw(self, ref: str) -> None:
        _request(self._client, "the release", "DELETE", f"uploads/{ref}")

    def wait(self, message: Any, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Return at once: `encode` has uploaded a copy, so the arrays may change already."""

    def send(self, obj: Any, *, task_id: TaskId, **options: Any) -> None:
        """Upload `obj` for `server.receive`, and return once the server has all of it.

        `options` are those of `encode`.
        """
        query = {"task": task_text(task_id)}
        message = encode(obj, provider=self, receivers=1, **options)
        try:
            _request(
                self._client, "the send", "PUT", f"inbox/{os.urandom(16).hex()}", query, message
            )
        except TensorpostError:
            with contextlib.suppress(TensorpostError):  # or its upload would hold the quota
                for ref in open_message(message).table.refs():
                    _request(
                        self._client,
                        "the release",
                        "DELETE",
                        f"uploads/{ref}",
                        timeout=COURTESY_TIMEOUT,
                    )
            raise

    def receive(self, task_id: TaskId, *, timeout: float = DEFAULT_TIMEOUT, **options: Any) -> Any:
        """Wait for a `server.send` to this peer. `options` are those of `decode`."""
        controls = Controls(None, options.get("cancel"), timeout)
        limits = options.get("limits") or DEFAULT_LIMITS
        letter, message = self._await(task_text(task_id), controls, limits)
        try:
            value = decode(message, source=letter, timeout=timeout, **options)
        except Exception as error:
            with contextlib.suppress(TensorpostError):
                letter.report(FAILED, show_error(error), min(timeout, COURTESY_TIMEOUT))
            raise
        if not letter.reported:
            try:
                letter.report(TAKEN if options.get("lazy") and letter.unread else DONE)
            except TensorpostError as error:
                log().warning("the server was not told that a message has arrived: %s", error)
        return value

    def _await(self, task: str, controls: Controls, limits: Limits) -> tuple[_Letter, bytes]:
        timeout = controls.timeout
        deadline = time.monotonic() + timeout
        retry = Retry("the wait for a message", timeout, awaits_server=True)
        longest = min(LONGEST_POLL, self._client.timeout / 2)
        while True:
            controls.check_cancel()
            left = deadline - time.monotonic()
            try:
                found = self._poll(task, max(0, min(left, longest)), controls, limits)
            except Exception as error:
                controls.check_cancel()
                retry.pause(error)
                continue
            if found is not None:
                return found
            retry.progressed()
            if left <= longest:
                raise TransferError(
                    f"timed out: the server sent nothing for the task {printable(repr(task))} "
                    f"in {timeout:g} s; wait again, unless the server has given up on this peer"
                )

    def _poll(
        self, task: str, wait: float, controls: Controls, limits: Limits
    ) -> tuple[_Letter, bytes] | None:
        patience = max(controls.timeout, wait + COURTESY_TIMEOUT)
        with Call(self._client, patience) as call, _interrupted_by(controls.cancel, call):
            call.start("GET", "outbox", {"task": task, "wait_ms": int(wait * 1000)})
            call.expect(200, 204)
            if call.response.status == 204:
                return None
            size = call.response.length or 0
            if size > limits.max_tree_bytes + limits.max_bytes:
                raise exceeded(limits, "max_bytes", size)
            message = b"".join(iter(lambda: call.read(1 << 20) if size else b"", b""))
            try:
                refs = open_message(message, limits).table.refs()
            except CorruptError as error:
                raise ConnectionError(str(error)) from None
            return _Letter(self._client, call.header(LETTER_ID), refs), message


class _Letter(HttpSource):
    """The source of one received message. Being done with it is this peer's outcome."""

    def __init__(self, client: Client, letter_id: str, refs: list[str]) -> None:
        super().__init__(client)
        self._id = letter_id
        self.unread = set(refs)
        self.reported = False

    def done(self, ref: str, receiver_id: str) -> None:
        self.unread.discard(ref)
        if not self.unread:
            self.report(DONE)

    def report(self, state: str, why: str = "", timeout: float | None = None) -> None:
        body = why.encode(errors="replace")[:MAX_REPORT_SIZE]
        _request(
            self._client,
            "the report",
            "POST",
            f"outbox/{self._id}",
            {"state": state},
            body,
            timeout,
        )
        self.reported = True


@contextlib.contextmanager
def _interrupted_by(cancel: Flag | None, call: Call) -> Iterator[None]:
    over = threading.Event()

    def watch(flag: Flag) -> None:
        while not over.wait(0.05):
            if flag.is_set():
                call.interrupt()

    if cancel is not None:
        threading.Thread(
            target=watch, args=(cancel,), name="tensorpost-cancel", daemon=True
        ).start()
    try:
        yield
    finally:
        over.set()


def _request(
    client: Client,
    what: str,
    method: str,
    path: str,
    query: Mapping[str, Any] | None = None,
    body: bytes = b"",
    timeout: float | None = None,
) -> None:
    """A request that is safe to repeat, and has no answer but its status."""

    def attempt() -> None:
        with Call(client, timeout) as call:
            call.start(method, path, query, {"Content-Length": str(len(body))}, [body])
            if call.response.status == 409:
                raise ConnectionError("the message was damaged on its way")
            call.expect(204)

    Retry(what, timeout or client.timeout, awaits_server=method == "PUT").call(attempt)
