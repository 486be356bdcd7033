"""An HTTP client with kept-alive connections, proxies, and a token that stays with its origin.

It is built on `http.client`, not on urllib3, which reads a body in place only through a private
attribute, takes a 103 for the answer, knows no proxy settings, and hides the socket until the
headers have come, so that a wait for them cannot be interrupted.
"""

from __future__ import annotations

import contextlib
import http.client
import os
import socket
import ssl
import time
import weakref
from collections.abc import Iterable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple
from urllib.parse import quote, urlencode, urljoin, urlsplit

from tensorpost.buffers.memory import Bytes
from tensorpost.errors import (
    ConflictError,
    CorruptError,
    ExpiredError,
    ForbiddenError,
    TransferError,
    UsageError,
    check_seconds,
    printable,
    show_error,
)
from tensorpost.transfer.http.protocol import (
    PROTOCOL,
    PROTOCOL_VERSION,
    SAFE_REQUEST_SIZE,
)
from tensorpost.transfer.http.proxies import Proxy, proxy_for
from tensorpost.transfer.http.sockets import abort, send_all
from tensorpost.transfer.http.tls import File, check_token, client_context
from tensorpost.transfer.retry import BusyError

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 5
_MAX_IDLE = 16
_MAX_INTERIM = 16
_MAX_REASON = 1000
_MAX_UPLOAD_REQUEST = 64 << 20  # a proxy may hold a whole request before it passes any of it on
_URL_SAFE = "/%:@!$&'()*+,;=?"
_ADVICE = {  # for refusals that come with no reason of ours
    401: "check token= and certfile=",
    403: "check token= and certfile=",
    407: "put the proxy's user and password in its setting, as http://user:password@host:port",
    413: "a proxy refused the request's size; let it pass 1 MiB (client_max_body_size in nginx)",
    414: "a proxy refused the URL's length; use a shorter task ID",
}


class Origin(NamedTuple):
    """The part of a URL that says which server is meant."""

    scheme: str
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"


def _split(url: str) -> tuple[Origin, str]:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or " " in parts.netloc:
        raise ValueError
    port = parts.port or (443 if parts.scheme == "https" else 80)
    target = quote(parts.path + (parts.query and "?" + parts.query), _URL_SAFE)
    return Origin(parts.scheme, parts.hostname.encode("idna").decode(), port), target


class Link(NamedTuple):
    """An open connection, and the way that it takes."""

    origin: Origin
    connection: http.client.HTTPConnection
    proxy: Proxy | None


class _FinalResponse(http.client.HTTPResponse):
    """Skips interim responses such as 103, of which `http.client` knows only 100."""

    def begin(self) -> None:
        for _ in range(_MAX_INTERIM):
            super().begin()
            if not 102 <= self.status < 200:
                return
            self.headers = None  # type: ignore[assignment]  # which lets `begin` run again
        raise http.client.HTTPException


