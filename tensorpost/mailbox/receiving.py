"""A peer's end of the outbox: poll for a message, decode it, and report how that went.

The server offers a message until it hears the report. So that two threads never get the same one,
a thread *claims* it first, and later polls ask the server to skip what is claimed.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from tensorpost.engine import DecodeConfig
from tensorpost.errors import (
    CorruptError,
    DecodeError,
    TensorpostError,
    TransferCancelledError,
    TransferError,
    TransferTimeoutError,
    restate,
    show_error,
)
from tensorpost.mailbox.outbox import DONE, FAILED, TAKEN, State
from tensorpost.mailbox.routes import (
    LONGEST_POLL,
    MAX_REPORT_SIZE,
    MESSAGE_ID,
    TASK_SIZE,
    TASK_TYPE,
)
from tensorpost.mailbox.sending import command
from tensorpost.mailbox.tasks import MAX_TASK_ID, TaskId, restore_task_id, show_task
from tensorpost.message.decoder import decode_with
from tensorpost.options import Flag
from tensorpost.transfer.http.client import Call, Client
from tensorpost.transfer.http.source import HttpSource
from tensorpost.transfer.log import log
from tensorpost.transfer.retry import COURTESY_TIMEOUT, Retry
from tensorpost.wire.limits import Limits, exceeded
from tensorpost.wire.message import open_message
from tensorpost.wire.table import is_ref

_CANCEL_CHECK = 0.05
_MOST_SKIPPED = 100  # so that the URL stays short
_LAST_WORD = 0.5  # seconds for a report whose caller has asked to stop


class _Incoming(HttpSource):
    """One received message, and the source of its arrays. Being done with them is reported."""

    def __init__(
        self, client: Client, session: str, mail_id: str, task_id: TaskId, message: bytes
    ) -> None:
        super().__init__(client)
        self._session, self.id, self.task_id, self.message = session, mail_id, task_id, message
        self.unread: set[str] = set()
        self.reported = False

    def done(self, ref: str, receiver_id: str) -> None:
        self.unread.discard(ref)
        if not self.unread:
            self.report(DONE)

    def report(self, state: State, why: str = "", timeout: float | None = None) -> None:
        query = {"state": state, "session": self._session}
        body = why.encode(errors="replace")[:MAX_REPORT_SIZE]
        command(self._client, "the report", "POST", f"outbox/{self.id}", query, body, timeout)
        self.reported = True


class _Claims:
    """The IDs of the messages that this process's threads are decoding."""

    def __init__(self) -> None:
        self.pid, self.session = os.getpid(), os.urandom(16).hex()
        self._held: set[str] = set()
        self._polls: dict[int, set[str]] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def polling(self) -> Iterator[list[str]]:
        """Yield the IDs that are claimed now, and record the claims made during this poll."""
        with self._lock:
            self._polls[threading.get_ident()] = set(self._held)
            held = list(self._held)
        try:
            yield held
        finally:
            with self._lock:
                del self._polls[threading.get_ident()]

    def claim(self, mail_id: str) -> bool:
        """Claim a message, unless another thread has had it at any time during our poll."""
        with self._lock:
            if mail_id in self._polls[threading.get_ident()]:
                return False
            for claims in (self._held, *self._polls.values()):
                claims.add(mail_id)
            return True

    def release(self, mail_id: str) -> None:
        with self._lock:
            self._held.discard(mail_id)


