"""`serve`: a provider that other processes reach over HTTP."""

from __future__ import annotations

import math
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tensorpost.buffers.buffer import Buffer
from tensorpost.engine import DecodeConfig, EncodeConfig, ReceiveOptions, ServeOptions
from tensorpost.errors import (
    CorruptError,
    ExpiredError,
    TensorpostError,
    TransferCancelledError,
    TransferError,
    TransferTimeoutError,
    UsageError,
    check_count,
    check_seconds,
    printable,
    restate,
)
from tensorpost.mailbox.arguments import check_wait, receiving_config
from tensorpost.mailbox.inbox import Envelope, Inbox
from tensorpost.mailbox.outbox import Delivery, Outbox
from tensorpost.mailbox.routes import Routes
from tensorpost.mailbox.tasks import TaskId, show_task, task_text
from tensorpost.message.decoder import decode_with
from tensorpost.message.encoder import encode_with
from tensorpost.options import (
    DEFAULT_TIMEOUT,
    UnknownOptionError,
    Unpack,
    check_switch,
)
from tensorpost.transfer.http.access import ANONYMOUS, Access
from tensorpost.transfer.http.client import Origin
from tensorpost.transfer.http.listener import Listener
from tensorpost.transfer.http.request import Request
from tensorpost.transfer.http.sockets import is_loopback
from tensorpost.transfer.http.tls import File, server_context
from tensorpost.transfer.http.uploads import Uploads
from tensorpost.transfer.log import log
from tensorpost.transfer.memory import DEFAULT_TTL, MemoryProvider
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
    peer_quota: int | Mapping[str, int] | None = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    spill_dir: File = None,
    max_connections: int = 512,
    timeout: float = DEFAULT_TIMEOUT,
) -> Server:
    """Start a `Server` on a background thread of this process.

    Without `token`, `cafile` or `insecure`, its `url` holds a random secret, and only those who are
    given that URL get in.

    Args:
        host: The address to listen on. Beyond loopback, it needs `token`, `cafile` or `insecure`.
        port: 0 takes a free one, which `url` then shows.
        token: A secret that all peers share, or `{name: secret}` to tell them apart.
        certfile: The server's certificate, as a PEM file. It turns on TLS.
        keyfile: That certificate's private key, unless `certfile` holds it too.
        cafile: Let in only peers with a certificate from this authority. It gives their names.
        insecure: Let in anyone who reaches the server's address, with no secret in the URL.
        ttl: The seconds after which a reference or a message that nobody reads is dropped.
        uploads: Let peers upload, and `send` to the server.
        upload_quota: The bytes of all uploads and messages that wait to be received.
        peer_quota: The most of that which one peer may hold: one number for each peer, or
            `{name: bytes}` for those that are limited.
        memory_budget: The bytes of uploads and relayed data kept in memory. The rest goes to disk.
        spill_dir: The folder for that. By default, the system's temporary folder.
        max_connections: The connections that are served at once. More peers than this may wait
            for mail.
        timeout: The seconds after which an idle connection is closed.

    Raises:
        ValueError: An argument is wrong, or a certificate file cannot be read.
        TransferError: The address cannot be listened on.

    Example:
        ```python
        with tp.serve() as server:
            message = tp.encode(weights, provider=server)
            copy = tp.decode(message, source=server.url)
        ```
    """
    if not isinstance(host, str):
        raise UsageError("host must be a name or an address; give a port as port=")
    check_count("port", port, 0, 65535)
    check_count("upload_quota", upload_quota, 0)
    if peer_quota is not None:
        for size in peer_quota.values() if isinstance(peer_quota, Mapping) else [peer_quota]:
            check_count("peer_quota", size, 0)
    check_count("max_connections", max_connections, 1)
    check_seconds("timeout", timeout)
    check_switch("insecure", insecure)
    check_switch("uploads", uploads)
    has_secret = not insecure and token is None and cafile is None
    if has_secret and not is_loopback(host):
        raise UsageError(
            f"serving on {printable(repr(host))} would let in anyone who reaches it; pass token=, "
            "or cafile= for client certificates, or insecure=True if that is what you want"
        )
    return Server(
        Access(token, has_secret=has_secret),
        server_context(certfile, keyfile, cafile),
        (host, port),
        ttl=ttl,
        quota=Budget(upload_quota) if uploads else None,
        peer_quota=peer_quota,
        spill=SpillPolicy(memory_budget, spill_dir),
        max_connections=max_connections,
        timeout=timeout,
    )


