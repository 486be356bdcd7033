"""Any encodable object over torch.distributed, in place of the pickle-based `*_object` calls.

Ranks are global ranks, as in torch. Every call is collective over those who take part, and takes
the options of both `encode` and `decode`. Each rank uses the ones for its side.

No failure leaves a rank waiting. In `broadcast` and `send`, a sender that cannot encode says so in
place of its data. In the other calls, all ranks encode first, and tell each other how that went
before any array moves. A rank that cannot decode takes the rest of its data before it raises.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorpost as tp

try:
    import torch.distributed as dist
except ImportError as error:
    raise ImportError('this module needs torch: pip install "tensorpost[torch]"') from error

from tensorpost.integrations._channel import (
    SHORT_NOTE,
    SMALL,
    Channel,
    Group,
    Inflow,
    Outflow,
    Recording,
    deal,
    describe,
    exchange,
)
from tensorpost.integrations._device_transport import DeviceProvider, DeviceSource

__all__ = ["all_gather", "broadcast", "gather", "recv", "scatter", "send"]

Options = Mapping[str, Any]  # integrations have only the public calls, which check them

_ENCODE, _DECODE = (set(inspect.signature(verb).parameters) for verb in (tp.encode, tp.decode))
_ONLY_ENCODE, _ONLY_DECODE = _ENCODE - _DECODE, _DECODE - _ENCODE
_CHUNK_SIZE = 8 << 20  # a collective costs more than a socket's read
_ENCODED, _FAILED = b"+", b"-"


def broadcast(obj: object, src: int = 0, group: Group = None, **options: object) -> Any:
    """Return the `obj` of rank `src` on every rank.

    Raises:
        EncodeError: On every rank, if `src` cannot encode its value.
    """
    if dist.get_rank() != src:
        return _receive(_from_one(src, group), options)
    _send(obj, _from_one(src, group), options)
    return obj


def send(obj: object, dst: int, group: Group = None, **options: object) -> None:
    """Send `obj` to a rank that calls `recv`. `options` are those of `encode`."""
    _send(obj, _between(dst, group), options)


def recv(src: int, group: Group = None, **options: object) -> Any:
    """Return what rank `src` sends. `options` are those of `decode`."""
    return _receive(_between(src, group), options)


def gather(
    obj: object,
    dst: int = 0,
    group: Group = None,
    *,
    into: Sequence[object] | None = None,
    **options: object,
) -> list[Any] | None:
    """Return every rank's `obj` on `dst`, in the group's order, and None elsewhere.

    `into` has a target, or None, for each rank.

    Raises:
        EncodeError: On every rank, if one cannot encode its value.
    """
    ranks = _ranks(group, dst)
    own, _ = _agreed(obj, ranks, group, options, 0)
    if dist.get_rank() != dst:
        own.play(_between(dst, group))
        return None

    def take(position: int, options: Options) -> object:
        if ranks[position] != dst:
            return _receive(_between(ranks[position], group), options)
        is_plain = all(value is None for value in options.values())
        return obj if is_plain else _receive(own, options)

    return _from_each(ranks, take, into, options)


def all_gather(
    obj: object, group: Group = None, *, into: Sequence[object] | None = None, **options: object
) -> list[Any]:
    """Return every rank's `obj` on every rank, in the group's order.

    A rank's own item is a copy, as in `all_gather_object`, so all ranks hold equal lists.
    `into` has a target, or None, for each rank.

    Raises:
        EncodeError: On every rank, if one cannot encode its value.

    Example:
        `metrics = all_gather({"loss": loss, "tokens": count})`
    """
    ranks = _ranks(group)
    own, messages = _agreed(obj, ranks, group, options, SMALL)

    def take(position: int, options: Options) -> object:
        if messages[position]:  # it was small enough to come with the news that it was encoded
            return _decode(messages[position], options)
        channel = _from_one(ranks[position], group)
        if ranks[position] != dist.get_rank():
            return _receive(channel, options)
        own.play(channel)
        return _receive(own, options)

    return _from_each(ranks, take, into, options)


def scatter(
    objs: Sequence[object] | None, src: int = 0, group: Group = None, **options: object
) -> Any:
    """Give each rank its item of the `objs` of rank `src`, in the group's order.

    Other ranks may pass None. The item that `src` gets is a copy, as in `scatter_object_list`.

    Raises:
        EncodeError: On every rank, if `src` cannot encode an item. On the other ranks, also if
            `objs` has not one item for each rank, which is a `ValueError` on `src`.

    Example:
        `batch = scatter(batches if rank == 0 else None, src=0)`
    """
    ranks = _ranks(group, src)
    if dist.get_rank() != src:
        message = _unless_failed(src, deal(None, src, group))
        return _decode(message, options) if message else _receive(_between(src, group), options)
    try:
        if not isinstance(objs, Sequence) or len(objs) != len(ranks):
            raise tp.UsageError(f"objs must be a list with one item for each of {len(ranks)} ranks")
        recordings = [_recorded(item, group, options) for item in objs]
    except Exception as error:
        deal([_FAILED + describe(error)] * len(ranks), src, group)
        raise
    messages = [recording.small_message(SHORT_NOTE) for recording in recordings]
    own = deal([_ENCODED + message for message in messages], src, group)[1:]
    for rank, recording, message in zip(ranks, recordings, messages, strict=True):
        if rank != src and not message:
            recording.play(_between(rank, group))
    return _decode(own, options) if own else _receive(recordings[ranks.index(src)], options)


def _ranks(group: Group, root: int | None = None) -> list[int]:
    members = group or dist.group.WORLD
    ranks = dist.get_process_group_ranks(members)  # type: ignore[arg-type, unused-ignore]
    if root is not None and root not in ranks:
        raise tp.UsageError(f"the group has no rank {root!r}; give one of its global ranks")
    return ranks


def _agreed(
    obj: object, ranks: list[int], group: Group, options: Options, limit: int
) -> tuple[Recording, list[bytes]]:
    """Encode on every rank, and raise on all of them if one fails.

    Returns this rank's recording, and for each rank its message if that is below `limit`.
    """
    try:
        recording = _recorded(obj, group, options)
    except Exception as error:
        exchange(_FAILED + describe(error), group, len(ranks))
        raise
    notes = exchange(_ENCODED + recording.small_message(limit), group, len(ranks))
    return recording, list(map(_unless_failed, ranks, notes))


def _unless_failed(rank: int, note: bytes) -> bytes:
    """Return the message that came with a rank's note, or raise the failure that it reports."""
    if note.startswith(_FAILED):
        why = note[1:].decode(errors="replace")
        raise tp.EncodeError(f"rank {rank} could not encode its value: {why}")
    return note[1:]