def _close_all(links: list[Link]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            links.pop().connection.close()


class Client:
    """A server's URL and credentials, with a pool of connections. Any thread may use it."""

    def __init__(
        self,
        url: str,
        *,
        timeout: float,
        token: str | None = None,
        certfile: File = None,
        keyfile: File = None,
        cafile: File = None,
    ) -> None:
        check_seconds("timeout", timeout)
        try:
            self.origin, path = _split(url)
            if "?" in path or "@" in urlsplit(url).netloc:
                raise ValueError
        except (ValueError, TypeError, AttributeError):
            raise UsageError(  # the URL is not shown, as it may hold a secret
                "a server's URL must look like http://host:port or https://host:port/folder, "
                "with no user, password or query; pass a secret as connect(url, token=...)"
            ) from None
        self.path = path.rstrip("/")
        self.timeout = timeout
        self.round_trip: float | None = None  # the quickest connect so far
        # The size of an upload's requests grows until a proxy refuses one.
        self.request_size, self.request_limit = SAFE_REQUEST_SIZE, _MAX_UPLOAD_REQUEST
        self._token = None if token is None else check_token(token)
        self._tls: ssl.SSLContext | None = None
        if any(file is not None for file in (certfile, keyfile, cafile)):
            if self.origin.scheme != "https":
                raise UsageError("certfile=, keyfile= and cafile= need an https:// URL")
            self._tls = client_context(certfile, keyfile, cafile)
        self._idle: list[Link] = []
        self._pid = os.getpid()
        weakref.finalize(self, _close_all, self._idle)

    def close(self) -> None:
        _close_all(self._idle)

    def link(self, origin: Origin, timeout: float) -> Link:
        """Return an idle connection to `origin`, or else a new one."""
        if self._pid != os.getpid():  # the parent of a fork still uses these sockets
            self._pid = os.getpid()
            self.close()
        for link in reversed(self._idle):
            if link.origin == origin:
                with contextlib.suppress(ValueError):  # another thread took it
                    self._idle.remove(link)
                    link.connection.sock.settimeout(timeout)
                    return link
        return self._connect(origin, timeout)

    def keep(self, link: Link) -> None:
        """Put a connection whose response has been read back in the pool."""
        if link.connection.sock is None or len(self._idle) >= _MAX_IDLE:
            link.connection.close()
        else:
            self._idle.append(link)

    def _connect(self, origin: Origin, timeout: float) -> Link:
        proxy = proxy_for(*origin)
        host, port = (proxy.host, proxy.port) if proxy else (origin.host, origin.port)
        connection: http.client.HTTPConnection
        if origin.scheme == "https":
            self._tls = self._tls or client_context(None, None, None)
            connection = http.client.HTTPSConnection(host, port, timeout=timeout, context=self._tls)
            if proxy:
                connection.set_tunnel(origin.host, origin.port, proxy.headers)
        else:
            connection = http.client.HTTPConnection(host, port, timeout=timeout)
        connection.response_class = _FinalResponse
        began = time.monotonic()
        try:
            connection.connect()
        except BaseException as error:
            connection.close()
            if isinstance(error, http.client.HTTPException):  # from the proxy's tunnel
                raise ConnectionError(f"{_route(origin, proxy)} gave no HTTP answer") from None
            if isinstance(error, OSError) and not isinstance(error, ssl.SSLError):
                raise _connect_error(error, origin, proxy) from None
            raise
        took = float("inf") if proxy else time.monotonic() - began
        self.round_trip = min(took, self.round_trip or took)
        return Link(origin, connection, proxy)

    def credentials(self, origin: Origin) -> dict[str, str]:
        if self._token is None or origin != self.origin:
            return {}
        return {"Authorization": f"Bearer {self._token}"}

    def without_token(self, text: str) -> str:
        return text.replace(self._token, "<token>") if self._token else text


def _route(origin: Origin, proxy: Proxy | None) -> str:
    return f"{origin} (through {proxy})" if proxy else str(origin)


def _connect_error(error: OSError, origin: Origin, proxy: Proxy | None) -> OSError:
    """Give the error a class that tells `Retry` whether to try again, and name the proxy."""
    if isinstance(error, socket.gaierror) and error.errno == socket.EAI_AGAIN:
        error = ConnectionError(f"the name server failed for now: {error}")
    return type(error)(f"cannot reach {_route(origin, proxy)}: {error}") if proxy else error


class Call:
    """One request and its response. Only `interrupt` may be called from another thread."""

    response: http.client.HTTPResponse

    def __init__(self, client: Client, timeout: float | None = None) -> None:
        self._client = client
        self._timeout = min(timeout or client.timeout, client.timeout)
        self._link: Link | None = None
        self._socket: socket.socket | None = None
        self._started = False
        self._interrupted = False
        self._route = str(client.origin)

    def __enter__(self) -> Call:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        body: Iterable[Bytes] = (),
    ) -> None:
        """Send the request and read the response's headers. A GET follows redirects."""
        origin, target = self._client.origin, f"{self._client.path}/{quote(path)}"
        if query:
            target += "?" + urlencode(query, errors="surrogatepass")
        for _ in range(_MAX_REDIRECTS + 1):
            self._send(origin, method, target, headers or {}, body)
            location = self.response.getheader("Location")
            if method != "GET" or self.response.status not in _REDIRECTS or not location:
                return
            self.close()
            try:
                following, target = _split(urljoin(f"{origin}{target}", location))
            except ValueError:
                raise TransferError(
                    f"{origin} redirects to something that is no HTTP URL"
                ) from None
            if (origin.scheme, following.scheme) == ("https", "http"):
                raise TransferError(f"{origin} redirects from HTTPS to HTTP; that is not followed")
            origin = following
        raise TransferError(f"{self._client.origin} redirects more than {_MAX_REDIRECTS} times")

    def _send(
        self,
        origin: Origin,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: Iterable[Bytes],
    ) -> None:
        try:
            link = self._link = self._client.link(origin, self._timeout)
            connection = link.connection
            self._socket, self._route = connection.sock, _route(origin, link.proxy)
            if self._interrupted:  # while there was no socket to shut down
                raise ConnectionAbortedError("the request was interrupted")
            every = {**headers, PROTOCOL: PROTOCOL_VERSION, **self._client.credentials(origin)}
            if link.proxy and origin.scheme == "http":  # HTTPS goes through a tunnel
                target, every = f"{origin}{target}", every | link.proxy.headers
            connection.putrequest(method, target)
            for name, value in every.items():
                connection.putheader(name, value)
            connection.endheaders()
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # it may have said why
                send_all(connection.sock, body)
            self.response = connection.getresponse()
            self._started = True
        except ssl.SSLError as error:
            if isinstance(error, ssl.SSLCertVerificationError) or any(
                word in str(error.reason) for word in ("CERTIFICATE", "UNKNOWN_CA", "WRONG_VERSION")
            ):
                raise TransferError(
                    f"TLS with {self._route} failed ({show_error(error)}); check the URL's scheme, "
                    "cafile=, and certfile= if the server asks for a client certificate"
                ) from error
            raise
        except http.client.HTTPException as error:  # its text could quote anything that was sent
            self._client.close()
            raise ConnectionError(
                f"{self._route} gave no HTTP answer ({type(error).__name__})"
            ) from None
        except OSError as error:
            self._client.close()  # the idle connections are likely dead too
            if self._link is not None and self._link.proxy:
                raise type(error)(f"{self._route}: {error}") from None
            raise

    def header(self, name: str) -> str:
        return self.response.getheader(name) or ""

    def expect(self, *statuses: int) -> None:
        """Raise the error that any other status stands for."""
        status = self.response.status
        if status in statuses:
            return
        reason = self.reason()
        text = f"{self._route} answered {status}" + (reason and f": {reason}")
        if status in (404, 410):
            raise ExpiredError(text if reason else f"{text}: it does not have the reference")
        if status == 422:
            raise CorruptError(text)
        if status in (408, 429) or (status >= 500 and status not in (501, 507)):
            raise BusyError(text, self.retry_after())
        kind = {403: ForbiddenError, 412: ConflictError}.get(status, TransferError)
        raise kind(text if reason or status not in _ADVICE else f"{text}: {_ADVICE[status]}")

    def reason(self) -> str:
        """Return the reason that our server gave for a refusal, made safe to show."""
        if not self.header(PROTOCOL):
            return ""
        said = self._client.without_token(self.read(8 * _MAX_REASON).decode(errors="replace"))
        return printable(said, _MAX_REASON)

    def retry_after(self) -> float:
        """Return the seconds that `Retry-After` asks for, be it a number or a date."""
        text = self.header("Retry-After").strip()
        if text.isdecimal():
            return int(text[:9])
        until, now = _timestamp(text), _timestamp(self.header("Date"))  # the clocks may differ
        return max(0, until - (now or time.time())) if until else 0

    def read_all(self, most: int) -> bytes:
        """Read the response's body, but stop once more than `most` bytes have come."""
        pieces, size = [], 0
        while size <= most and (piece := self.read(1 << 20)):
            pieces.append(piece)
            size += len(piece)
        if size <= most and self.response.length:
            raise ConnectionError("the response ended early")
        return b"".join(pieces)

    def read(self, most: int) -> bytes:
        try:
            return self.response.read(most)
        except http.client.HTTPException:
            raise ConnectionError("the response ended early") from None

    def readinto(self, buffer: memoryview) -> int:
        """Returns as soon as any bytes have come, so that a slow link shows as active."""
        response = self.response
        if response.length is None or response.chunked:
            try:
                data = response.read1(min(len(buffer), 1 << 20))
            except http.client.HTTPException:
                raise ConnectionError("the response ended early") from None
            buffer[: len(data)] = data
            return len(data)
        if not response.length:
            return 0
        n = response.fp.readinto1(buffer[: response.length])
        response.length -= n
        return n

    def interrupt(self) -> None:
        """Make the thread that uses this call fail with an `OSError`, now or at its next step."""
        self._interrupted = True
        if (sock := self._socket) is not None:
            abort(sock)

    def close(self) -> None:
        """Keep the connection if its response was read to the end, and else reset it."""
        link, sock, started = self._link, self._socket, self._started
        self._link, self._socket, self._started = None, None, False
        finished = started and self.response.length == 0 and not self._interrupted
        if sock is not None and not finished:
            abort(sock)
        if started:
            self.response.close()
        if link is not None:
            if finished:
                self._client.keep(link)
            else:
                link.connection.close()


def _timestamp(date: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if parsed := parsedate_tz(date):
            return mktime_tz(parsed)
    return None
