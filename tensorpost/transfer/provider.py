"""`Provider`: where a sender leaves bodies."""

from __future__ import annotations

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.memory import Bytes
from tensorpost.errors import (
    ConflictError,
    TensorpostError,
    TransferError,
    check_count,
    check_seconds,
    printable,
    show_error,
)
from tensorpost.options import DEFAULT_TIMEOUT
from tensorpost.transfer.lease import Hold, Lease, SourceLike
from tensorpost.transfer.relay import ForwardedBody
from tensorpost.transfer.spool import SpillPolicy
from tensorpost.wire.message import open_message
from tensorpost.wire.table import REF_SIZE, is_ref

KEPT = "76657273696f"  # how the references of a `Publisher` start


def is_kept(ref: str) -> bool:
    """Tell whether this is a file of a topic, which only its publisher removes, never its age."""
    return ref.startswith(KEPT) and is_ref(ref)


def conflict(name: str) -> ConflictError:
    """Return the error for a writer that has lost the race for this name."""
    return ConflictError(
        f"another writer has written {printable(name)} meanwhile, so this write was not stored; "
        "let one process write at a time, or give each a name of its own"
    )


class Provider(ABC):
    """The sending half of a transport: it keeps bodies under reference IDs, for a `Source` to read.

    A subclass defines `offer` and `withdraw`, and gets `release` and `relay` from them.
    """

    spill_policy: SpillPolicy = SpillPolicy()
    """Where relayed and forwarded bodies are kept while they pass through.

    By default, all providers share 256 MiB of memory, and the rest goes to temporary files.
    """

    tensor_device: Any = None
    """A torch device whose memory this transport carries without the host, as NCCL does.

    Dense tensors on it go to `offer_tensors`, and have no digests. Those that are cast, stored in
    an encoding or signed still go through the host.
    """

    def new_ref(self) -> str:
        """Return the reference ID for the next body: 32 hexadecimal digits, by default random."""
        return os.urandom(REF_SIZE).hex()

    @abstractmethod
    def offer(self, ref: str, body: Buffer, receivers: int | None) -> None:
        """Make `body` readable as `ref`, until `receivers` different ones are done with it.

        A provider that cannot count receivers raises `EncodeError` unless `receivers` is None.
        """

    def offer_tensors(self, ref: str, tensors: Sequence[Any], receivers: int | None) -> None:
        """Like `offer`, for a body that is these tensors, one after another.

        Each is flat, of uint8, and on `tensor_device`. `Source.read_tensor` is the other end.
        """
        raise NotImplementedError("a Provider with a tensor_device must define offer_tensors")

    @abstractmethod
    def withdraw(self, ref: str) -> None:
        """Forget `ref`. An unknown one is no error."""

    def release(self, message: Bytes) -> None:
        """End the references of `message`, as `encode` returned it, and so free its arrays."""
        for ref in open_message(message).table.refs():
            self.withdraw(ref)

    def relay(
        self,
        message: Bytes,
        *,
        source: SourceLike,
        receivers: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        """Serve the bodies of `message` from here too. The message itself stays as it is.

        Each chunk is fetched from `source` when it is first asked for, and only once.

        Args:
            message: A message whose arrays were left with another provider.
            source: That provider: a URL, a folder or a `Source`.
            receivers: End the references here once this many receivers are done.
            timeout: Give up on `source` after this many seconds in which no data came.

        Raises:
            TransferError: This provider did not take the bodies. It then has none of them.
        """
        check_seconds("timeout", timeout)
        if receivers is not None:
            check_count("receivers", receivers, 1)
        table = open_message(message).table
        bodies: dict[str, Buffer] = {}
        for index, info in enumerate(table.bodies):
            if info.ref is not None:
                lease = Lease(source, [info.ref], timeout)
                entries = [entry for entry in table.entries if entry.body == index]
                holds = [Hold(lease)]
                bodies[info.ref] = ForwardedBody(
                    info, entries, lease.source, holds, self.spill_policy, timeout
                )
        offer_all(self, bodies, receivers)


class TensorBody(Buffer):
    """A body that only `offer_tensors` can take."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        super().__init__(sum(map(len, tensors)))
        self.tensors = tensors


def offer_all(provider: Provider, bodies: Mapping[str, Buffer], receivers: int | None) -> None:
    """Offer every body, or none."""
    offered = []
    try:
        for ref, body in bodies.items():
            offered.append(ref)
            if isinstance(body, TensorBody):
                provider.offer_tensors(ref, body.tensors, receivers)
            else:
                provider.offer(ref, body, receivers)
    except BaseException as error:
        for ref in offered[:-1]:
            with contextlib.suppress(Exception):
                provider.withdraw(ref)
        if isinstance(error, TensorpostError) or not isinstance(error, Exception):
            raise
        raise TransferError(f"the provider did not take the data: {show_error(error)}") from error
