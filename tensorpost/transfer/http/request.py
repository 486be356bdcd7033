"""One connection's requests, as the server's routes see them."""

from __future__ import annotations

import contextlib
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Mapping
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl

from tensorpost.buffers.memory import Bytes
from tensorpost.errors import printable
from tensorpost.transfer.http.access import Access
from tensorpost.transfer.http.protocol import PROTOCOL, PROTOCOL_VERSION, SERVER_NAME
from tensorpost.transfer.http.sockets import abort, has_hung_up, send_all
from tensorpost.transfer.log import log

_STEP = 1 << 20
_LINGER = 2.0  # seconds for which the body of a refused request is still read

# Answers depend on who asks, and when. Buffering would hide a slow receiver's progress from us.
_PASS_THROUGH = {"Cache-Control": "private, no-store", "X-Accel-Buffering": "no"}
_NO_SECRET = (
    "the URL lacks this server's secret, which is new at each start; pass the whole of server.url, "
    "or start the server with token=, cafile= or insecure=True for peers that know only its address"
)


class RefusalError(Exception):
    """Raised by a route, to answer with an error status and a reason."""

    def __init__(self, status: int, text: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status, self.headers = status, headers


class Activity:
    """When a connection last got anywhere. Half a request's headers do not count."""

    def __init__(self, server_is_crowded: Callable[[], bool] = lambda: False) -> None:
        self.server_is_crowded = server_is_crowded
        self.touch()

    def touch(self) -> None:
        self.at = time.monotonic()


def whole_number(text: str | None, what: str) -> int:
    if text is None or not re.fullmatch(r"[0-9]{1,18}", text):
        raise RefusalError(400, f"{what} must be a whole number")
    return int(text)


class Request(BaseHTTPRequestHandler):
    """Serves a connection: each request is authenticated, parsed, and handed to `route`."""

    protocol_version = "HTTP/1.1"
    error_message_format = "%(code)d\n"
    error_content_type = "text/plain"

    peer: str
    steps: list[str]  # the path, split at its slashes
    query: dict[str, str]
    unread: int  # the bytes of the body that have not been read

    def __init__(
        self,
        sock: socket.socket,
        access: Access,
        route: Callable[[Request], None],
        activity: Activity,
    ) -> None:
        self._access, self._route, self._activity = access, route, activity
        self._certificate = sock.getpeercert() if isinstance(sock, ssl.SSLSocket) else None
        super().__init__(sock, ("", 0), None)  # type: ignore[arg-type]

    def version_string(self) -> str:
        return SERVER_NAME

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, since a request line may hold the URL's secret."""

    def _serve(self) -> None:
        self._activity.touch()
        self.unread = 0
        try:
            self._prepare()
            self._route(self)
        except RefusalError as refusal:
            log().debug("refused a request with %d: %s", refusal.status, printable(str(refusal)))
            text = str(refusal).encode(errors="replace")
            if self.unread <= _STEP:  # so that the connection can be kept
                with contextlib.suppress(OSError):
                    self.read(self.unread)
            self.reply(refusal.status, [text], len(text), refusal.headers)
            self._discard_body()

    def _discard_body(self) -> None:
        """Read the rest of a refused request. Closing on it would hide our answer from a proxy."""
        deadline = time.monotonic() + _LINGER
        with contextlib.suppress(OSError):
            while self.unread and (left := deadline - time.monotonic()) > 0:
                self.connection.settimeout(left)
                self.read(min(self.unread, _STEP))

    def check_connected(self) -> None:
        """For a route that waits: raise if the client has gone, and else count as active."""
        if has_hung_up(self.connection):
            raise ConnectionAbortedError("the client hung up")
        self._activity.touch()

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _serve  # noqa: N815

    def _prepare(self) -> None:
        if self.request_version == "HTTP/0.9":  # it has no headers, and its answer no status
            raise RefusalError(400, "use HTTP/1.1")
        lengths = self.headers.get_all("Content-Length", ["0"])
        keep_alive, self.close_connection = not self.close_connection, True
        if len(lengths) > 1 or "Transfer-Encoding" in self.headers:
            raise RefusalError(411, "a request needs exactly one Content-Length")
        self.unread = whole_number(lengths[0], "Content-Length")
        peer = self._access.identify(str(self.headers.get("Authorization", "")), self._certificate)
        if peer is None:
            text = "the token is missing or wrong; give it as connect(url, token=...) or --token"
            raise RefusalError(401, text, {"WWW-Authenticate": "Bearer"})
        path, _, query = self.path.partition("?")
        if (route := self._access.route_in(path)) is None:
            raise RefusalError(401, _NO_SECRET, {"WWW-Authenticate": "Bearer"})
        try:
            self.query = dict(parse_qsl(query, True, errors="surrogatepass", max_num_fields=16))
        except ValueError:
            raise RefusalError(400, "the query is not valid") from None
        self.peer, self.steps = peer, route.split("/")[1:]
        self.close_connection = not keep_alive

    def readinto(self, view: memoryview) -> None:
        """Fill `view` from the request's body."""
        if len(view) > self.unread:
            raise RefusalError(400, "the request's body is too short")
        self.unread -= len(view)
        while len(view):
            n = self.rfile.readinto1(view)
            if not n:
                raise ConnectionError("the request ended early")
            self._activity.touch()
            view = view[n:]

    def read(self, size: int) -> bytes:
        """Read from the body. Memory is taken as the bytes come, not as they are announced."""
        pieces = []
        for offset in range(0, size, _STEP):
            pieces.append(bytearray(min(_STEP, size - offset)))
            self.readinto(memoryview(pieces[-1]))
        return b"".join(pieces)

    def reply(
        self,
        status: int,
        pieces: Iterable[Bytes] = (),
        size: int = 0,
        headers: Mapping[str, str] | None = None,
        *,
        moved: Callable[[], None] = lambda: None,
    ) -> None:
        """Answer with a body of `size` bytes. `moved` is called whenever some have gone out."""

        def note_progress() -> None:
            self._activity.touch()
            moved()

        self.send_response(status)
        self.send_header(PROTOCOL, PROTOCOL_VERSION)
        if status != 204:
            self.send_header("Content-Length", str(size))
            self.send_header(
                "Content-Type", "text/plain" if status >= 400 else "application/octet-stream"
            )
        for name, value in {**_PASS_THROUGH, **(headers or {})}.items():
            self.send_header(name, value)
        if self.unread or self.close_connection or self._activity.server_is_crowded():
            self.send_header("Connection", "close")
        self.end_headers()
        if size and self.command != "HEAD":
            try:
                send_all(self.connection, pieces, note_progress)
            except (BrokenPipeError, TimeoutError):  # nobody will read what is still queued
                abort(self.connection)
                raise
