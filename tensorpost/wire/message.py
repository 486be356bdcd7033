"""A whole message, checked and taken apart."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Final

from tensorpost.buffers.access import MemoryReader
from tensorpost.buffers.body import Body, JoinedBody
from tensorpost.buffers.digests import BLAKE3
from tensorpost.buffers.memory import SMALL, Bytes, flat_view
from tensorpost.errors import CorruptError, DecodeError, show_type
from tensorpost.options import check_key
from tensorpost.wire.budget import Budget
from tensorpost.wire.header import HEADER_SIZE, Header, truncated
from tensorpost.wire.limits import DEFAULT_LIMITS, MAX_DEPTH, Limits
from tensorpost.wire.packing import check_structure
from tensorpost.wire.table import Table, read_table

_CHECKED_EARLY = 64 << 20


class Message:
    """A checked head, and where its bodies can be read."""

    __slots__ = (
        "attached",
        "head_size",
        "max_depth",
        "signed",
        "source",
        "table",
        "tree",
        "version",
    )

    def __init__(
        self,
        table: Table,
        tree: Bytes,
        version: int = 1,
        signed: bool = False,
        head_size: int = 0,
        max_depth: int = MAX_DEPTH,
        attached: Any = None,
        source: Any = None,
    ) -> None:
        self.table: Final = table
        self.tree: Final = tree
        self.version: Final = version
        self.signed: Final = signed
        self.head_size: Final = head_size
        self.max_depth: Final = max_depth
        self.attached: Final = attached  # a memoryview, a Body of frames, or a Source
        self.source: Final = source  # of the referenced bodies

    def with_bodies(self, attached: Any, source: Any = None) -> Message:
        head = self.table, self.tree, self.version, self.signed, self.head_size, self.max_depth
        return Message(*head, attached, source)


def open_head(head: memoryview, limits: Limits, key: bytes | None) -> Message:
    return _opened(Header(head, limits, len(head)), head, limits, key, None)


def _opened(
    header: Header, head: Bytes, limits: Limits, key: bytes | None, frames: Body | None
) -> Message:
    """The attached body is in `frames`, or else it is what follows in `head`."""
    if key is not None:
        check_key("key", key)
    signed = header.check(head, key)
    tree = head[header.tree_start : header.tree_end]
    table = read_table(head[HEADER_SIZE : header.tree_start], limits, len(tree))
    attached: Any = frames
    if table.bodies:
        if table.has_refs() or table.attached_size() > _CHECKED_EARLY:
            # The tree is parsed only after the arrays have come. Anchors and runs add levels.
            check_structure(tree, limits.max_depth * header.version, "tree")
        if key is not None and {body.algorithm for body in table.bodies} != {BLAKE3}:
            raise DecodeError(
                "a signed message must have BLAKE3 digests; encode it again with key="
            )
        if frames is None:
            attached = memoryview(head)[header.size :]
    return Message(table, tree, header.version, signed, header.size, limits.max_depth, attached)


def open_message(data: Any, limits: Limits = DEFAULT_LIMITS, key: bytes | None = None) -> Message:
    """Open a bytes-like object or a list of frames. Without `key`, a MAC goes unchecked."""
    head: Bytes
    attached = None
    if isinstance(data, (list, tuple)):
        frames = [_view(frame) for frame in data]
        whole = JoinedBody([MemoryReader(frame) for frame in frames])
        available = whole.size
        header = Header(whole.read(0, HEADER_SIZE), limits, available)
        head, attached = memoryview(whole.read(0, header.size)), _without_first(frames, header.size)
    else:
        head = data if type(data) is bytes and len(data) < SMALL else _view(data)
        available = len(head)
        header = Header(head, limits, available)
    message = _opened(header, head, limits, key, attached)
    size = header.size + message.table.attached_size()
    if available < size:
        raise truncated(available, size)
    if available > size:
        raise CorruptError(
            f"{available - size:,} bytes follow the message's end; "
            "read several messages in a row with tensorpost.read"
        )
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


def budget_for(messages: Iterable[Message], limits: Limits = DEFAULT_LIMITS) -> Budget:
    """The one budget for reading these messages."""
    tree_bytes = array_bytes = 0
    for message in messages:
        tree_bytes += len(message.tree)
        array_bytes += message.table.array_bytes()
    return Budget(limits, tree_bytes, array_bytes)
