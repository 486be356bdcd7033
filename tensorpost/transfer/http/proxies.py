"""Which forward proxy, if any, the environment sets for a server."""

from __future__ import annotations

import base64
import urllib.request
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from tensorpost.errors import TransferError, printable
from tensorpost.transfer.http.sockets import is_loopback


class Proxy(NamedTuple):
    """A forward proxy. Its text, which goes into errors, leaves out the credentials."""

    host: str
    port: int
    headers: dict[str, str]

    def __str__(self) -> str:
        return f"the proxy {printable(self.host)}:{self.port}, which NO_PROXY can bypass"


def proxy_for(scheme: str, host: str, port: int) -> Proxy | None:
    """Loopback is never proxied: to a proxy, it would mean the proxy's own machine."""
    if is_loopback(host):
        return None
    proxies = urllib.request.getproxies()
    url = proxies.get(scheme) or proxies.get("all")
    if not url or urllib.request.proxy_bypass(f"{host}:{port}"):
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError
        proxy_port = parts.port or 80
    except ValueError:
        raise TransferError(
            f"the proxy setting {scheme.upper() if proxies.get(scheme) else 'ALL'}_PROXY is not an "
            "http:// URL; correct it, or list this host in NO_PROXY"
        ) from None
    headers = {}
    if parts.username is not None:
        secret = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
        headers["Proxy-Authorization"] = "Basic " + base64.b64encode(secret).decode()
    return Proxy(parts.hostname, proxy_port, headers)
