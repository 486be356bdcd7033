"""`Streamer`: a task's tensors travel beside another framework's own messages."""

from __future__ import annotations

import copy
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from tensorpost.arrays.libraries import is_tensor
from tensorpost.errors import (
    DecodeError,
    EncodeError,
    TransferError,
    UsageError,
    check_seconds,
    printable,
)
from tensorpost.exchange.arguments import StreamerOptions, for_decode, for_encode
from tensorpost.exchange.connection import Connection
from tensorpost.exchange.outbox import Delivery
from tensorpost.exchange.server import Server
from tensorpost.exchange.snapshots import Snapshots
from tensorpost.exchange.tasks import TaskId, task_text
from tensorpost.options import (
    DECODE_DEFAULTS,
    DEFAULT_TIMEOUT,
    ENCODE_DEFAULTS,
    UnknownOptionError,
    Unpack,
)
from tensorpost.registry.registry import default_registry

_PLACEHOLDER = "tensorpost:detached:"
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
        **options: Unpack[StreamerOptions],
    ) -> None:
        if not isinstance(endpoint, (Server, Connection)):
            raise UsageError("a Streamer's endpoint is what serve() or connect() returned")
        if arrays not in ("torch", "numpy", None):
            raise UsageError('arrays must be "torch", "numpy", or None to keep each kind')
        check_seconds("timeout", timeout)
        for name in options:
            if name not in StreamerOptions.__annotations__:
                raise UnknownOptionError(
                    f"a Streamer has no option {printable(name, 60)}=; "
                    f"it has {', '.join(StreamerOptions.__annotations__)}"
                )
        self._sending = for_encode({k: v for k, v in options.items() if k in ENCODE_DEFAULTS})
        receiving = {k: v for k, v in options.items() if k in DECODE_DEFAULTS}
        self._receiving = for_decode({**receiving, "arrays": arrays}, timeout)
        self._endpoint, self._timeout = endpoint, timeout
        self._tasks = {tasks} if isinstance(tasks, str) else set(tasks)
        self._snapshots = Snapshots(self._sending)
        self._deliveries: OrderedDict[tuple[str, str], list[Delivery]] = OrderedDict()
        self._lock = threading.Lock()

    def detach(
        self,
        task_name: str,
        task_id: TaskId,
        payload: Any,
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
        arrays: list[Any] = []
        nonce = os.urandom(8).hex()  # a task that is tried again must not meet its old arrays

        def take(value: Any) -> Any:
            # Text that looks like a placeholder travels with the arrays, so it stays text.
            if _is_array(value) or _is_placeholder(value):
                arrays.append(value)
                return f"{_PLACEHOLDER}{nonce}:{len(arrays) - 1}"
            return value

        try:
            stripped = _replace(payload, take)
        except RecursionError:
            raise EncodeError(
                "the payload contains itself, or nests too deeply; flatten it"
            ) from None
        if arrays and isinstance(self._endpoint, Server):
            mailbox = _mailbox(task_name, task_id, nonce)
            delivery = self._snapshots.send(self._endpoint, arrays, mailbox, peers)
            with self._lock:
                self._deliveries.setdefault((task_name, task_text(task_id)), []).append(delivery)
                if len(self._deliveries) > _REMEMBERED:
                    self._deliveries.popitem(last=False)
        elif arrays:
            self._endpoint.send(
                arrays, task_id=_mailbox(task_name, task_id, nonce), **self._sending
            )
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
        self, task_name: str, task_id: TaskId, payload: Any, *, peer: str | None = None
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
        nonces = _nonces(payload) if task_name in self._tasks else ()
        if not nonces:
            return payload
        nonce = min(nonces)
        options = dict(self._receiving)
        if isinstance(self._endpoint, Server):
            known = self._endpoint._known_peers
            if peer is None and (known is None or len(known) > 1):
                raise UsageError(
                    "pass peer=, so that one peer's arrays never join another's payload"
                )
            options["peer"] = peer
        arrays = self._endpoint.receive(_mailbox(task_name, task_id, nonce), **options)
        by_placeholder = {
            f"{_PLACEHOLDER}{nonce}:{i}": item
            for i, item in enumerate(arrays if type(arrays) is list else ())
        }

        def put(value: Any) -> Any:
            if _is_placeholder(value) and value not in by_placeholder:
                raise DecodeError(
                    "the payload names arrays that were not sent; attach what one detach returned"
                )
            return by_placeholder[value] if _is_placeholder(value) else value

        return _replace(payload, put)


def _mailbox(task_name: str, task_id: TaskId, nonce: str) -> str:
    return f"streamer {nonce} {task_name!r} {task_text(task_id)}"


def _is_array(value: Any) -> bool:
    return is_tensor(value) or (
        type(value) is np.ndarray and value.dtype.kind in "biufcV" and not value.dtype.names
    )


def _is_placeholder(value: Any) -> bool:
    return type(value) is str and value.startswith(_PLACEHOLDER)


def _nonces(payload: Any) -> set[str]:
    found = set()

    def note(value: Any) -> Any:
        if _is_placeholder(value):
            found.add(value.removeprefix(_PLACEHOLDER).partition(":")[0])
        return value

    _replace(payload, note)
    return found


def _replace(node: Any, replace: Callable[[Any], Any]) -> Any:
    """A framework's own dict and list subclasses are copied, so they need no decomposer."""
    if isinstance(node, (dict, list)):
        pairs = node.items() if isinstance(node, dict) else enumerate(node)
        changes = [(key, new) for key, old in pairs if (new := _replace(old, replace)) is not old]
        twin = copy.copy(node) if changes else node
        for key, new in changes:
            twin[key] = new
        return twin
    if isinstance(node, tuple):
        items = list(node)
        changed = _replace(items, replace)
        return node if changed is items else getattr(type(node), "_make", type(node))(changed)
    binding = default_registry._for_type(type(node))
    if binding is None or not binding.decomposer.container:
        return replace(node)
    data = binding.decomposer.decompose(node)
    changed = _replace(data, replace)
    return node if changed is data else binding.decomposer.recompose(changed)
