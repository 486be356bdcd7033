"""`connect`: a server, seen from a peer that only dials out."""

from __future__ import annotations

from typing import Any

from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.memory import Bytes
from tensorpost.engine import EncodeConfig, ReceiveOptions, SendOptions
from tensorpost.mailbox import sending
from tensorpost.mailbox.arguments import receiving_config
from tensorpost.mailbox.receiving import Receiver
from tensorpost.mailbox.tasks import TaskId, task_text
from tensorpost.options import DEFAULT_TIMEOUT, Unpack
from tensorpost.transfer.http.client import Client
from tensorpost.transfer.http.source import HttpSource
from tensorpost.transfer.http.tls import File
from tensorpost.transfer.http.uploader import upload
from tensorpost.transfer.provider import Provider


def connect(
    url: str,
    *,
    token: str | None = None,
    certfile: File = None,
    keyfile: File = None,
    cafile: File = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Connection:
    """Return a `Connection` to a server. Nothing is dialled until it is needed.

    Args:
        url: The server's whole `url`, or the URL at which a proxy serves it.
        token: This peer's secret, if the server has `token=`. It is sent to no other host.
        certfile: This peer's certificate, as a PEM file, if the server asks for one.
        keyfile: That certificate's private key, unless `certfile` holds it too.
        cafile: The authority that issued the server's certificate, unless the system trusts it.
        timeout: Give up on an upload or a request after this many seconds without progress.

    Raises:
        ValueError: The URL, the token or a certificate file cannot be used.

    Example:
        ```python
        with tp.connect(url, token=secret) as connection:
            task_id, weights = connection.receive_next()
            connection.send(train(weights), task_id=task_id)
        ```
    """
    return Connection(
        Client(url, timeout=timeout, token=token, certfile=certfile, keyfile=keyfile, cafile=cafile)
    )


class Connection(HttpSource, Provider):
    """What `connect` returns: a source, a provider that uploads, and a peer's mailbox.

    Any number of threads may use it, and each message goes to one of them.
    """

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._receiver = Receiver(client)

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the kept-alive connections. A later call opens new ones."""
        self._client.close()

    def offer(self, ref: str, body: Buffer, receivers: int | None) -> None:
        """Upload a copy of `body`. `encode(obj, provider=connection)` calls this."""
        upload(self._client, ref, body, receivers)

    def withdraw(self, ref: str) -> None:
        """End one of this peer's uploads. `release` calls this."""
        sending.command(self._client, "the release", "DELETE", f"uploads/{ref}")

    def wait(self, message: Bytes, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Return at once: `encode` has uploaded a copy, so the arrays may change already."""

    def send(self, obj: object, *, task_id: TaskId, **options: Unpack[SendOptions]) -> None:
        """Upload `obj` for the server's `receive` or `collect`, and return once all of it is there.

        Args:
            obj: Any value that `encode` takes.
            task_id: A `str`, an `int` or a `UUID`. It is compared as text.
            **options: Those of `encode`, without `provider` and `receivers`.

        Raises:
            ExpiredError: The server has closed this task.
            TransferError: The server cannot be reached, takes no uploads, or has no quota left.
        """
        self._send(obj, task_text(task_id), EncodeConfig.of(options, SendOptions, "send"))

    def _send(self, obj: object, task: str, config: EncodeConfig) -> None:
        sending.send(self._client, task, obj, config)

    def receive(
        self,
        task_id: TaskId,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        **options: Unpack[ReceiveOptions],
    ) -> Any:
        """Wait for what the server sends to this peer for one task, and return its value.

        Args:
            task_id: The ID that was given to `Server.send`.
            timeout: The seconds to wait for a message, and then for each sign of progress.
                With 0, only a message that is there already is received.
            **options: Those of `decode`, without `source`.

        Raises:
            TransferTimeoutError: Nothing came.
            ExpiredError: The server has closed this task, or ended the delivery meanwhile.
            DecodeError: The server is told. The message stays, so you can try again.
        """
        config = receiving_config(options, timeout, "receive")
        return self._receiver.receive(task_text(task_id), timeout, config)[1]

    def receive_next(
        self, *, timeout: float = DEFAULT_TIMEOUT, **options: Unpack[ReceiveOptions]
    ) -> tuple[TaskId, Any]:
        """Wait for this peer's oldest message, whatever its task.

        The arguments and errors are those of `receive`. A message that failed to decode comes
        again only when no other is waiting.

        Returns:
            The task's ID, in the type that the server gave it, and the value.
        """
        config = receiving_config(options, timeout, "receive_next")
        return self._receiver.receive(None, timeout, config)
