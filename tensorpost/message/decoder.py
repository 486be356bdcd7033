"""`decode` and `decode_shards`: check limits and types, plan, download, and only then recompose."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from tensorpost.buffers.collector import BRIEF, pause, resume
from tensorpost.engine import (
    DEFAULT_DECODE,
    DecodeConfig,
    DecodeOptions,
    Ranks,
    lists_options,
    read,
)
from tensorpost.errors import UsageError
from tensorpost.options import Unpack
from tensorpost.transfer.source import Source
from tensorpost.wire.message import Message, open_message

_FEW_BYTES = 2048  # a shorter message has too few objects to set off the garbage collector


@lists_options(DecodeOptions)
def decode(data: object, **options: Unpack[DecodeOptions]) -> Any:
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
    return decode_with(data, DecodeConfig.of(options) if options else DEFAULT_DECODE)


def decode_with(data: object, config: DecodeConfig) -> Any:
    """Do what `decode` does, for a caller that has checked its options."""
    if type(data) is list and len(data) == 1:  # a small message is a single frame
        data = data[0] if not isinstance(data[0], (list, tuple)) else data
    if type(data) is Message:
        return read(data, config)
    is_brief = type(data) is bytes and _FEW_BYTES < len(data) < BRIEF and config.source is None
    is_paused = is_brief and pause()
    try:
        return read(open_message(data, config.limits, config.key), config)
    finally:
        resume(is_paused)


@lists_options(DecodeOptions)
def decode_shards(parts: Iterable[object], **options: Unpack[DecodeOptions]) -> Any:
    """Decode the messages of several ranks as one, whatever the sharding on either side.

    Each `Shard` or DTensor in `into` is filled with its own box, and only the tiles that it needs
    are downloaded. An array that has no place in `into` comes whole. The result has the keys of
    all ranks. Of a value that is no array, the first rank's is taken.

    Example: `decode_shards([(message, url), ...], into=worker, base=worker)`

    Args:
        parts: For each sending rank, a pair of its message and its source, or the message alone.
        **options: See `DecodeOptions`. All but `lazy` apply.

    Raises:
        DecodeError: The boxes leave a gap, or the ranks hold different values for the same
            elements of an array. Nothing has been written then. Or as `decode` does.
    """
    config = DecodeConfig.of(options, call="decode_shards")
    if config.lazy:
        raise UsageError("decode_shards reads at once; leave out lazy=True, and pass select=")
    given = [] if isinstance(parts, (bytes, bytearray, memoryview)) else list(parts)
    if not given:
        raise UsageError("decode_shards takes a list with one (message, source) pair for each rank")
    pairs = map(_with_source, given)
    opened = [(open_message(data, config.limits, config.key), source) for data, source in pairs]
    return read(Ranks([m.with_bodies(m.attached, source) for m, source in opened]), config)


def _with_source(part: object) -> tuple[object, object]:
    """Tell a message and its source from a message of two frames."""
    if isinstance(part, (tuple, list)) and len(part) == 2:
        data, source = part
        if isinstance(source, str | os.PathLike | Source | None):
            return data, source
    return part, None
