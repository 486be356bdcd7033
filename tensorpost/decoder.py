"""`decode`: check limits and types, plan, download, and only then recompose."""

from __future__ import annotations

from typing import Any, Literal

from tensorpost.errors import (
    DecodeError,
    TensorpostError,
    UsageError,
    printable,
    require,
    restate,
    show_error,
)
from tensorpost.objects.arrival import Arrival
from tensorpost.objects.bases import match_base
from tensorpost.objects.build import EagerBuilder, resolve_types
from tensorpost.objects.into import Destination
from tensorpost.objects.lazy import LazyBuilder
from tensorpost.registry.registry import Registry, checked, default_registry
from tensorpost.transfer.download import QUIET, Controls, Flag, Progress
from tensorpost.transfer.lease import Hold, Lease, SourceLike
from tensorpost.transfer.retry import DEFAULT_TIMEOUT
from tensorpost.wire.limits import DEFAULT_LIMITS, Limits
from tensorpost.wire.message import Message, open_message

Arrays = Literal["numpy", "torch"] | None

_PARTLY_WRITTEN = "into= may be partly written: discard it, or decode into it again to complete it"


def decode(
    data: Any,
    *,
    source: SourceLike | None = None,
    into: Any = None,
    lazy: bool = False,
    arrays: Arrays = None,
    device: Any = None,
    base: Any = None,
    progress: Progress = None,
    cancel: Flag | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    limits: Limits | None = None,
    registry: Registry | None = None,
    key: bytes | None = None,
    allow_pickle: bool = False,
) -> Any:
    """Turn a message, as a bytes-like object or a list of frames, back into its value."""
    message = data if type(data) is Message else open_message(data, limits or DEFAULT_LIMITS, key)
    if message.signed and key is None:
        raise DecodeError("the message is signed; pass the sender's key= to check and read it")
    quiet = progress is None and cancel is None and timeout is DEFAULT_TIMEOUT
    controls = QUIET if quiet else Controls(progress, cancel, timeout)
    if arrays is not None or device is not None or into is not None:
        device = _check_options(into, lazy, arrays, device)
    registry = default_registry if registry is None else checked(registry)
    arrival = Arrival(message, arrays, device)
    types = resolve_types(arrival, registry, allow_pickle) if message.table.types else []
    for entry in arrival.entries:
        if entry.encoding is not None:
            arrival.bases = match_base(arrival.entries, arrival.outline(), base, registry)
            break
    destination = None if into is None else Destination(arrival, into, registry)
    bodies = message.table.bodies
    if not bodies or bodies[-1].ref is None:
        return _receive(arrival, types, destination, lazy, controls, None)
    if source is None:
        raise DecodeError(
            "the message refers to arrays that were left with a provider; "
            "pass source=, such as the server's URL or the provider itself"
        )
    lease = Lease(source, message.table.refs(), timeout)
    arrival.source = lease.source
    building = Hold(lease)
    try:
        value = _receive(arrival, types, destination, lazy, controls, lease)
    except BaseException:
        lease.abandon()
        raise
    building.release()
    return value


def _receive(
    arrival: Arrival,
    types: list[Any],
    destination: Destination | None,
    lazy: bool,
    controls: Controls,
    lease: Lease | None,
) -> Any:
    tree = arrival.message.tree
    if lazy:
        return LazyBuilder(arrival, types, controls, lease).read(tree)
    if destination is None:
        values = arrival.fetch(range(len(arrival.entries)), controls)
        return EagerBuilder(arrival, types, values, {}).read(tree)
    try:
        return EagerBuilder(arrival, types, destination.fill(controls), destination.placed).read(
            tree
        )
    except TensorpostError as error:
        restate(error, f"{error}. {_PARTLY_WRITTEN}")
        raise


def _check_options(into: Any, lazy: bool, arrays: Arrays, device: Any) -> Any:
    """Return `device` as torch's."""
    if arrays not in (None, "numpy", "torch"):
        raise UsageError(f'arrays must be "numpy" or "torch", not {printable(repr(arrays))}')
    if into is not None and lazy:
        raise UsageError("into= fills its target at once; leave out lazy=True")
    if device is None or str(device) == "cpu":
        return None
    if arrays == "numpy":
        raise UsageError('numpy arrays have no device; leave out device= or arrays="numpy"')
    torch = require("torch", "torch", "device=")
    try:
        return torch.empty(0, device=device).device
    except Exception as error:
        raise UsageError(
            f"device={printable(repr(device))} cannot be used: {show_error(error)}"
        ) from error
