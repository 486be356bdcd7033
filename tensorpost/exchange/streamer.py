"""`Streamer`: a task's tensors travel beside another framework's own messages."""

from __future__ import annotations

import copy
import os
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from tensorpost.codecs.libraries import is_tensor
from tensorpost.errors import DecodeError, EncodeError, TransferError, UsageError, check_seconds
from tensorpost.exchange.connection import Connection
from tensorpost.exchange.outbox import Delivery
from tensorpost.exchange.server import Server
from tensorpost.exchange.tasks import TaskId, task_text
from tensorpost.registry.registry import default_registry
from tensorpost.transfer.retry import DEFAULT_TIMEOUT

_PLACEHOLDER = "tensorpost:detached:"
_REMEMBERED = 65536  # deliveries, for a caller who never waits


class Streamer:
    def __init__(
        self,
        endpoint: Server | Connection,
        arrays: Literal["torch", "numpy"] = "torch",
        tasks: Iterable[str] = ("train",),
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        """`arrays` is the library in which `attach` returns them."""
        if not isinstance(endpoint, (Server, Connection)):
            raise UsageError("a Streamer's endpoint is what serve() or connect() returned")
        if arrays not in ("torch", "numpy"):
            raise UsageError('arrays must be "torch" or "numpy"')
        check_seconds("timeout", timeout)
        self._endpoint, self._arrays, self._timeout = endpoint, arrays, timeout
        self._tasks = {tasks} if isinstance(tasks, str) else set(tasks)
        self._deliveries: deque[tuple[tuple[str, str], Delivery]] = deque(maxlen=_REMEMBERED)

    def detach(
        self,
        task_name: str,
        task_id: TaskId,
        payload: Any,
        *,
        peers: Iterable[str] | str | None = None,
    ) -> Any:
        """Send the arrays of `payload`, and return a copy with a short string in place of each.

        A server sends a snapshot to `peers`, so the arrays may change as soon as this returns.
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
            delivery = self._endpoint.send(
                arrays, task_id=_mailbox(task_name, task_id, nonce), peers=peers, snapshot=True
            )
            self._deliveries.append(((task_name, task_text(task_id)), delivery))
        elif arrays:
            self._endpoint.send(arrays, task_id=_mailbox(task_name, task_id, nonce))
        return stripped

    def wait(self, task_name: str, task_id: TaskId) -> dict[str, TransferError | None]:
        """`Delivery.wait` for what a server has detached for this task. It frees the snapshots."""
        task, outcomes = (task_name, task_text(task_id)), {}
        for sent in [sent for sent in tuple(self._deliveries) if sent[0] == task]:
            self._deliveries.remove(sent)
            outcomes.update(sent[1].wait(timeout=self._timeout))
        return outcomes

    def attach(
        self, task_name: str, task_id: TaskId, payload: Any, *, peer: str | None = None
    ) -> Any:
        """Wait for the arrays that were detached from `payload`, and return a copy that has them.

        A server names the `peer` that `payload` came from.
        """
        nonces = _nonces(payload) if task_name in self._tasks else ()
        if not nonces:
            return payload
        nonce = min(nonces)
        options: dict[str, Any] = {"arrays": self._arrays, "timeout": self._timeout}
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
