"""Bodies over HTTP: `GET <url>/<ref>` with a Range. Any static web server can answer that."""

from __future__ import annotations

import contextlib
import re

from tensorpost.buffers.threads import thread_count
from tensorpost.errors import TransferError
from tensorpost.transfer.http.client import Call, Client
from tensorpost.transfer.http.protocol import RANGE_COPY
from tensorpost.transfer.retry import COURTESY_TIMEOUT
from tensorpost.transfer.source import Source, Stream

_NEARBY = 0.002  # seconds to connect
_NEARBY_STREAMS = 4
_DISTANT_STREAMS = 8  # one connection's window does not fill a long link
_BYTES_PER_STREAM = 4 << 20
_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,18})-([0-9]{1,18})/(?:([0-9]{1,18})|\*)")


class HttpSource(Source):
    """The source behind an `http://` or `https://` URL."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def open(self, ref: str, start: int, stop: int) -> Stream:
        return _RangeStream(self._client, ref, start, stop)

    def done(self, ref: str, receiver_id: str) -> None:
        with Call(self._client, COURTESY_TIMEOUT) as call:
            call.start("POST", f"{ref}/done", {"receiver": receiver_id}, {"Content-Length": "0"})
            call.expect(204, 400, 403, 404, 405, 501)  # a static server has no such route

    def stream_count(self, nbytes: int) -> int:
        client = self._client
        if nbytes < 2 * _BYTES_PER_STREAM:
            return 1
        if client.round_trip is None:
            with contextlib.suppress(OSError):  # the download meets the same fault, and reports it
                client.keep(client.link(client.origin, client.timeout))
        if (client.round_trip or 0) < _NEARBY:
            return min(thread_count(nbytes), _NEARBY_STREAMS)
        return min(nbytes // _BYTES_PER_STREAM, _DISTANT_STREAMS)


class _RangeStream:
    """Sends its request at the first read, so that the wait for an answer can be interrupted."""

    def __init__(self, client: Client, ref: str, start: int, stop: int) -> None:
        self._call = Call(client)
        self._ref, self._position, self._stop = ref, start, stop
        self._response_stop = start  # a server may answer with less than was asked for
        self.interrupt = self._call.interrupt
        self.close = self._call.close

    def wait_readable(self) -> None:
        """Connecting cannot be interrupted, so it is done here, where no array is held."""
        if self._position == self._response_stop < self._stop:
            self._call.close()
            self._response_stop = self._request(self._position, self._stop)

    def readinto(self, buffer: memoryview, /) -> int:
        if self._position == self._stop:
            return 0
        self.wait_readable()
        n = self._call.readinto(memoryview(buffer)[: self._response_stop - self._position])
        self._position += n
        return n

    def _request(self, start: int, stop: int) -> int:
        """Ask for a range, and return where the answer will stop."""
        call, wanted = self._call, f"bytes={start}-{stop - 1}"
        call.start("GET", self._ref, headers={"Range": wanted, RANGE_COPY: wanted})
        call.expect(200, 206)
        if call.response.status == 200:
            if start or call.response.length not in (None, stop):
                raise TransferError(
                    "the server ignores Range requests; use one that answers them with 206, "
                    "such as tensorpost.serve() or nginx"
                )
            return stop
        if found := _CONTENT_RANGE.fullmatch(call.header("Content-Range")):
            first, last, size = int(found[1]), int(found[2]), int(found[3] or stop)
            if start == first <= last < stop <= size:
                return last + 1
        raise TransferError(
            f"the server answered a request for bytes {start}-{stop - 1} with another range; "
            "its copy may be cut short, or a proxy may be in the way"
        )
