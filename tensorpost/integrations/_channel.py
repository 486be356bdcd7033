"""A byte stream over a process group, and a transport of device memory beside it.

Bytes go in rounds. A round is one fixed-size tensor that lists the sizes of some buckets, and then
those buckets. A large piece is a bucket by itself and is not copied; small ones share a bucket.
Buckets of device memory come after all the bytes, and are listed with negative sizes.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

import tensorpost as tp

Group = dist.ProcessGroup | None
Bucket = bytearray | memoryview | torch.Tensor  # bytes on the host, or memory of a device
BucketT = TypeVar("BucketT", bound=Bucket)

SMALL = 256 << 10
BUCKET_SIZE = 4 << 20
SHORT_NOTE = 2048

_MORE, _LAST, _FAILED = range(3)
_BUCKETS_PER_ROUND = 63
_ROUND_SIZE = 32 << 20
_LISTING = struct.Struct(f"<{1 + _BUCKETS_PER_ROUND}q")  # the state, and the sizes
_LENGTH = struct.Struct("<q")


class Channel:
    """One end of a collective. Bytes move on `device`, and tensors may stay on `tensor_device`."""

    def __init__(
        self,
        group: Group,
        put: Callable[[torch.Tensor], object],
        get: Callable[[torch.Tensor], object],
    ) -> None:
        self._put, self._get = put, get
        self.device, keeps_tensors = placement(group)
        self.tensor_device = None
        if keeps_tensors:
            self.tensor_device = torch.device("cuda") if _has_nccl(group) else self.device

    def put(self, bucket: Bucket) -> None:
        is_tensor = isinstance(bucket, torch.Tensor)
        self._put(_as_tensor(bucket) if is_tensor else _as_tensor(bucket).to(self.device))

    def get(self, bucket: Bucket) -> None:
        target = landing = _as_tensor(bucket)
        if target is not bucket and self.device.type != "cpu":  # pragma: no cover - needs a GPU
            landing = torch.empty_like(target, device=self.device)
        self._get(landing)
        if landing is not target:  # pragma: no cover - needs a GPU
            target.copy_(landing)


class Recording(Channel):
    """A channel that keeps its buckets, uncopied, to send them later or to read them here."""

    def __init__(self, group: Group) -> None:
        super().__init__(group, self.put, self.get)
        self._buckets: deque[Bucket] = deque()

    def put(self, bucket: Bucket) -> None:
        self._buckets.append(bucket)

    def get(self, bucket: Bucket) -> None:
        _as_tensor(bucket).copy_(_as_tensor(self._buckets.popleft()))

    def play(self, channel: Channel) -> None:
        for bucket in self._buckets:
            channel.put(bucket)

    def small_message(self, limit: int) -> bytes:
        """Return the message if it is one bucket below `limit`, and else nothing."""
        _, first, *rest = self._buckets  # after the listing
        return (
            bytes(first)
            if isinstance(first, bytearray) and len(first) < limit and not rest
            else b""
        )


def _as_tensor(bucket: Bucket) -> torch.Tensor:
    return (
        bucket if isinstance(bucket, torch.Tensor) else torch.frombuffer(bucket, dtype=torch.uint8)
    )


def exchange(note: bytes, group: Group, count: int) -> list[bytes]:
    """Give every rank the notes of all. Short ones need one collective, and others two."""
    device, data = placement(group)[0], _sized(note)

    def rows_of(part: bytes, width: int) -> list[bytes]:
        own = _as_tensor(bytearray(part.ljust(width))).to(device)
        rows = own.new_empty(count, width)
        dist.all_gather(list(rows.unbind()), own, group)
        return list(map(bytes, rows.cpu().numpy()))

    rows = rows_of(data[:SHORT_NOTE], SHORT_NOTE)
    stops = [_LENGTH.size + _LENGTH.unpack_from(row)[0] for row in rows]
    if max(stops) > SHORT_NOTE:
        rests = rows_of(data[SHORT_NOTE:], max(stops) - SHORT_NOTE)
        rows = [row + rest for row, rest in zip(rows, rests, strict=True)]
    return [row[_LENGTH.size : stop] for row, stop in zip(rows, stops, strict=True)]


def deal(notes: list[bytes] | None, src: int, group: Group) -> bytes:
    """Give each rank its note from `src`, in one collective. They are cut at `SHORT_NOTE`."""
    device, width = placement(group)[0], _LENGTH.size + SHORT_NOTE
    cut = (note[:SHORT_NOTE] for note in notes or ())
    rows = [_as_tensor(bytearray(_sized(note).ljust(width))).to(device) for note in cut]
    own = torch.empty(width, dtype=torch.uint8, device=device)
    dist.scatter(own, rows or None, src, group)
    row = bytes(own.cpu().numpy())
    return row[_LENGTH.size :][: _LENGTH.unpack_from(row)[0]]


def _sized(note: bytes) -> bytes:
    return _LENGTH.pack(len(note)) + note


def describe(error: Exception) -> bytes:
    """Return the text in which other ranks learn of an error."""
    return f"{type(error).__name__}: {error}".encode(errors="replace")


def placement(group: Group) -> tuple[torch.device, bool]:
    """Return the device on which the group moves bytes, and whether it can skip the host.

    As in torch's `*_object` calls, that is the CPU if the group has a backend for it, and else its
    first kind of device. With no index, a device is the current one of its kind.
    """
    kinds = [pair.partition(":")[0] for pair in _backends(group)]
    return torch.device("cpu" if "cpu" in kinds else kinds[0]), _has_nccl(group)


def _backends(group: Group) -> list[str]:
    # `get_backend` says "undefined" for a group that was left to choose.
    return dist.get_backend_config(group).split(",")


def _has_nccl(group: Group) -> bool:
    return "cuda:nccl" in _backends(group) and torch.cuda.is_available()


class Outflow:
    """Holds what `tensorpost.write` gives it, uncopied, until a round is full."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._buckets: list[Bucket] = []
        self._size = 0
        self._broken = False

    def write(self, data: memoryview) -> int:
        last = self._buckets[-1] if self._buckets else None
        copied = len(data) < SMALL or data.readonly  # torch takes no read-only memory
        if copied and isinstance(last, bytearray) and len(last) < BUCKET_SIZE:
            last += data
        else:
            self._add(bytearray(data) if copied else data)
        self._size += len(data)
        return len(data)

    def write_tensor(self, bucket: torch.Tensor) -> None:
        self._add(bucket)
        self._size += len(bucket)

    def _add(self, bucket: Bucket) -> None:
        if self._size >= _ROUND_SIZE or len(self._buckets) == _BUCKETS_PER_ROUND:
            self._round(_MORE)
        self._buckets.append(bucket)

    def finish(self) -> None:
        self._round(_LAST)

    def fail(self, error: Exception) -> None:
        if not self._broken:
            self._buckets = [bytearray(describe(error))]
            self._round(_FAILED)

    def _round(self, state: int) -> None:
        buckets, self._buckets, self._size = self._buckets, [], 0
        sizes = [-len(b) if isinstance(b, torch.Tensor) else len(b) for b in buckets]
        listing = b"".join(map(_LENGTH.pack, [state, *sizes])).ljust(_LISTING.size, b"\0")
        self._broken = True  # if the group itself fails, nothing more can be sent
        for bucket in (bytearray(listing), *buckets):
            self._channel.put(bucket)
        self._broken = False