class Receiver:
    """Receives one connection's mail, on any number of threads."""

    def __init__(self, client: Client) -> None:
        self._client, self._claims = client, _Claims()

    def receive(self, task: str | None, wait: float, config: DecodeConfig) -> tuple[TaskId, object]:
        """Wait for a message of `task`, or of any, and decode it."""
        if self._claims.pid != os.getpid():  # the parent's threads are not in this process
            self._claims = _Claims()
        incoming = self._await(task, wait, config.cancel, config.limits)
        try:
            return incoming.task_id, _decode(incoming, config)
        except TensorpostError as error:
            if task is None:
                restate(error, f"in {show_task(str(incoming.task_id))}: {error}")
            raise
        finally:
            self._claims.release(incoming.id)

    def _await(
        self, task: str | None, timeout: float, cancel: Flag | None, limits: Limits
    ) -> _Incoming:
        deadline = time.monotonic() + timeout

        def pause(seconds: float) -> None:
            until = min(time.monotonic() + seconds, deadline)
            while (left := until - time.monotonic()) > 0 and not _is_set(cancel):
                time.sleep(min(left, _CANCEL_CHECK))

        retry = Retry(
            "the wait for a message", timeout + COURTESY_TIMEOUT, pause, awaits_server=True
        )
        while not _is_set(cancel):
            left = max(0, deadline - time.monotonic())
            wait = min(left, LONGEST_POLL, self._client.timeout / 2)
            try:
                with self._claims.polling() as claimed:
                    patience = max(left, wait + COURTESY_TIMEOUT)
                    with Call(self._client, patience) as call, _interrupted_by(cancel, call):
                        incoming = self._poll(call, task, wait, claimed, limits)
                    if incoming is not None and self._claims.claim(incoming.id):
                        return incoming
            except OSError as error:
                if _is_set(cancel):
                    break
                # One more try is always made, as a kept-alive connection may have been closed.
                overdue = retry.failures or isinstance(error, TimeoutError)
                if overdue and time.monotonic() >= deadline:
                    raise TransferTimeoutError(
                        f"timed out: the server could not be asked for mail in {timeout:g} s "
                        f"({show_error(error)}); check that it is running, and the URL's scheme, "
                        "host and port"
                    ) from error
                retry.pause(error)
                continue
            retry.progressed()
            if incoming is not None and incoming.id not in claimed:
                continue  # another thread was quicker, and there may be a second message
            if not left or (time.monotonic() >= deadline and not call.retry_after()):
                wanted = "" if task is None else f" for {show_task(task)}"
                raise TransferTimeoutError(
                    f"timed out: the server sent nothing{wanted} in {timeout:g} s; "
                    "wait again, unless the server has given up on this peer"
                )
            if incoming is not None:  # more messages are claimed than a poll can list
                pause(_CANCEL_CHECK)
            else:  # a crowded server sends waiting peers away; they should not return together
                pause(call.retry_after() * (0.5 + os.urandom(1)[0] / 512))
        raise TransferCancelledError("the wait for a message was cancelled")

    def _poll(
        self, call: Call, task: str | None, wait: float, claimed: list[str], limits: Limits
    ) -> _Incoming | None:
        session = self._claims.session
        query = {"wait_ms": int(wait * 1000), "session": session}
        query["nonce"] = os.urandom(8).hex()  # for a cache that stores what it is told not to
        if claimed:
            query["skip"] = ".".join(claimed[:_MOST_SKIPPED])
        if task is not None:
            query["task"] = task
        call.start("GET", "outbox/next" if task is None else "outbox", query)
        if call.response.status == 404:
            raise TransferError(
                "there is no mailbox at this URL; pass the url of tensorpost.serve()"
            )
        call.expect(200, 204)
        if call.response.status == 204:
            return None
        most = limits.max_tree_bytes + limits.max_bytes + 4 * MAX_TASK_ID
        body = b"" if (call.response.length or 0) > most else call.read_all(most)
        if (size := call.response.length or len(body)) > most:
            raise exceeded(limits, "max_bytes", size)
        try:
            task_id: TaskId | None = task
            if task_id is None:
                cut = int(call.header(TASK_SIZE))
                text, body = body[:cut].decode(errors="surrogatepass"), body[cut:]
                task_id = restore_task_id(text, call.header(TASK_TYPE))
            if not is_ref(call.header(MESSAGE_ID)):
                raise ValueError("the message has no ID")
            incoming = _Incoming(self._client, session, call.header(MESSAGE_ID), task_id, body)
            incoming.unread.update(open_message(body, limits).table.refs())
        except (CorruptError, ValueError) as error:
            raise ConnectionError(f"the server's answer was damaged: {error}") from None
        except DecodeError:  # too large or too new: `decode` says so again, and that is reported
            pass
        return incoming


def _decode(incoming: _Incoming, config: DecodeConfig) -> object:
    message, incoming.message = incoming.message, b""  # a lazy value keeps its source alive
    try:
        value = decode_with(message, config.replace(source=incoming))
    except BaseException as error:  # Ctrl-C too, or the sender would wait out its timeout
        stopping = isinstance(error, TransferCancelledError) or not isinstance(error, Exception)
        patience = min(config.timeout, _LAST_WORD if stopping else COURTESY_TIMEOUT)
        with contextlib.suppress(TensorpostError):
            incoming.report(FAILED, show_error(error), patience)
        raise
    if not incoming.reported:
        try:
            incoming.report(TAKEN if config.lazy and incoming.unread else DONE)
        except TensorpostError as error:
            log().warning("the server was not told that a message has arrived: %s", error)
    return value


def _is_set(cancel: Flag | None) -> bool:
    return cancel is not None and cancel.is_set()


@contextlib.contextmanager
def _interrupted_by(cancel: Flag | None, call: Call) -> Iterator[None]:
    over = threading.Event()

    def watch() -> None:
        while not over.wait(_CANCEL_CHECK):
            if _is_set(cancel):
                call.interrupt()

    if cancel is not None:
        threading.Thread(target=watch, name="tensorpost-cancel", daemon=True).start()
    try:
        yield
    finally:
        over.set()