def _decode(message: bytes, options: Options) -> object:
    if options.get("lazy"):  # it must not work for small values only
        raise tp.UsageError("a collective cannot go back for a Lazy; leave out lazy=True")
    return tp.decode(message, **_without(options, _ONLY_ENCODE))


def _from_each(
    ranks: list[int],
    take: Callable[[int, Options], object],
    into: Sequence[object] | None,
    options: Options,
) -> list[object]:
    """Take every rank's value. A failure is raised last, as the later ranks are still waiting."""
    fits = into is None or (isinstance(into, Sequence) and len(into) == len(ranks))
    values, failures = [], []
    for position, rank in enumerate(ranks):
        target = {"into": into[position]} if into is not None and fits else {}
        try:
            values.append(take(position, {**options, **target}))
        except Exception as error:
            if isinstance(error, tp.TensorpostError):
                error.args = (f"gathering from rank {rank} failed: {error}",)
            failures.append(error)
    if failures:
        del failures[1:]
        raise failures.pop()  # left in the list, it would form a cycle with its traceback
    if not fits:
        raise tp.DecodeError(f"into= must be a list with one item for each of {len(ranks)} ranks")
    return values


def _without(options: Options, names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _between(rank: int, group: Group) -> Channel:
    return Channel(group, lambda t: dist.send(t, rank, group), lambda t: dist.recv(t, rank, group))


def _from_one(src: int, group: Group) -> Channel:
    return Channel(
        group, lambda t: dist.broadcast(t, src, group), lambda t: dist.broadcast(t, src, group)
    )


def _recorded(obj: object, group: Group, options: Options) -> Recording:
    recording = Recording(group)
    _send(obj, recording, options)
    return recording


def _send(obj: object, channel: Channel, options: Options) -> None:
    ours = {"chunk_size": _CHUNK_SIZE, **_without(options, _ONLY_DECODE)}
    outflow, provider = Outflow(channel), None
    if channel.tensor_device is not None and ours.get("provider") is None:
        provider = DeviceProvider(channel.tensor_device)
        ours.update(provider=provider, inline_limit=sys.maxsize)  # the rest stays in the message
    try:
        tp.write(obj, outflow, **ours)
        for bucket in provider.buckets() if provider else ():
            outflow.write_tensor(bucket)
    except Exception as error:
        outflow.fail(error)
        raise
    outflow.finish()


def _receive(channel: Channel, options: Options) -> object:
    ours = _without(options, _ONLY_ENCODE)
    inflow = Inflow(channel)
    if channel.tensor_device is not None and ours.get("source") is None:
        ours["source"] = DeviceSource(inflow, channel.tensor_device)
    try:
        value = tp.read(inflow, **ours)
    except Exception:
        inflow.drain()  # whatever went wrong here, the other ranks must not wait for us
        inflow.raise_if_failed()
        raise
    inflow.drain()
    return value
