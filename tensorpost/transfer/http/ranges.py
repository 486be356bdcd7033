"""The server's end of a download."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain

from tensorpost.transfer.http.access import ANONYMOUS
from tensorpost.transfer.http.protocol import RANGE_COPY
from tensorpost.transfer.http.request import RefusalError, Request
from tensorpost.transfer.http.sockets import abort
from tensorpost.transfer.memory import HeldStream, MemoryProvider

_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")
_MAX_RECEIVER_ID = 256


def send_range(provider: MemoryProvider, request: Request, ref: str) -> None:
    """Answer `GET /<ref>` with the body, or with the range that was asked for."""
    held = provider._find(ref)
    size = held.body.size

    def moved() -> None:
        held.active_at = time.monotonic()

    status, start, stop, headers = 200, 0, size, {"Accept-Ranges": "bytes"}
    asked = _RANGE.fullmatch(str(request.headers.get("Range") or request.headers.get(RANGE_COPY)))
    if asked and any(asked.groups()):
        first, last = asked.groups()
        start = int(first) if first else max(0, size - int(last))
        stop = min(size, int(last) + 1) if first and last else size
        if start >= stop:
            raise RefusalError(
                416, "the range is outside the body", {"Content-Range": f"bytes */{size}"}
            )
        status, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{size}"
    with _remote_reader(provider, request, ref, start, stop) as stream:
        # Read before the status goes out, so that a retry from a bad chunk learns what is wrong.
        pieces = chain([next(stream.pieces, b"")], stream.pieces)
        try:
            request.reply(status, pieces, stop - start, headers, moved=moved)
        except Exception as error:
            raise ConnectionAbortedError("the response was broken off") from error


@contextlib.contextmanager
def _remote_reader(
    provider: MemoryProvider, request: Request, ref: str, start: int, stop: int
) -> Iterator[HeldStream]:
    """Open a stream that keeps its reference alive only while its bytes move."""
    held, cut_off = provider._find(ref), partial(abort, request.connection)
    with contextlib.closing(provider.open(ref, start, stop)) as stream:
        with provider._changed:
            held.remote.append(cut_off)
        try:
            yield stream
        finally:
            with provider._changed:
                held.remote.remove(cut_off)


def count_receiver(provider: MemoryProvider, request: Request, ref: str) -> None:
    """Answer `POST /<ref>/done`."""
    receiver = request.query.get("receiver", "")
    if not 0 < len(receiver) <= _MAX_RECEIVER_ID:
        raise RefusalError(400, "the receiver's ID is missing or too long")
    # A named peer counts once, so that it cannot end a reference for the others.
    provider.done(ref, receiver if request.peer == ANONYMOUS else f"peer {request.peer}")
    request.reply(204)
