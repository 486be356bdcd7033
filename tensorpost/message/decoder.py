"""`decode` and `decode_shards`: check limits and types, plan, download, and only then recompose."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorpost.engine.reading.build import NEEDS_OUTLINE, check_source, read_outlined, read_whole
from tensorpost.engine.reading.editing import edited, merged
from tensorpost.engine.reading.lazy import read_lazily
from tensorpost.engine.reading.receiver import Receiver
from tensorpost.engine.reading.types import check_types, resolve_types
from tensorpost.errors import UsageError
from tensorpost.options import (
    DECODE_DEFAULTS,
    DecodeOptions,
    Unpack,
    decode_options,
    lists_options,
)
from tensorpost.transfer.lease import Hold, Lease
from tensorpost.transfer.source import Source
from tensorpost.wire.limits import DEFAULT_LIMITS, Limits, exceeded
from tensorpost.wire.message import Message
from tensorpost.wire.outline import ArrayNode, read_outline
from tensorpost.wire.packing import out_of_stack
from tensorpost.wire.paths import nodes

Join = Callable[[list[Any]], Any]  # makes one outline of those of several messages

_DEFAULT_RECEIVER = Receiver(DECODE_DEFAULTS)


@lists_options(DecodeOptions)
def decode(data: Any, **options: Unpack[DecodeOptions]) -> Any:
    """Turn a message back into its value.

    Example: `decode(message, source=url, into=model)`

    Args:
        data: The message: a bytes-like object, or a list of frames.
        **options: See `DecodeOptions`.

    Raises:
        CorruptError: the message or an array is damaged.
        UnknownTypeError: it holds types that are not registered here. The error lists them all.
        LimitError: it asks for more than `limits` allows.
        BaseMismatchError: it is a delta, and `base` is not what it was made from.
        DecodeError: any other reason, such as an `into` that does not match.
        TransferError: referenced arrays could not be downloaded.
    """
    receiver = Receiver(decode_options(options)) if options else _DEFAULT_RECEIVER
    message = receiver.open(data)
    if message.table.has_refs():
        return _read_leased([(message, receiver.options["source"])], receiver, None)
    value = read_whole(message, receiver)
    return _read_outlines([message], receiver, None, None) if value is NEEDS_OUTLINE else value


@lists_options(DecodeOptions)
def decode_shards(parts: Iterable[Any], **options: Unpack[DecodeOptions]) -> Any:
    """Decode the messages of several ranks as one, whatever the sharding on either side.

    Each `Shard` or DTensor in `into` is filled with its own box, and only the tiles that it needs
    are downloaded. An array that has no place in `into` comes whole. The result has the keys of
    all ranks. Of a value that is no shard, the first rank's is taken.

    Example: `decode_shards([(message, url), ...], into=worker, base=worker)`

    Args:
        parts: For each sending rank, a pair of its message and its source, or the message alone.
        **options: See `DecodeOptions`. All but `lazy` apply.

    Raises:
        DecodeError: the boxes leave a gap, and nothing was written; or as `decode` does.
    """
    receiver = Receiver(decode_options(options))
    if receiver.options["lazy"]:
        raise UsageError("decode_shards reads at once; leave out lazy=True, and pass select=")
    given = [] if isinstance(parts, (bytes, bytearray, memoryview)) else list(parts)
    if not given:
        raise UsageError("decode_shards takes a list with one (message, source) pair for each rank")
    pairs = [part if _is_pair(part) else (part, None) for part in given]
    default = receiver.options["source"]
    opened = [(receiver.open(data), default if src is None else src) for data, src in pairs]
    return _read_leased(opened, receiver, merged)


def _is_pair(part: Any) -> bool:
    """A message and its source, and not two frames."""
    is_two = isinstance(part, (tuple, list)) and len(part) == 2
    return is_two and isinstance(part[1], str | os.PathLike | Source | None)


def decode_joined(messages: list[Message], join: Join, options: Any) -> Any:
    """Decode messages that have their bodies at hand, as one."""
    receiver = Receiver(decode_options(options))
    return _read_outlines([receiver.open(message) for message in messages], receiver, None, join)


def _read_leased(parts: list[tuple[Message, Any]], receiver: Receiver, join: Join | None) -> Any:
    """Each source is told that we are done only if all went well, so that we can try again."""
    leases: list[Lease] = []
    holds, messages = [], []
    try:
        for message, source in parts:
            if source is not None and (refs := message.table.refs()):
                leases.append(Lease(source, refs, receiver.options["timeout"]))
                holds.append(Hold(leases[-1]))
                message = message.with_bodies(message.attached, leases[-1].source)
            messages.append(message)
        value = NEEDS_OUTLINE if join else read_whole(messages[0], receiver)
        if value is NEEDS_OUTLINE:
            value = _read_outlines(messages, receiver, leases[0] if leases else None, join)
    except BaseException:
        for lease in leases:
            lease.abandon()
        raise
    for hold in holds:
        hold.release()
    return value


def check_joined_size(root: Any, limits: Limits) -> None:
    """Each message was within the limit. What is joined from them must be too."""
    sizes = {node.key: node.spec.nbytes for _, node in nodes(root) if type(node) is ArrayNode}
    if (size := sum(sizes.values())) > limits.max_bytes:
        raise exceeded(limits, "max_bytes", size)


def _read_outlines(
    messages: list[Message], receiver: Receiver, lease: Lease | None, join: Join | None
) -> Any:
    select, rename = receiver.options["select"], receiver.options["rename"]

    def as_sent() -> Any:
        roots = [read_outline(message, resolve_types(message, receiver)) for message in messages]
        return roots[0] if join is None else join(roots)

    def base_roots() -> Iterator[Any]:
        """`base=` may be like the result, or like what was sent."""
        yield root
        if select is not None or rename is not None:
            yield as_sent()

    try:
        root = as_sent()
        if join is not None:
            limits: Any = receiver.options["limits"] or DEFAULT_LIMITS
            check_joined_size(root, limits)
        root = edited(root, receiver.options, receiver.registry)
        if any(message.table.types for message in messages):
            check_types(root)
        if not receiver.options["lazy"]:
            return read_outlined(root, base_roots(), receiver)
        for message in messages:
            check_source(message)
        return read_lazily(root, base_roots(), messages, receiver, lease)
    except RecursionError:
        raise out_of_stack() from None
