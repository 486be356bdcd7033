"""The server's end of a download."""

from __future__ import annotations

import contextlib
import re
from itertools import chain

from tensorpost.transfer.http.access import ANONYMOUS
from tensorpost.transfer.http.request import RefusalError, Request
from tensorpost.transfer.memory import MemoryProvider

_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")
_MAX_RECEIVER_ID = 256


def send_range(provider: MemoryProvider, request: Request, ref: str) -> None:
    size = provider._find(ref).body.size
    status, start, stop, headers = 200, 0, size, {"Accept-Ranges": "bytes"}
    asked = _RANGE.fullmatch(str(request.headers.get("Range", "")))
    if asked and any(asked.groups()):
        first, last = asked.groups()
        start = int(first) if first else max(0, size - int(last))
        stop = min(size, int(last) + 1) if first and last else size
        if start >= stop:
            raise RefusalError(
                416, "the range is outside the body", {"Content-Range": f"bytes */{size}"}
            )
        status, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{size}"
    with contextlib.closing(provider.open(ref, start, stop)) as stream:
        # Read before the status goes out, so that a retry from a bad chunk learns what is wrong.
        first_piece = next(stream.pieces, b"")
        try:
            request.reply(status, chain([first_piece], stream.pieces), stop - start, headers)
        except Exception as error:
            raise ConnectionAbortedError("the response was broken off") from error


def count_receiver(provider: MemoryProvider, request: Request, ref: str) -> None:
    receiver = request.query.get("receiver", "")
    if not 0 < len(receiver) <= _MAX_RECEIVER_ID:
        raise RefusalError(400, "the receiver's ID is missing or too long")
    # A named peer counts once, so that it cannot end a reference for the others.
    provider.done(ref, receiver if request.peer == ANONYMOUS else f"peer {request.peer}")
    request.reply(204)
