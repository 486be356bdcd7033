"""The server's routes. docs/format-http.md lists them."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field

from tensorpost.errors import (
    ConflictError,
    DecodeError,
    EncodeError,
    ExpiredError,
    ForbiddenError,
    TransferError,
)
from tensorpost.mailbox.inbox import Envelope, Inbox
from tensorpost.mailbox.outbox import DONE, FAILED, TAKEN, Mail, Outbox, State
from tensorpost.mailbox.tasks import MAX_TASK_ID
from tensorpost.transfer.http.ranges import count_receiver, send_range
from tensorpost.transfer.http.request import RefusalError, Request, whole_number
from tensorpost.transfer.http.sockets import HANG_UP_CHECK
from tensorpost.transfer.http.uploads import Uploads
from tensorpost.transfer.memory import MemoryProvider
from tensorpost.transfer.provider import is_kept
from tensorpost.transfer.retry import BusyError
from tensorpost.wire.message import open_message
from tensorpost.wire.table import is_ref

MESSAGE_ID = "Tensorpost-Letter"
TASK_TYPE = "Tensorpost-Task-Type"
TASK_SIZE = "Tensorpost-Task-Size"
MAX_MESSAGE_SIZE = 256 << 20
MAX_REPORT_SIZE = 4096
LONGEST_POLL = 10.0

_REPORTS: dict[str, State] = {TAKEN: TAKEN, DONE: DONE, FAILED: FAILED}
_COME_BACK = {"Retry-After": "1", "Connection": "close"}


@dataclass
class Routes:
    """Answers a server's requests from its parts."""

    provider: MemoryProvider
    inbox: Inbox
    outbox: Outbox
    uploads: Uploads | None
    # The connections that may just wait for mail. The rest are kept for peers that have work.
    waiting_slots: threading.Semaphore = field(default_factory=threading.Semaphore)

    def __call__(self, request: Request) -> None:
        try:
            self._dispatch(request)
        except ExpiredError as error:
            raise RefusalError(410, str(error)) from None
        except ForbiddenError as error:
            raise RefusalError(403, str(error)) from None
        except ConflictError as error:
            raise RefusalError(412, str(error)) from None
        except EncodeError as error:
            raise RefusalError(422, f"the sender can no longer read its data: {error}") from None
        except BusyError as error:
            raise RefusalError(503, str(error)) from None
        except TransferError as error:  # from a relay's upstream, or a full disk: neither will pass
            raise RefusalError(507, str(error)) from None

    def _dispatch(self, request: Request) -> None:
        match request.command, *request.steps:
            case "GET" | "HEAD", ref if is_ref(ref):
                send_range(self.provider, request, ref)
            case "PUT" | "DELETE", "indexes", ref if is_kept(ref):
                _check_size(request.unread)
                self._uploads().replace_index(request, ref)
            case "POST", ref, "done" if is_ref(ref):
                count_receiver(self.provider, request, ref)
            case "POST", "uploads", ref if is_ref(ref):
                if "task" in request.query:
                    self.inbox.check_open(_task(request))
                self._uploads().begin(request, ref)
            case "PUT", "uploads", ref if is_ref(ref):
                self._uploads().take(request, ref)
            case "DELETE", "uploads", ref if is_ref(ref):
                self._uploads().withdraw(request.peer, ref)
                request.reply(204)
            case "PUT", "inbox", message_id if is_ref(message_id):
                self._post(request, message_id)
            case "GET", "outbox":
                self._poll(request, _task(request))
            case "GET", "outbox", "next":
                self._poll(request, None)
            case "POST", "outbox", message_id if is_ref(message_id):
                self._report(request, message_id)
            case _:
                raise RefusalError(404, "there is no such route")

    def _uploads(self) -> Uploads:
        if self.uploads is None:
            raise RefusalError(
                403, "this server takes no uploads; start it with serve(uploads=True)"
            )
        return self.uploads

    def _post(self, request: Request, message_id: str) -> None:
        uploads, envelope = self._uploads(), Envelope(_task(request), request.peer, b"")
        _check_size(request.unread)
        if self.inbox.has_seen(request.peer, message_id):  # our answer was lost
            request.read(request.unread)
            return request.reply(204)
        self.inbox.check_open(envelope.task)
        if request.query.get("uploaded") == "1":
            envelope.message = self._uploaded_message(request.peer, message_id)
            uploads.charge(request.peer, len(envelope.message), envelope)
        else:
            uploads.charge(request.peer, request.unread, envelope)
            envelope.message = request.read(request.unread)
        try:
            refs = open_message(envelope.message).table.refs()
        except DecodeError as error:
            raise RefusalError(409, str(error)) from None
        try:
            uploads.claim(request.peer, refs)
            self.inbox.post(envelope, message_id)
        except (RefusalError, ExpiredError):
            if not self.inbox.has_seen(request.peer, message_id):  # or a repeat overtook this one
                for ref in refs:
                    uploads.withdraw(request.peer, ref)
                self.inbox.check_open(envelope.task)
                raise
        request.reply(204)

    def _uploaded_message(self, peer: str, ref: str) -> bytes:
        """Take a message that came as an upload, since a proxy might refuse it in one request."""
        uploads = self._uploads()
        uploads.claim(peer, [ref])
        try:
            body = self.provider._find(ref).body
            _check_size(body.size)
            return bytes(body)
        finally:
            uploads.withdraw(peer, ref)

    def _poll(self, request: Request, task: str | None) -> None:
        wait = min(whole_number(request.query.get("wait_ms"), "wait_ms") / 1000, LONGEST_POLL)
        session, skipped = _session(request), request.query.get("skip", "").split(".")

        def peek(seconds: float) -> Mail | None:
            if task is not None:
                self.inbox.check_open(task)
            return self.outbox.peek(request.peer, task, session, skipped, seconds)

        mail = peek(0)
        if mail is None and wait:
            if not self.waiting_slots.acquire(blocking=False):
                return request.reply(204, headers=_COME_BACK)
            try:
                deadline = time.monotonic() + wait
                while mail is None and (left := deadline - time.monotonic()) > 0:
                    request.check_connected()
                    mail = peek(min(left, HANG_UP_CHECK))
            finally:
                self.waiting_slots.release()
        if mail is None:
            return request.reply(204)
        headers, prefix = {MESSAGE_ID: mail.id}, b""
        if task is None:  # in the body, since proxies limit the size of headers
            prefix = mail.task.encode(errors="surrogatepass")
            headers |= {TASK_TYPE: mail.task_type, TASK_SIZE: str(len(prefix))}
        request.reply(200, [prefix, mail.message], len(prefix) + len(mail.message), headers)

    def _report(self, request: Request, message_id: str) -> None:
        state = _REPORTS.get(request.query.get("state", ""))
        if state is None or request.unread > MAX_REPORT_SIZE:
            raise RefusalError(400, "the report is not valid")
        why = request.read(request.unread).decode(errors="replace")
        self.outbox.report(message_id, request.peer, _session(request), state, why)
        request.reply(204)


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_SIZE:
        raise RefusalError(413, "a message may hold 256 MiB beside its arrays; send more as bytes")


def _task(request: Request) -> str:
    task = request.query.get("task")
    if task is None or len(task) > MAX_TASK_ID:
        raise RefusalError(400, "the task ID is missing or too long")
    return task


def _session(request: Request) -> str:
    return request.query.get("session", "")[:64]
