"""`Streamer`: a task's tensors travel beside another framework's own messages."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, Literal

from tensorpost.arrays.casting import dotted, is_function
from tensorpost.engine import DecodeConfig, EncodeConfig, PathlessOptions
from tensorpost.errors import (
    DecodeError,
    TransferError,
    UsageError,
    check_seconds,
    show_path,
)
from tensorpost.mailbox.connection import Connection
from tensorpost.mailbox.outbox import Delivery
from tensorpost.mailbox.payloads import PLACEHOLDER, Payload, is_placeholder, naming
from tensorpost.mailbox.server import Server
from tensorpost.mailbox.snapshots import Snapshots
from tensorpost.mailbox.tasks import TaskId, task_text
from tensorpost.options import DEFAULT_TIMEOUT, Unpack

_REMEMBERED = 65536  # tasks, for a caller who never waits


class Streamer:
    """Takes the arrays out of a framework's payloads, and moves them through the mailbox.

    Args:
        endpoint: What `serve` or `connect` returned.
        arrays: The library in which `attach` returns arrays. None leaves each its own kind.
        tasks: The names of the tasks to handle. Others pass through untouched.
        timeout: The seconds that `attach` and `wait` go on without progress.
        **options: Those of `encode`, for `detach`, and of `decode`, for `attach`. Set `limits=`
            for peers that you do not trust. The arrays travel apart from their payload, so the
            options that match its paths, such as `into=` and `base=`, are not taken.

    Example:
        ```python
        light = tp.Streamer(connection).detach("train", 7, payload)  # on a site
        payload = tp.Streamer(server).attach("train", 7, light, peer="north")
        ```
    """

    def __init__(
        self,
        endpoint: Server | Connection,
        arrays: Literal["torch", "numpy"] | None = "torch",
        tasks: Iterable[str] = ("train",),
        timeout: float = DEFAULT_TIMEOUT,
        **options: Unpack[PathlessOptions],
    ) -> None:
        if not isinstance(endpoint, (Server, Connection)):
            raise UsageError("a Streamer's endpoint is what serve() or connect() returned")
        if arrays not in ("torch", "numpy", None):
            raise UsageError('arrays must be "torch", "numpy", or None to keep each kind')
        check_seconds("timeout", timeout)
        self._sending = EncodeConfig.of(options, PathlessOptions, "a Streamer")
        receiving = DecodeConfig.of(options, PathlessOptions, "a Streamer")
        self._receiving = receiving.replace(arrays=arrays, timeout=timeout)
        self._endpoint, self._timeout = endpoint, timeout
        self._tasks = {tasks} if isinstance(tasks, str) else set(tasks)
        self._snapshots = Snapshots()
        self._deliveries: OrderedDict[tuple[str, str], list[Delivery]] = OrderedDict()
        self._lock = threading.Lock()

    def detach(
        self,
        task_name: str,
        task_id: TaskId,
        payload: object,
        *,
        peers: Iterable[str] | str | None = None,
    ) -> Any:
        """Send the arrays of `payload`, and return a copy with a short string in place of each.

        The arrays may change as soon as this returns. A server keeps a snapshot, which later calls
        with equal arrays share, whatever their task IDs.

        Args:
            task_name: One of `tasks`, or else `payload` is returned as it is.
            task_id: The framework's ID for the task.
            payload: Containers that hold arrays. It is not changed.
            peers: On a server, who will attach. By default, all that have a token.
        """
        if task_name not in self._tasks:
            return payload
        found = self._open(payload)
        if not found.parts:
            return payload
        nonce = os.urandom(8).hex()  # a task that is tried again must not meet its old arrays
        # Text that looks like a placeholder travels with the arrays, so it stays text.
        stripped = found.replaced([f"{PLACEHOLDER}{nonce}:{i}" for i in range(len(found.parts))])
        mailbox = _mailbox(task_name, task_id, nonce)
        parts, config = _named(found, self._sending)
        with naming({str(position): path for position, path in enumerate(found.paths)}):
            if not isinstance(self._endpoint, Server):
                self._endpoint._send(parts, mailbox, config)
                return stripped
            delivery = self._snapshots.send(self._endpoint, parts, mailbox, peers, config)
        with self._lock:
            self._deliveries.setdefault((task_name, task_text(task_id)), []).append(delivery)
            if len(self._deliveries) > _REMEMBERED:
                self._deliveries.popitem(last=False)
        return stripped

    def wait(self, task_name: str, task_id: TaskId) -> dict[str, TransferError | None]:
        """`Delivery.wait` for what a server has detached for this task. It frees the snapshots."""
        with self._lock:
            deliveries = self._deliveries.pop((task_name, task_text(task_id)), [])
        outcomes = {}
        for delivery in deliveries:
            outcomes.update(delivery.wait(timeout=self._timeout))
        return outcomes

    def attach(
        self, task_name: str, task_id: TaskId, payload: object, *, peer: str | None = None
    ) -> Any:
        """Wait for the arrays that were detached from `payload`, and return a copy that has them.

        Args:
            task_name: The name that was given to `detach`.
            task_id: The ID that was given to `detach`.
            payload: What `detach` returned.
            peer: On a server, who `payload` came from.

        Raises:
            TransferTimeoutError: The arrays did not come.
            DecodeError: They break the `limits`, or are not those that `payload` names.
        """
        if task_name not in self._tasks:
            return payload
        found = self._open(payload)
        paths = {p: at for p, at in zip(found.parts, found.paths, strict=True) if is_placeholder(p)}
        if not paths:
            return payload
        nonce = min(paths).removeprefix(PLACEHOLDER).partition(":")[0]
        prefix = f"{PLACEHOLDER}{nonce}:"
        mailbox, endpoint, config = (
            _mailbox(task_name, task_id, nonce),
            self._endpoint,
            self._receiving,
        )
        if isinstance(endpoint, Server):
            known = endpoint._known_peers
            if peer is None and (known is None or len(known) > 1):
                raise UsageError(
                    "pass peer=, so that one peer's arrays never join another's payload"
                )
        with naming({text.removeprefix(prefix): path for text, path in paths.items()}):
            if isinstance(endpoint, Server):
                arrays = endpoint._receive(mailbox, peer, self._timeout, config)
            else:
                arrays = endpoint._receiver.receive(mailbox, self._timeout, config)[1]
        sent = {
            f"{prefix}{i}": next(iter(item.values()), None) if type(item) is dict else item
            for i, item in enumerate(arrays if type(arrays) is list else ())
        }
        for text, path in paths.items():
            if text not in sent:
                raise DecodeError(
                    f"{show_path(path)} names an array that was not sent; "
                    "attach what one detach returned"
                )
        return found.replaced([sent[p] if is_placeholder(p) else p for p in found.parts])

    def _open(self, payload: object) -> Payload:
        return Payload(payload, self._sending.registry)


def _named(payload: Payload, config: EncodeConfig) -> tuple[list[object], EncodeConfig]:
    """Return the parts to send, and their config. `dtype=` goes by the names in the payload."""
    dtype = config.dtype
    if dtype is None:
        return payload.parts, config
    if callable(dtype) and is_function(dtype):  # a name starts with the position in our list
        config = config.replace(dtype=lambda name: dtype(name.partition(".")[2]))
    pairs = zip(payload.paths, payload.parts, strict=True)
    return [{dotted(path): part} for path, part in pairs], config


def _mailbox(task_name: str, task_id: TaskId, nonce: str) -> str:
    return task_text(f"streamer {nonce} {task_name!r} {task_text(task_id)}")
