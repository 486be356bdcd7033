"""`decode` and `decode_shards`: check limits and types, plan, download, and only then recompose."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from tensorpost.errors import DecodeError, UsageError
from tensorpost.options import (
    DECODE_DEFAULTS,
    DecodeOptions,
    Unpack,
    decode_options,
    lists_options,
)
from tensorpost.reading.build import read_outlined, read_whole
from tensorpost.reading.editing import merged, rename_keys, selected
from tensorpost.reading.lazy import read_lazily
from tensorpost.reading.plan import no_source
from tensorpost.reading.receiver import Receiver
from tensorpost.reading.types import UnusableType, check_types, resolve_types
from tensorpost.transfer.lease import Hold, Lease
from tensorpost.wire.encodings import DELTA, SAME
from tensorpost.wire.limits import DEFAULT_LIMITS
from tensorpost.wire.message import Message, open_message
from tensorpost.wire.outline import read_outline
from tensorpost.wire.packing import too_deep
from tensorpost.wire.tree_reader import NodeType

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
    message = _opened(data, receiver)
    bodies = message.table.bodies
    if not bodies or bodies[-1].ref is None:
        return _read(message, receiver, None)
    return _read_leased([(message, receiver.options["source"])], receiver, False)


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
    pairs = [part if type(part) is tuple and len(part) == 2 else (part, None) for part in given]
    default = receiver.options["source"]
    opened = [(_opened(data, receiver), default if src is None else src) for data, src in pairs]
    return _read_leased(opened, receiver, True)


def _opened(data: Any, receiver: Receiver) -> Message:
    limits: Any = receiver.options["limits"]
    key = receiver.options["key"]
    message = data if type(data) is Message else open_message(data, limits or DEFAULT_LIMITS, key)
    if message.signed and key is None:
        raise DecodeError("the message is signed; pass the sender's key= to check and read it")
    return message


def _read_leased(parts: list[tuple[Message, Any]], receiver: Receiver, join: bool) -> Any:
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
        if join:
            value = _read_outlines(messages, receiver, None, True)
        else:
            value = _read(messages[0], receiver, leases[0] if leases else None)
    except BaseException:
        for lease in leases:
            lease.abandon()
        raise
    for hold in holds:
        hold.release()
    return value


def _read(message: Message, receiver: Receiver, lease: Lease | None) -> Any:
    options = receiver.options
    if (
        options["into"] is None
        and options["select"] is None
        and options["rename"] is None
        and not options["lazy"]
    ):
        types = resolve_types(message, receiver) if message.table.types else []
        if not _needs_outline(message, types):
            _check_source(message)
            return read_whole(message, types, receiver)
    return _read_outlines([message], receiver, lease, False)


def _needs_outline(message: Message, types: list[NodeType]) -> bool:
    """Shards are joined in it, and errors and the bases of deltas need its paths."""
    for kind in types:
        if type(kind) is NodeType or type(kind) is UnusableType:
            return True
    for entry in message.table.entries:
        if entry.encoding is not None and entry.encoding.name in (DELTA, SAME):
            return True
    return False


def _check_source(message: Message) -> None:
    bodies = message.table.bodies
    if message.source is None and bodies and bodies[-1].ref is not None:
        raise no_source()


def _read_outlines(
    messages: list[Message], receiver: Receiver, lease: Lease | None, join: bool
) -> Any:
    select, rename = receiver.options["select"], receiver.options["rename"]

    def as_sent() -> Any:
        roots = [read_outline(message, resolve_types(message, receiver)) for message in messages]
        return merged(roots) if join else roots[0]

    def base_roots() -> Iterator[Any]:
        """`base=` may be like the result, or like what was sent."""
        yield root
        if select is not None or rename is not None:
            yield as_sent()

    try:
        root = as_sent()
        if select is not None:
            root = selected(root, select, receiver.registry)
        if rename is not None:
            rename_keys(root, rename)
        if any(message.table.types for message in messages):
            check_types(root)
        if not receiver.options["lazy"]:
            return read_outlined(root, base_roots(), receiver)
        _check_source(messages[0])
        return read_lazily(root, base_roots(), messages[0], receiver, lease)
    except RecursionError:
        raise too_deep("tree", messages[0].max_depth) from None
