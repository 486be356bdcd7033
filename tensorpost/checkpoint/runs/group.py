"""Letting the ranks of a torch.distributed job work and decide together.

A save goes on in a thread while the job trains, so it must not use the job's process group: its
messages would be mixed up with the job's own. The ranks open a gloo group of their own instead.
It is not registered with torch, so a save still ends after `destroy_process_group`. Each call of
`Checkpoints` takes the next tag, which keeps the messages of concurrent calls apart.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from tensorpost import errors
from tensorpost.errors import TensorpostError, TransferError, show_error
from tensorpost.message.decoder import decode
from tensorpost.message.encoder import encode

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Offer = TypeVar("Offer")
Decision = TypeVar("Decision")

_SLOWEST_RANK = timedelta(hours=2)  # a rank that dies is noticed at once, by its closed connection
_ADVICE = (
    "every rank must make the same calls of Checkpoints. "
    "If only one rank is to save, pass distributed=False"
)


class _Connections:
    """The gloo group that all runs in this process share."""

    def __init__(self) -> None:
        import torch.distributed as dist

        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.tags = itertools.count()
        job_store = dist.distributed_c10d._get_default_store()
        store = dist.distributed_c10d.PrefixStore("tensorpost/checkpoints", job_store)
        try:
            # This wait has the job's own timeout, which is shorter than that of a slow save.
            store.set(f"present/{self.rank}", "")
            store.wait([f"present/{rank}" for rank in range(self.size)])
            self._group: Any = dist.ProcessGroupGloo(store, self.rank, self.size, _SLOWEST_RANK)
        except RuntimeError as error:
            raise TransferError(
                f"the ranks did not meet: {show_error(error)}; {_ADVICE}"
            ) from error

    def send(self, message: bytes, rank: int, tag: int) -> None:
        import torch

        data = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        for tensor in (torch.tensor([len(message)], device="cpu"), data):
            self._group.send([tensor], rank, tag).wait()

    def receive(self, rank: int, tag: int) -> bytes:
        import torch

        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._group.recv([size], rank, tag).wait()
        data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        self._group.recv([data], rank, tag).wait()
        return data.numpy().tobytes()


_by_job: weakref.WeakKeyDictionary[ProcessGroup, _Connections] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Call:
    """One call of `Checkpoints` that all ranks make. By default, this process is the only rank."""

    rank: int = 0
    size: int = 1
    _connections: _Connections | None = None
    _tag: int = 0

    @classmethod
    def of_job(cls) -> Call:
        """Begin the job's next call. The first one waits until every rank has come."""
        dist = sys.modules.get("torch.distributed")
        if not (
            dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        ):
            return cls()
        if dist.group.WORLD not in _by_job:
            _by_job[dist.group.WORLD] = _Connections()
        connections = _by_job[dist.group.WORLD]
        return cls(connections.rank, connections.size, connections, next(connections.tags))

    def agree(
        self, work: Callable[[], Offer], decide: Callable[[list[Offer]], Decision]
    ) -> Decision:
        """Run `work` on every rank and then `decide` on rank 0, and return that on every rank.

        If either raises anywhere, all ranks raise. Both must return plain values.
        """
        if self._connections is None:
            return decide([work()])
        own = _Outcome.of(work, self.rank)
        try:
            if self.rank:
                outcome = self._follow(self._connections, own)
            else:
                outcome = self._lead(self._connections, own, decide)
        except RuntimeError as error:
            own.result()  # this rank's own failure says more
            raise TransferError(f"a rank was lost: {show_error(error)}; {_ADVICE}") from error
        own.result()
        decision: Decision = outcome.result()
        return decision

    def give_up(self, error: Exception) -> None:
        """Take part in the next `agree` of the other ranks, only to make it fail there."""

        def fail() -> None:
            raise error

        with contextlib.suppress(Exception):
            self.agree(fail, lambda _: None)

    def _follow(self, connections: _Connections, own: _Outcome) -> _Outcome:
        connections.send(own.packed(), 0, self._tag)
        outcome = _Outcome(*decode(connections.receive(0, self._tag)))
        with contextlib.suppress(RuntimeError):
            connections.send(b".", 0, self._tag)
        return outcome

    def _lead(
        self, connections: _Connections, own: _Outcome, decide: Callable[[list[Offer]], Decision]
    ) -> _Outcome:
        offers, reached = [own], []
        for rank in range(1, self.size):
            try:
                offers.append(_Outcome(*decode(connections.receive(rank, self._tag))))
                reached.append(rank)
            except RuntimeError as error:  # the others must still be told
                text = f"rank {rank} was lost: {show_error(error)}; {_ADVICE}"
                offers.append(_Outcome(None, TransferError.__name__, text))
        failures = (offer for offer in offers if offer.kind)
        outcome = next(failures, None) or _Outcome.of(lambda: decide([o.value for o in offers]), 0)
        message = outcome.packed()
        for rank in reached:
            with contextlib.suppress(RuntimeError):  # what is decided stands, whoever hears of it
                connections.send(message, rank, self._tag)
        # gloo resets its connections at exit, which could discard an answer that is still unread.
        for rank in reached:
            with contextlib.suppress(RuntimeError):
                connections.receive(rank, self._tag)
        return outcome


@dataclass(frozen=True)
class _Outcome:
    """What a function returned, or the class and the text of what it raised."""

    value: Any
    kind: str = ""
    text: str = ""
    error: Exception | None = None  # on the rank that raised it

    @classmethod
    def of(cls, function: Callable[[], object], rank: int) -> _Outcome:
        try:
            return cls(function())
        except Exception as error:
            return cls(None, type(error).__name__, f"on rank {rank}: {show_error(error)}", error)

    def packed(self) -> bytes:
        return encode((self.value, self.kind, self.text))

    def result(self) -> Any:
        if not self.kind:
            return self.value
        kind = getattr(errors, self.kind, None)
        is_ours = isinstance(kind, type) and issubclass(kind, TensorpostError)
        raise self.error or (kind if kind and is_ours else TensorpostError)(self.text)
