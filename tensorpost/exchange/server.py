"""`serve`: a provider that other processes reach over HTTP."""

from __future__ import annotations

import os
import socket
import ssl
from collections.abc import Iterable, Mapping
from typing import Any

from tensorpost.buffers.buffer import Buffer
from tensorpost.decoder import decode
from tensorpost.encoder import encode
from tensorpost.errors import (
    CorruptError,
    ExpiredError,
    TensorpostError,
    TransferError,
    UsageError,
    check_count,
    check_seconds,
    printable,
    restate,
)
from tensorpost.exchange.inbox import Inbox
from tensorpost.exchange.outbox import Delivery, Outbox
from tensorpost.exchange.routes import Routes
from tensorpost.exchange.tasks import TaskId, task_text
from tensorpost.transfer.download import Controls
from tensorpost.transfer.http.access import ANONYMOUS, Access
from tensorpost.transfer.http.client import Origin
from tensorpost.transfer.http.listener import Listener, is_loopback
from tensorpost.transfer.http.request import Request
from tensorpost.transfer.http.tls import File, server_context
from tensorpost.transfer.http.uploads import Uploads
from tensorpost.transfer.memory import DEFAULT_TTL, MemoryProvider
from tensorpost.transfer.retry import DEFAULT_TIMEOUT
from tensorpost.transfer.spool import DEFAULT_MEMORY_BUDGET, Budget, SpillPolicy
from tensorpost.wire.header import SignatureError


def serve(
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    token: str | Mapping[str, str] | None = None,
    certfile: File = None,
    keyfile: File = None,
    cafile: File = None,
    insecure: bool = False,
    ttl: float = DEFAULT_TTL,
    uploads: bool = False,
    upload_quota: int = 16 << 30,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    spill_dir: File = None,
    max_connections: int = 512,
    timeout: float = DEFAULT_TIMEOUT,
) -> Server:
    """Start a server on a background thread of this process."""
    if not isinstance(host, str):
        raise UsageError("host must be a name or an address; give a port as port=")
    check_count("port", port, 0, 65535)
    check_count("upload_quota", upload_quota, 0)
    check_count("memory_budget", memory_budget, 0)
    check_count("max_connections", max_connections, 1)
    check_seconds("timeout", timeout)
    if spill_dir is not None and not os.path.isdir(spill_dir):
        raise UsageError(f"spill_dir={printable(repr(spill_dir))} is not a folder; create it first")
    if not (is_loopback(host) or insecure or token is not None or cafile is not None):
        raise UsageError(
            f"serving on {printable(repr(host))} would let in anyone who reaches it; pass token=, "
            "or cafile= for client certificates, or insecure=True if that is what you want"
        )
    return Server(
        Access(token),
        server_context(certfile, keyfile, cafile),
        (host, port),
        ttl=ttl,
        quota=Budget(upload_quota) if uploads else None,
        room=SpillPolicy(memory_budget, spill_dir),
        max_connections=max_connections,
        timeout=timeout,
    )


class Server(MemoryProvider):
    """What `serve` returns: a provider, and the source for what peers upload."""

    def __init__(
        self,
        access: Access,
        tls: ssl.SSLContext | None,
        address: tuple[str, int],
        *,
        ttl: float,
        quota: Budget | None,
        room: SpillPolicy,
        max_connections: int,
        timeout: float,
    ) -> None:
        super().__init__(ttl=ttl)
        self.spill_policy = room
        named_by_certificates = tls is not None and tls.verify_mode == ssl.CERT_REQUIRED
        self._known_peers = access.peers or (None if named_by_certificates else [ANONYMOUS])
        # An abandoned upload gives its share of the quota back once its sender has surely given up.
        uploads = Uploads(self, quota, room, min(ttl, 4 * timeout)) if quota else None
        routes = self._routes = Routes(self, Inbox(), Outbox(self), uploads)
        host, port = address
        self._listener = Listener(
            host,
            port,
            tls,
            max_connections=max_connections,
            timeout=timeout,
            serve=lambda sock, activity: Request(sock, access, routes, activity),
            tick=self._tidy,
        )
        name = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
        self.url = str(Origin("https" if tls else "http", name, self._listener.port))

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop serving, and end every reference."""
        if self._listener.closed:
            return
        self._routes.inbox.close()
        self._routes.outbox.close()
        self._listener.close()
        if self._routes.uploads is not None:
            self._routes.uploads.forget_idle(everything=True)
        for ref in tuple(self._held):
            self.withdraw(ref)

    def offer(self, ref: str, body: Buffer, receivers: int | None) -> None:
        self._check_open()
        super().offer(ref, body, receivers)

    def send(
        self, obj: Any, *, task_id: TaskId, peers: Iterable[str] | str | None = None, **options: Any
    ) -> Delivery:
        """Leave `obj` for each peer's `connection.receive`, and return at once.

        `peers` defaults to all that have a token. `options` are those of `encode`.
        """
        self._check_open()
        task = task_text(task_id)
        if peers is None and self._known_peers is None:
            raise UsageError(
                "pass peers=, the names in the certificates of those who are to get it"
            )
        names = [peers] if isinstance(peers, str) else self._known_peers if peers is None else peers
        unique = list(dict.fromkeys(names)) if isinstance(names, Iterable) else []
        if not unique:
            raise UsageError("peers= must be a name or a list of names, and not empty")
        for name in unique:
            self._check_peer(name)
        return self._routes.outbox.post(task, unique, encode(obj, provider=self, **options))

    def receive(
        self,
        task_id: TaskId,
        *,
        peer: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        **options: Any,
    ) -> Any:
        """Wait for a `connection.send` from `peer`, or from anyone. `options` go to `decode`."""
        cancel = Controls(None, options.get("cancel"), timeout).cancel
        inbox, uploads = self._routes.inbox, self._routes.uploads
        if uploads is None:
            raise UsageError("this server takes no uploads; start it with serve(uploads=True)")
        if peer is not None:
            self._check_peer(peer)
        letter = inbox.take(
            task_text(task_id), peer, timeout, cancel, lambda: uploads.active_at(peer)
        )
        try:
            return decode(letter.message, source=self, timeout=timeout, **options)
        except BaseException as error:
            if isinstance(error, (CorruptError, ExpiredError)) and not isinstance(
                error, SignatureError
            ):
                self.release(letter.message)
            else:  # another call, with the type registered or the right key or target, may succeed
                letter.failures += 1
                inbox.put_back(letter)
            if isinstance(error, TensorpostError):
                restate(error, f"from the peer {printable(repr(letter.peer))}: {error}")
            raise

    def discard(self, task_id: TaskId) -> None:
        """Drop what peers have sent for this task, and so give its share of the quota back."""
        for letter in self._routes.inbox.take_all(task_text(task_id)):
            self.release(letter.message)

    def _check_open(self) -> None:
        if self._listener.closed:
            raise TransferError(
                "the server is closed, or belongs to the process that forked this one"
            )

    def _check_peer(self, name: str) -> None:
        if self._known_peers is not None and name not in self._known_peers:
            raise UsageError(
                f"no peer can be named {printable(repr(name))}: names come from the server's "
                f"token={{name: secret}}, and it has {printable(repr(self._known_peers))}"
            )

    def _tidy(self) -> None:
        self._routes.inbox.drop_older(self._ttl)
        self._routes.outbox.drop_older(self._ttl)
        if self._routes.uploads is not None:
            self._routes.uploads.forget_idle()
