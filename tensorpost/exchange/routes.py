"""The server's routes. docs/format.md lists them."""

from __future__ import annotations

from dataclasses import dataclass

from tensorpost.errors import DecodeError, EncodeError, ExpiredError, TransferError
from tensorpost.exchange.inbox import Envelope, Inbox
from tensorpost.exchange.outbox import DONE, FAILED, TAKEN, Outbox
from tensorpost.exchange.tasks import MAX_TASK_ID
from tensorpost.transfer.http.ranges import count_receiver, send_range
from tensorpost.transfer.http.request import RefusalError, Request, whole_number
from tensorpost.transfer.http.uploads import LEAST_CHARGE, Uploads, over_quota
from tensorpost.transfer.memory import MemoryProvider
from tensorpost.transfer.retry import BusyError
from tensorpost.wire.message import open_message
from tensorpost.wire.table import is_ref

LETTER_ID = "Tensorpost-Letter"
MAX_LETTER_SIZE = 256 << 20
MAX_REPORT_SIZE = 4096
LONGEST_POLL = 10.0


@dataclass
class Routes:
    provider: MemoryProvider
    inbox: Inbox
    outbox: Outbox
    uploads: Uploads | None

    def __call__(self, request: Request) -> None:
        try:
            self._dispatch(request)
        except ExpiredError as error:
            raise RefusalError(410, str(error)) from None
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
            case "POST", ref, "done" if is_ref(ref):
                count_receiver(self.provider, request, ref)
            case "POST", "uploads", ref if is_ref(ref):
                self._uploads().begin(request, ref)
            case "PUT", "uploads", ref if is_ref(ref):
                self._uploads().take(request, ref)
            case "DELETE", "uploads", ref if is_ref(ref):
                self._uploads().withdraw(request, ref)
            case "PUT", "inbox", letter_id if is_ref(letter_id):
                self._post(request, letter_id)
            case "GET", "outbox":
                self._poll(request)
            case "POST", "outbox", letter_id if is_ref(letter_id):
                self._report(request, letter_id)
            case _:
                raise RefusalError(404, "there is no such route")

    def _uploads(self) -> Uploads:
        if self.uploads is None:
            raise RefusalError(
                403, "this server takes no uploads; start it with serve(uploads=True)"
            )
        return self.uploads

    def _post(self, request: Request, letter_id: str) -> None:
        uploads, size = self._uploads(), request.unread
        letter = Envelope(_task_id(request), request.peer, b"")
        if size > MAX_LETTER_SIZE:
            raise RefusalError(
                413, "a message may hold 256 MiB beside its arrays; send more as bytes"
            )
        if not uploads.quota.lend(max(size, LEAST_CHARGE), letter):
            raise over_quota(size, uploads.quota)
        letter.message = request.read(size)
        if not self.inbox.has_seen(request.peer, letter_id):
            try:
                refs = open_message(letter.message).table.refs()
            except DecodeError as error:
                raise RefusalError(409, str(error)) from None
            if any(uploads.owner(ref) != request.peer for ref in refs):
                raise RefusalError(403, "a message may refer only to its sender's own uploads")
            self.inbox.post(letter, letter_id)
        request.reply(204)

    def _poll(self, request: Request) -> None:
        wait = min(whole_number(request.query.get("wait_ms"), "wait_ms") / 1000, LONGEST_POLL)
        found = self.outbox.peek(_task_id(request), request.peer, wait)
        if found is None:
            request.reply(204)
        else:
            request.reply(200, [found[1]], len(found[1]), {LETTER_ID: found[0]})

    def _report(self, request: Request, letter_id: str) -> None:
        state = request.query.get("state", "")
        if state not in (TAKEN, DONE, FAILED) or request.unread > MAX_REPORT_SIZE:
            raise RefusalError(400, "the report is not valid")
        why = request.read(request.unread).decode(errors="replace")
        self.outbox.report(letter_id, request.peer, state, why)
        request.reply(204)


def _task_id(request: Request) -> str:
    task_id = request.query.get("task")
    if task_id is None or len(task_id) > MAX_TASK_ID:
        raise RefusalError(400, "the task ID is missing or too long")
    return task_id
