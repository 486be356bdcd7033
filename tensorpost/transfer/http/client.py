"""An HTTP client with kept-alive connections, proxies, and a token that stays with its origin."""

from __future__ import annotations

import base64
import contextlib
import http.client
import os
import socket
import ssl
import time
import urllib.request
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode, urljoin, urlsplit

from tensorpost.buffers.memory import Bytes
from tensorpost.errors import (
    CorruptError,
    ExpiredError,
    TransferError,
    UsageError,
    check_seconds,
    printable,
    show_error,
)
from tensorpost.transfer.http.tls import File, check_token, client_context
from tensorpost.transfer.retry import BusyError

SERVER_NAME = "tensorpost"

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 5
_MAX_IDLE = 16
_URL_SAFE = "/%:@!$&'()*+,;=?"


class Origin(NamedTuple):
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
    origin: Origin
    connection: http.client.HTTPConnection
    proxy_headers: dict[str, str] | None  # set if requests go to a proxy in the clear


def _close_all(links: list[Link]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            links.pop().connection.close()


class Client:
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
        if link.connection.sock is None or len(self._idle) >= _MAX_IDLE:
            link.connection.close()
        else:
            self._idle.append(link)

    def _connect(self, origin: Origin, timeout: float) -> Link:
        proxy = _proxy_for(origin)
        host, port, proxy_headers = proxy or (origin.host, origin.port, None)
        connection: http.client.HTTPConnection
        if origin.scheme == "https":
            self._tls = self._tls or client_context(None, None, None)
            connection = http.client.HTTPSConnection(host, port, timeout=timeout, context=self._tls)
            if proxy:
                connection.set_tunnel(origin.host, origin.port, proxy_headers)
                proxy_headers = None
        else:
            connection = http.client.HTTPConnection(host, port, timeout=timeout)
        began = time.monotonic()
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        took = float("inf") if proxy else time.monotonic() - began
        self.round_trip = min(took, self.round_trip or took)
        return Link(origin, connection, proxy_headers)

    def credentials(self, origin: Origin) -> dict[str, str]:
        if self._token is None or origin != self.origin:
            return {}
        return {"Authorization": f"Bearer {self._token}"}

    def without_token(self, text: str) -> str:
        return text.replace(self._token, "<token>") if self._token else text


def _proxy_for(origin: Origin) -> tuple[str, int, dict[str, str]] | None:
    proxies = urllib.request.getproxies()
    url = proxies.get(origin.scheme) or proxies.get("all")
    if not url or urllib.request.proxy_bypass(f"{origin.host}:{origin.port}"):
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError
        port = parts.port or 80
    except ValueError:
        raise TransferError(
            "the proxy setting is not an http:// URL; correct it, or list this host in NO_PROXY"
        ) from None
    headers = {}
    if parts.username is not None:
        secret = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
        headers["Proxy-Authorization"] = "Basic " + base64.b64encode(secret).decode()
    return parts.hostname, port, headers


class Call:
    """One request and its response. Only `interrupt` may be called from another thread."""

    response: http.client.HTTPResponse

    def __init__(self, client: Client, timeout: float | None = None) -> None:
        self._client = client
        self._timeout = min(timeout or client.timeout, client.timeout)
        self._link: Link | None = None
        self._socket: socket.socket | None = None
        self._started = False

    def __enter__(self) -> Call:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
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
            self._socket = connection.sock
            connection.putrequest(
                method, target if link.proxy_headers is None else f"{origin}{target}"
            )
            every = {**headers, **self._client.credentials(origin), **(link.proxy_headers or {})}
            for name, value in every.items():
                connection.putheader(name, value)
            connection.endheaders()
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # it may have said why
                for piece in body:
                    send_all(connection.sock, piece)
            self.response = connection.getresponse()
            self._started = True
        except ssl.SSLError as error:
            if isinstance(error, ssl.SSLCertVerificationError) or any(
                word in str(error.reason) for word in ("CERTIFICATE", "UNKNOWN_CA", "WRONG_VERSION")
            ):
                raise TransferError(
                    f"TLS with {origin} failed ({show_error(error)}); check the URL's scheme, "
                    "cafile=, and certfile= if the server asks for a client certificate"
                ) from error
            raise
        except http.client.HTTPException as error:  # its text could quote anything that was sent
            self._client.close()
            raise ConnectionError(
                f"{origin} gave no HTTP answer ({type(error).__name__})"
            ) from None
        except OSError:
            self._client.close()  # the idle connections are likely dead too
            raise

    def header(self, name: str) -> str:
        return self.response.getheader(name) or ""

    def expect(self, *statuses: int) -> None:
        """Raise the error that any other status stands for."""
        status = self.response.status
        if status in statuses:
            return
        text = f"{self._client.origin} answered {status}"
        if self.header("Server") == SERVER_NAME:
            said = self._client.without_token(self.read(1000).decode(errors="replace"))
            text += f": {printable(said, 1000)}"
        if status in (404, 410):
            raise ExpiredError(text if ": " in text else f"{text}: it does not have the reference")
        if status == 422:
            raise CorruptError(text)
        if status in (408, 429) or (status >= 500 and status not in (501, 507)):
            pause = self.header("Retry-After")
            raise BusyError(text, int(pause) if pause.isdecimal() and len(pause) < 9 else 0)
        if status in (401, 403) and ": " not in text:
            text += ": check token= and certfile="
        raise TransferError(text)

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
        if (sock := self._socket) is not None:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(
                    sock, socket.SHUT_RDWR
                )  # beneath TLS, which is not thread-safe

    def close(self) -> None:
        link, started = self._link, self._started
        self._link, self._socket, self._started = None, None, False
        if started:
            self.response.close()
        if link is not None:
            if started and self.response.length == 0:
                self._client.keep(link)
            else:
                link.connection.close()


def send_all(sock: socket.socket, data: Bytes, moved: Callable[[], object] = lambda: None) -> None:
    """Unlike `sendall`, whose timeout covers the whole call, this counts idle time."""
    view = memoryview(data)
    while len(view):
        view = view[sock.send(view) :]
        moved()