class Inflow:
    """The other end of an `Outflow`, which `tensorpost.read` can read."""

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

    def read_tensor(self, room: torch.Tensor) -> torch.Tensor:
        """Receive the next bucket of device memory, in the start of `room` if it fits there."""
        if unread := [self._get(bytearray(size)) for size in iter(self._next_size, 0)]:
            self._rest = memoryview(b"".join([self._rest, *unread]))  # what select= passes over
        if not self._sizes:
            raise tp.TransferError("the sender stopped before all its tensors had come")
        size = -self._sizes.popleft()
        return self._get(room[:size] if size <= len(room) else room.new_empty(size))

    def drain(self) -> None:
        while size := self._next_size():
            self._get(bytearray(size))
        while self._sizes:
            self.read_tensor(torch.empty(0, dtype=torch.uint8, device=self._channel.tensor_device))
            self._listen()

    def raise_if_failed(self) -> None:
        if self._failure is not None:
            raise tp.EncodeError(
                f"the sender could not encode its value: {self._failure}"
            ) from None

    def _get(self, buffer: BucketT) -> BucketT:
        state, self._state = self._state, _LAST  # if the group itself fails, nothing more will come
        sizes, self._sizes = self._sizes, deque()
        self._channel.get(buffer)
        self._state, self._sizes = state, sizes
        return buffer

    def _next_size(self) -> int:
        """Return the size of the next bucket of bytes, or 0 after the last."""
        self._listen()
        return self._sizes.popleft() if self._sizes and self._sizes[0] > 0 else 0

    def _listen(self) -> None:
        if not self._sizes and self._state == _MORE:
            self._state, *sizes = _LISTING.unpack(self._get(bytearray(_LISTING.size)))
            self._sizes = deque(filter(None, sizes))
            if self._state == _FAILED:
                self._failure = self._get(bytearray(self._sizes.pop())).decode(errors="replace")
