"""TLS contexts from certificate files, and the check on a token."""

from __future__ import annotations

import os
import re
import ssl

from tensorpost.errors import UsageError, show_error

File = str | os.PathLike[str] | None


def check_token(token: object) -> str:
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,4096}", token):
        raise UsageError(
            "a token must be 1 to 4,096 printable ASCII characters with no space or line break, "
            "such as secrets.token_urlsafe()"
        )
    return token


def _context(purpose: ssl.Purpose, certfile: File, keyfile: File, cafile: File) -> ssl.SSLContext:
    if keyfile is not None and certfile is None:
        raise UsageError("keyfile= needs certfile=")
    try:
        context = ssl.create_default_context(purpose, cafile=cafile)
        if certfile is not None:
            context.load_cert_chain(certfile, keyfile, password="")  # never prompt on a terminal
    except OSError as error:
        raise UsageError(
            f"cannot load certfile=, keyfile= or cafile= ({show_error(error)}); "
            "each must be the path of an unencrypted PEM file"
        ) from error
    return context


def client_context(certfile: File, keyfile: File, cafile: File) -> ssl.SSLContext:
    return _context(ssl.Purpose.SERVER_AUTH, certfile, keyfile, cafile)


def server_context(certfile: File, keyfile: File, cafile: File) -> ssl.SSLContext | None:
    if certfile is None:
        if keyfile is not None or cafile is not None:
            raise UsageError("keyfile= and cafile= need certfile=, the server's own certificate")
        return None
    context = _context(ssl.Purpose.CLIENT_AUTH, certfile, keyfile, cafile)
    if cafile is not None:
        context.verify_mode = ssl.CERT_REQUIRED
    return context
