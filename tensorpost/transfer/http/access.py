"""Who may talk to a server, and under which name.

A peer proves itself with a token or a certificate. A server that asks for neither makes a secret of
its own and puts it in its URL, since any user of a machine can connect to a port on loopback.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from typing import Any

from tensorpost.errors import UsageError
from tensorpost.transfer.http.tls import check_token

ANONYMOUS = "anonymous"


def _fingerprint(token: str) -> bytes:
    # Looking up a hash leaks nothing about the token through timing.
    return hashlib.sha256(token.encode(errors="replace")).digest()


class Access:
    """Turns a request's token or certificate into a peer's name."""

    def __init__(self, token: str | Mapping[str, str] | None, *, has_secret: bool) -> None:
        # `errors.printable` knows this form, and keeps it out of errors and logs.
        self.prefix = f"/secret-{os.urandom(16).hex()}" if has_secret else ""
        self.peers = list(token) if isinstance(token, Mapping) else []
        self._names: dict[bytes, str] | None = None
        if token is not None:
            tokens = token if isinstance(token, Mapping) else {ANONYMOUS: token}
            self._names = {_fingerprint(check_token(t)): name for name, t in tokens.items()}
            if not tokens or len(self._names) < len(tokens):
                raise UsageError("token= needs at least one peer, and a different token for each")
            if not all(isinstance(name, str) and name for name in tokens):
                raise UsageError("the keys of token= are the peers' names, which must be strings")

    def route_in(self, path: str) -> str | None:
        """Return the rest of a request's path after the secret, or None if it lacks the secret."""
        given, route = path[: len(self.prefix)], path[len(self.prefix) :]
        return route if _fingerprint(given) == _fingerprint(self.prefix) else None

    def identify(self, authorization: str, certificate: Any) -> str | None:
        """Return the peer's name, or None if it may not enter."""
        name = ANONYMOUS
        if self._names is not None:
            scheme, _, token = authorization.partition(" ")
            found = self._names.get(_fingerprint(token)) if scheme.lower() == "bearer" else None
            if found is None:
                return None
            name = found
        if name == ANONYMOUS and certificate:
            subject = [pair for names in certificate["subject"] for pair in names]
            names = [value for key, value in subject if key == "commonName"]
            names += [value for key, value in certificate.get("subjectAltName", ()) if key == "DNS"]
            return str(names[0]) if names else None
        return name
