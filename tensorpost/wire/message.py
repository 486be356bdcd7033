"""A whole message, checked and taken apart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorpost.buffers.access import MemoryReader
from tensorpost.buffers.body import Body, JoinedBody
from tensorpost.buffers.digests import BLAKE3, check_key
from tensorpost.buffers.memory import Bytes, flat_view
from tensorpost.errors import CorruptError, DecodeError, show_type
from tensorpost.wire.header import HEADER_SIZE, head_size, split_head, truncated
from tensorpost.wire.limits import DEFAULT_LIMITS, Limits
from tensorpost.wire.packing import check_structure
from tensorpost.wire.table import Table, read_table


@dataclass(slots=True, eq=False, repr=False)
class Message:
    """A checked head, and where its attached body is."""

    table: Table
    tree: Bytes
    signed: bool
    head_size: int
    attached: Any = None  # a memoryview, a Body of frames, or a Source
    mapped: list[memoryview] | None = None  # each body, if arrays are to be views of it


def open_head(head: memoryview, limits: Limits, key: bytes | None) -> Message:
    if key is not None:
        check_key(key)
    packed_table, tree, signed = split_head(head, key)
    table = read_table(packed_table, limits, len(tree))
    check_structure(tree, limits.max_depth, "tree")
    if key is not None and any(body.algorithm != BLAKE3 for body in table.bodies):
        raise DecodeError("a signed message must have BLAKE3 digests; encode it again with key=")
    return Message(table, tree, signed, len(head))


def open_message(data: Any, limits: Limits = DEFAULT_LIMITS, key: bytes | None = None) -> Message:
    """Open a bytes-like object or a list of frames. Without `key`, a MAC goes unchecked."""
    attached: memoryview | Body
    if isinstance(data, (list, tuple)):
        frames = [_view(frame) for frame in data]
        whole = JoinedBody([MemoryReader(frame) for frame in frames])
        available = whole.size
        size = head_size(whole.read(0, HEADER_SIZE), limits, available)
        head, attached = memoryview(whole.read(0, size)), _without_first(frames, size)
    else:
        view = memoryview(data) if type(data) is bytes else _view(data)
        available = len(view)
        size = head_size(view, limits, available)
        head, attached = view[:size], view[size:]
    message = open_head(head, limits, key)
    size += message.table.attached_size()
    if available < size:
        raise truncated(available, size)
    if available > size:
        raise CorruptError(
            f"{available - size:,} bytes follow the message's end; "
            "read several messages in a row with tensorpost.read"
        )
    message.attached = attached
    return message


def _view(data: Any) -> memoryview:
    try:
        return flat_view(data)
    except (TypeError, ValueError):
        raise DecodeError(
            f"a message is a bytes-like object or a list of them, not {show_type(type(data))}; "
            "read a file with tensorpost.load or tensorpost.read"
        ) from None


def _without_first(frames: list[memoryview], count: int) -> Body:
    parts = []
    for frame in frames:
        parts.append(MemoryReader(frame[count:]))
        count = max(0, count - len(frame))
    return JoinedBody(parts)
