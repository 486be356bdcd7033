"""A byte stream over a process group.

Bytes go in rounds. A round is one fixed-size tensor that lists the sizes of some buckets, and then
those buckets. A large piece is a bucket by itself and is not copied; small ones share a bucket.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import tensorpost as tp

SMALL = 256 << 10
BUCKET_SIZE = 4 << 20

_MORE, _LAST, _FAILED = range(3)
_BUCKETS_PER_ROUND = 63
_ROUND_SIZE = 32 << 20


class Channel:
    def __init__(
        self,
        group: Any,
        put: Callable[[torch.Tensor], object],
        get: Callable[[torch.Tensor], object],
    ) -> None:
        self.put, self.get = put, get
        self.device, self.keeps_tensors = placement(group)

    def put_bytes(self, data: Any) -> None:
        self.put(torch.frombuffer(data, dtype=torch.uint8).to(self.device))

    def get_bytes(self, buffer: Any) -> None:
        host = torch.frombuffer(buffer, dtype=torch.uint8)
        landing = host if self.device.type == "cpu" else torch.empty_like(host, device=self.device)
        self.get(landing)
        if landing is not host:  # pragma: no cover - needs a GPU
            host.copy_(landing)


def placement(group: Any) -> tuple[torch.device, bool]:
    """Where the group moves tensors, and whether those already there should stay there."""
    # `get_backend` says "undefined" for a group that was left to choose.
    if "nccl" in dist.get_backend_config(group) and torch.cuda.is_available():  # pragma: no cover
        return torch.device("cuda", torch.cuda.current_device()), True
    return torch.device("cpu"), False


class Outflow:
    """Holds what `tensorpost.write` gives it, uncopied, until a round is full."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._buckets: list[Any] = []
        self._size = 0
        self._broken = False

    def write(self, data: memoryview) -> int:
        last = self._buckets[-1] if self._buckets else None
        copied = len(data) < SMALL or data.readonly  # torch takes no read-only memory
        if copied and isinstance(last, bytearray) and len(last) < BUCKET_SIZE:
            last += data
        else:
            if self._size >= _ROUND_SIZE or len(self._buckets) == _BUCKETS_PER_ROUND:
                self._round(_MORE)
            self._buckets.append(bytearray(data) if copied else data)
        self._size += len(data)
        return len(data)

    def finish(self) -> None:
        self._round(_LAST)

    def fail(self, error: Exception) -> None:
        if not self._broken:
            self._buckets = [bytearray(f"{type(error).__name__}: {error}".encode(errors="replace"))]
            self._round(_FAILED)

    def _round(self, state: int) -> None:
        buckets, self._buckets, self._size = self._buckets, [], 0
        listing = [state, *map(len, buckets)] + [0] * (_BUCKETS_PER_ROUND - len(buckets))
        self._broken = True
        self._channel.put(torch.tensor(listing, dtype=torch.int64, device=self._channel.device))
        for bucket in buckets:
            self._channel.put_bytes(bucket)
        self._broken = False


class Inflow:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._sizes: deque[int] = deque()
        self._rest = memoryview(b"")
        self._state = _MORE
        self._failure: str | None = None

    def readinto(self, buffer: memoryview) -> int:
        if not len(self._rest):
            size = self._next_size()
            if size and size <= len(buffer):
                self._get(buffer[:size])
                return size
            self._rest = memoryview(self._get(bytearray(size)) if size else b"")
        n = min(len(buffer), len(self._rest))
        buffer[:n], self._rest = self._rest[:n], self._rest[n:]
        return n

    def drain(self) -> None:
        while size := self._next_size():
            self._get(bytearray(size))

    def raise_if_failed(self) -> None:
        if self._failure is not None:
            raise tp.EncodeError(
                f"the sender could not encode its value: {self._failure}"
            ) from None

    def _get(self, buffer: Any) -> Any:
        state, self._state = self._state, _LAST  # if the group itself fails, nothing more will come
        sizes, self._sizes = self._sizes, deque()
        self._channel.get_bytes(buffer)
        self._state, self._sizes = state, sizes
        return buffer

    def _next_size(self) -> int:
        self._listen()
        return self._sizes.popleft() if self._sizes else 0

    def _listen(self) -> None:
        if not self._sizes and self._state == _MORE:
            self._state = _LAST
            listing = torch.empty(
                1 + _BUCKETS_PER_ROUND, dtype=torch.int64, device=self._channel.device
            )
            self._channel.get(listing)
            self._state, *sizes = listing.tolist()
            self._sizes = deque(filter(None, sizes))
            if self._state == _FAILED:
                self._failure = self._get(bytearray(self._sizes.pop())).decode(errors="replace")
