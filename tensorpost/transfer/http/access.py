"""Who may talk to a server, and under which name."""

from __future__ import annotations

import hashlib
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

    def __init__(self, token: str | Mapping[str, str] | None) -> None:
        self.peers = list(token) if isinstance(token, Mapping) else []
        self._names: dict[bytes, str] | None = None
        if token is not None:
            tokens = token if isinstance(token, Mapping) else {ANONYMOUS: token}
            self._names = {_fingerprint(check_token(t)): name for name, t in tokens.items()}
            if not tokens or len(self._names) < len(tokens):
                raise UsageError("token= needs at least one peer, and a different token for each")
            if not all(isinstance(name, str) and name for name in tokens):
                raise UsageError("the keys of token= are the peers' names, which must be strings")

    def identify(self, authorization: str, certificate: Any) -> str | None:
        """The peer's name, or None if it may not enter."""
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
