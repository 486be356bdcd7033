"""Any encodable object over torch.distributed, in place of the pickle-based `*_object` calls.

Ranks are global ranks, as in torch. Every call is collective over those who take part.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import tensorpost as tp

try:
    import torch.distributed as dist
except ImportError as error:
    raise ImportError('this module needs torch: pip install "tensorpost[torch]"') from error

from tensorpost.integrations._channel import Channel, Inflow, Outflow
from tensorpost.integrations._device_transport import DeviceProvider, DeviceSource

__all__ = ["broadcast", "gather", "recv", "send"]

_ENCODE, _DECODE = (set(inspect.signature(verb).parameters) for verb in (tp.encode, tp.decode))
_CHUNK_SIZE = 8 << 20  # a collective costs more than a socket's read


def broadcast(obj: Any, src: int = 0, group: Any = None, **options: Any) -> Any:
    """Return the `obj` of rank `src` on every rank. Each rank takes the options that it needs."""
    channel = Channel(
        group,
        lambda tensor: dist.broadcast(tensor, src, group),
        lambda tensor: dist.broadcast(tensor, src, group),
    )
    if dist.get_rank() != src:
        return _receive(channel, options)
    _send(obj, channel, options)
    return obj


def send(obj: Any, dst: int, group: Any = None, **options: Any) -> None:
    """Send `obj` to a rank that calls `recv`. `options` are those of `encode`."""
    _send(obj, _between(dst, group), options)


def recv(src: int, group: Any = None, **options: Any) -> Any:
    """Return what rank `src` sends. `options` are those of `decode`."""
    return _receive(_between(src, group), options)


def gather(
    obj: Any, dst: int = 0, group: Any = None, *, into: Sequence[Any] | None = None, **options: Any
) -> list[Any] | None:
    """Return every rank's `obj` on `dst`, in the group's order, and None elsewhere.

    `into` has a target, or None, for each rank.
    """
    if dist.get_rank() != dst:
        send(obj, dst, group, **options)
        return None
    members: Any = group or dist.group.WORLD
    ranks = dist.get_process_group_ranks(members)
    fits = into is None or (isinstance(into, Sequence) and len(into) == len(ranks))
    values, failures = [], []
    for position, rank in enumerate(ranks):
        try:
            target = into[position] if into is not None and fits else None
            if rank == dst:
                values.append(_own(obj, target, options))
            else:
                values.append(recv(rank, group, into=target, **options))
        except Exception as error:  # the later ranks are still waiting
            failures.append((rank, error))
    if failures:
        rank, first = failures[0]
        if not isinstance(first, tp.TensorpostError):
            raise first
        raise type(first)(f"gathering from rank {rank} failed: {first}") from first
    if not fits:
        raise tp.DecodeError(f"into= must be a list with one item for each of {len(ranks)} ranks")
    return values


def _own(obj: Any, into: Any, options: dict[str, Any]) -> Any:
    """The gathering rank's value, delivered like the others if the options would change it."""
    ours = _without(options, _ENCODE - _DECODE)
    if into is None and ours.get("arrays") is None and ours.get("device") is None:
        return obj
    shared = {name: ours[name] for name in ours.keys() & (_ENCODE - {"base"})}
    return tp.decode(tp.encode_frames(obj, **shared), into=into, **ours)


def _without(options: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _between(rank: int, group: Any) -> Channel:
    return Channel(group, lambda t: dist.send(t, rank, group), lambda t: dist.recv(t, rank, group))


def _send(obj: Any, channel: Channel, options: dict[str, Any]) -> None:
    ours = {"chunk_size": _CHUNK_SIZE, **_without(options, _DECODE - _ENCODE)}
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


def _receive(channel: Channel, options: dict[str, Any]) -> Any:
    ours = _without(options, _ENCODE - _DECODE)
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