class Server(MemoryProvider):
    """What `serve` returns: a provider, the source of what peers upload, and their mailbox.

    Mail lives in this process, and is lost when the server closes. Any thread may use it.
    """

    url: str
    """Where peers reach it: what `connect` and `source=` take. It may hold a secret."""

    def __init__(
        self,
        access: Access,
        tls: ssl.SSLContext | None,
        address: tuple[str, int],
        *,
        ttl: float,
        quota: Budget | None,
        peer_quota: int | Mapping[str, int] | None,
        spill: SpillPolicy,
        max_connections: int,
        timeout: float,
    ) -> None:
        super().__init__(ttl=ttl)
        self.spill_policy = spill
        named_by_certificates = tls is not None and tls.verify_mode == ssl.CERT_REQUIRED
        known = access.peers or (None if named_by_certificates else [ANONYMOUS])
        self._known_peers = None if known is None else dict.fromkeys(known)  # an ordered set
        for peer in peer_quota if isinstance(peer_quota, Mapping) else ():
            self._check_peer(peer)
        # An abandoned upload gives its share of the quota back once its sender has surely given up.
        patience = min(ttl, 4 * timeout)
        uploads = Uploads(self, quota, spill, patience, peer_quota) if quota else None
        waiting_slots = threading.Semaphore(max_connections * 3 // 4)
        routes = self._routes = Routes(self, Inbox(), Outbox(self), uploads, waiting_slots)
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
        self.url = (
            str(Origin("https" if tls else "http", name, self._listener.port)) + access.prefix
        )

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
        """Serve `body` as `ref`. `encode(obj, provider=server)` calls this."""
        self._check_open()
        super().offer(ref, body, receivers)

    def send(
        self,
        obj: object,
        *,
        task_id: TaskId,
        peers: Iterable[str] | str | None = None,
        keep_open: bool = False,
        **options: Unpack[ServeOptions],
    ) -> Delivery:
        """Leave `obj` for each peer's `receive` or `receive_next`, and return at once.

        Args:
            obj: Any value that `encode` takes. Its arrays are not copied unless `snapshot=True`.
            task_id: A `str`, an `int` or a `UUID`. If the task was closed, it is open again.
            peers: Who is to get it. By default, all that have a token.
            keep_open: Go on offering it after a peer has received it, once to each new
                `Connection`, so that a site that restarts gets it again. `close_task`,
                `Delivery.wait` or the `ttl` ends that.
            **options: Those of `encode`, without `provider`.

        Returns:
            A `Delivery`, which tells how far each peer has come.

        Raises:
            ValueError: A name is no peer's.
        """
        check_switch("keep_open", keep_open)
        config = EncodeConfig.of(options, ServeOptions, "send")
        return self._send(obj, task_id, self._recipients(peers), config, keep_open)

    def _send(
        self, obj: object, task_id: TaskId, names: list[str], config: EncodeConfig, keep_open: bool
    ) -> Delivery:
        self._check_open()
        task = task_text(task_id)
        message = encode_with(obj, config.replace(provider=self))
        self._routes.inbox.reopen(task)
        return self._routes.outbox.post(task_id, names, message, keep_open)

    def receive(
        self,
        task_id: TaskId,
        *,
        peer: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        **options: Unpack[ReceiveOptions],
    ) -> Any:
        """Wait for one `Connection.send`, and return its value.

        Args:
            task_id: The ID that the peer gave.
            peer: Whose message to take. By default, anyone's; `collect` says whose.
            timeout: Give up after this many seconds in which no data came for this task.
                With 0, only a message that is there already is received.
            **options: Those of `decode`, without `source`.

        Raises:
            TransferTimeoutError: Nothing came.
            ExpiredError: The task is closed.
            DecodeError: Unless the message is damaged it stays, so you can try again.
        """
        config = receiving_config(options, timeout, "receive")
        return self._receive(task_text(task_id), peer, timeout, config)

    def _receive(self, task: str, peer: str | None, timeout: float, config: DecodeConfig) -> object:
        uploads = self._uploads()
        if peer is not None:
            self._check_peer(peer)
        began = time.monotonic()
        envelope = self._routes.inbox.take(
            task,
            lambda: max(began, uploads.active_at(task, peer)) + timeout,
            config.cancel,
            peer=peer,
        )
        if envelope is None:
            sender = "any peer" if peer is None else printable(repr(peer))
            raise TransferTimeoutError(
                f"timed out: nothing came from {sender} for {show_task(task)} in {timeout:g} s; "
                "wait again or raise timeout="
            )
        return self._decode(envelope, config, self._put_back)

    def collect(
        self,
        task_id: TaskId,
        *,
        count: int | None = None,
        deadline: float | None = None,
        on_error: Callable[[str, TensorpostError], object] | None = None,
        **options: Unpack[ReceiveOptions],
    ) -> Iterator[tuple[str, Any]]:
        """Yield `(peer, value)` as the answers to a task come, once for each peer.

        It ends without an error at `count` or `deadline`, or when the task is closed. Whatever it
        did not yield stays in the mailbox.

        Args:
            task_id: The ID that the peers gave.
            count: The answers to wait for. By default, one from each peer that has a token.
            deadline: The seconds from this call after which nothing more is waited for, even if
                data is flowing. What came in time is still yielded. By default, there is none.
            on_error: Called with the peer and the error for a message that cannot be decoded. By
                default, a warning is logged. That peer does not count, and may send again.
            **options: Those of `decode`, without `source` and `timeout`. With `into=`, each answer
                overwrites the one before, so use it before you take the next.

        Raises:
            ValueError: There is no `deadline`, and the count could never be reached.

        Example:
            ```python
            server.send(weights, task_id=7)
            updates = dict(server.collect(7, count=3, deadline=60))
            server.close_task(7)
            ```
        """
        self._uploads()
        task, known = task_text(task_id), self._known_peers
        if "timeout" in options:
            raise UnknownOptionError("collect has no timeout=; pass deadline=, in seconds from now")
        config = DecodeConfig.of(options, ReceiveOptions, "collect")
        if deadline is not None:
            check_wait("deadline", deadline)
        if count is not None:
            check_count("count", count, 0)
        if on_error is not None and not callable(on_error):
            raise UsageError("on_error must be a function of (peer, error)")
        if count is None and known is not None:
            count = len(known)
        if count is None and deadline is None:
            raise UsageError("pass count= or deadline=, as certificates do not list the peers")
        if count is not None and known is not None and count > len(known):
            text = (
                f"count={count} cannot be reached by the peers {printable(repr([*known]))}; "
                "all who share a token are one peer, so give each its own in token={name: secret}"
            )
            if deadline is None:
                raise UsageError(text)
            log().warning("%s", text)
        until = math.inf if deadline is None else time.monotonic() + deadline
        return self._collect(task, count, until, on_error or _log_bad_message, config)

    def _collect(
        self,
        task: str,
        count: int | None,
        until: float,
        on_error: Callable[[str, TensorpostError], object],
        config: DecodeConfig,
    ) -> Iterator[tuple[str, object]]:
        answered: set[str] = set()
        failed: list[Envelope] = []  # kept aside, so that each is tried and reported once
        try:
            while len(answered) != count:
                try:
                    envelope = self._routes.inbox.take(
                        task,
                        lambda: until,
                        config.cancel,
                        excluded=answered,
                        posted_by=until,
                    )
                except ExpiredError:  # the task is closed
                    return
                if envelope is None:
                    return
                peer = envelope.peer
                try:
                    # In a list, so that the value and its quota are not held while we wait again.
                    answer = [(peer, self._decode(envelope, config, failed.append))]
                except TransferCancelledError:
                    raise
                except TensorpostError as error:
                    # The caller's own mistake, unless a peer's keys could have tripped rename=.
                    if isinstance(error, UsageError) and config.rename is None:
                        raise
                    on_error(peer, error)
                    continue
                finally:
                    del envelope
                answered.add(peer)
                yield answer.pop()
        finally:
            for unread in failed:
                self._put_back(unread)

    def discard(self, task_id: TaskId) -> None:
        """Drop what peers have sent for this task, and so give its share of the quota back.

        The task stays open; `close_task` refuses later messages too.
        """
        self._drop(self._routes.inbox.take_all(task_text(task_id)))

    def close_task(self, task_id: TaskId) -> None:
        """End a task in both directions.

        Its deliveries end, and what peers have sent or are sending for it is dropped. A peer that
        sends or asks for it later gets an `ExpiredError`, and holds no quota. Values that have been
        received stay valid, lazy ones too. The server remembers the last 65,536 closed tasks.
        """
        task, routes = task_text(task_id), self._routes
        self._drop(routes.inbox.take_all(task, close=True))
        routes.outbox.end_task(task)
        if routes.uploads is not None:
            routes.uploads.drop_task(task)

    def _decode(
        self, envelope: Envelope, config: DecodeConfig, keep: Callable[[Envelope], None]
    ) -> object:
        """Decode a message. If that fails but another call could succeed, hand it to `keep`."""
        try:
            return decode_with(envelope.message, config.replace(source=self))
        except BaseException as error:
            lost = isinstance(error, (CorruptError, ExpiredError))
            if lost and not isinstance(error, SignatureError):
                self._drop([envelope])
            else:  # it may succeed with the type registered, or the right key or target
                envelope.failures += 1
                keep(envelope)
            if isinstance(error, TensorpostError):
                restate(error, f"from the peer {printable(repr(envelope.peer))}: {error}")
            raise

    def _put_back(self, envelope: Envelope) -> None:
        if not self._routes.inbox.put_back(envelope):
            self._drop([envelope])

    def _drop(self, envelopes: list[Envelope]) -> None:
        for envelope in envelopes:
            self.release(envelope.message)

    def _uploads(self) -> Uploads:
        if self._routes.uploads is None:
            raise UsageError("this server takes no uploads; start it with serve(uploads=True)")
        return self._routes.uploads

    def _recipients(self, peers: Iterable[str] | str | None) -> list[str]:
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
        return unique

    def _check_open(self) -> None:
        if self._listener.closed:
            raise TransferError(
                "the server is closed, or belongs to the process that forked this one"
            )

    def _check_peer(self, name: str) -> None:
        if self._known_peers is not None and name not in self._known_peers:
            raise UsageError(
                f"no peer can be named {printable(repr(name))}: names come from the server's "
                f"token={{name: secret}}, and it has {printable(repr([*self._known_peers]))}"
            )

    def _tidy(self) -> None:
        self._drop(self._routes.inbox.take_older(self._ttl))
        self._routes.outbox.end_idle(self._ttl)
        if self._routes.uploads is not None:
            self._routes.uploads.forget_idle()


def _log_bad_message(peer: str, error: TensorpostError) -> None:
    log().warning("collect skipped a message %s", str(error))  # the error names the peer
