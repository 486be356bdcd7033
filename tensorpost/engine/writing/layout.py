"""A `Layout` says which leaf lies where in which body. The message's bytes follow from it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

from tensorpost.arrays.leaves import UnreadableError
from tensorpost.buffers.access import ByteReader, MemoryReader
from tensorpost.buffers.body import CHUNK_SIZE, JoinedBody, chunk_digests, default_chunk_size
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.cursor import copy_to, memory_at, new_bytes
from tensorpost.buffers.digests import BLAKE3, DIGEST_SIZES, MAC_SIZE, XXH3, digest
from tensorpost.buffers.memory import SMALL, Bytes, prefer_huge_pages, scratch
from tensorpost.engine.writing.flatten import Flattened
from tensorpost.engine.writing.forwarding import Forward
from tensorpost.engine.writing.shrink import Stored
from tensorpost.errors import EncodeError, show_path
from tensorpost.wire.header import HEADER_SIZE, pack_head
from tensorpost.wire.paths import first_paths
from tensorpost.wire.table import REF_SIZE, BodyInfo, Entry, Table, pack_table

_LARGEST_FRAME = 1 << 30  # many sockets and queues take no more in one call
_NEVER_PACKED = b"\xc1"  # neither msgpack nor UTF-8 uses this byte
_TILED_CHUNK_SIZE = 64 << 10  # a receiver downloads whole chunks, and wants only some tiles
ALIGNED_FROM = 4 * SMALL  # an array of this size lies where `copy=False` can view it


def new_ref() -> str:
    return os.urandom(REF_SIZE).hex()


class Layout:
    """The table of a message, and what each body is made of.

    Only the bodies' digests are still to come. They are taken as each body is first read. The
    methods are for containers, and forward to functions that compiled modules call directly.
    """

    __slots__ = ("flat", "key", "offers", "parts", "table")

    def __init__(
        self, flat: Flattened, table: Table, parts: list[list[ByteReader]], key: bytes | None
    ) -> None:
        self.flat: Final = flat
        self.table: Final = table
        self.parts: Final = parts
        self.key: Final = key
        self.offers: dict[str, Buffer] | None = None  # the bodies that go to the provider

    def head(self) -> bytes:
        """Return all that comes before the attached body, with the digests that the table has."""
        return head_of(self)

    def body(self, position: int) -> JoinedBody:
        """Read a body once, put its digests in the table, and return it."""
        return take_digests(self, position)

    def to_bytes(self) -> bytes:
        """Return the whole message."""
        return message_of(self)

    def pieces(self, whole_arrays: bool = False, snapshot: bool = False) -> Iterator[Bytes]:
        """Yield the message in order, cut at chunk borders unless `whole_arrays`."""
        return to_pieces(self, whole_arrays, snapshot)

    def located(self, error: UnreadableError) -> EncodeError:
        """Return the error of a leaf that could not be read, with the leaf's path."""
        return located(self.flat, error)


def lay_out(
    flat: Flattened,
    groups: Sequence[tuple[str | None, Sequence[int]]],
    stored: Mapping[int, Stored],
    chunk_size: int | None,
    key: bytes | None,
    forwards: Sequence[Forward] = (),
) -> Layout:
    """Each group is a body's reference, and the indices of its leaves in order."""
    unplaced: Any = None
    table = Table(flat.types, [], [unplaced] * len(flat.leaves))
    bodies: list[list[ByteReader]] = []
    for ref, indices in groups:
        offset = 0
        parts: list[ByteReader] = []
        for index in indices:
            leaf = flat.leaves[index]
            part, encoding = stored[index] if stored and index in stored else (leaf, None)
            table.entries[index] = Entry(leaf.spec, len(bodies), offset, part.size, encoding)
            parts.append(part)
            offset += part.size
        size = chunk_size or default_chunk_size(
            offset, _TILED_CHUNK_SIZE if flat.tile_order else None
        )
        table.bodies.append(BodyInfo(ref, offset, size, XXH3 if key is None else BLAKE3, b""))
        bodies.append(parts)
    for index, view in flat.views.items():
        if table.entries[index] is None:  # a group may also hold it, as an ordinary array
            body = table.entries[view.parent].body
            table.entries[index] = Entry(flat.leaves[index].spec, body, 0, 0, None, view)
    for forward in forwards:
        body, sent = len(table.bodies), forward.info
        for index, entry in forward.entries.items():
            table.entries[index] = Entry(entry.spec, body, entry.offset, entry.size, entry.encoding)
        table.bodies.append(
            BodyInfo(new_ref(), sent.size, sent.chunk_size, sent.algorithm, sent.digests)
        )
    return Layout(flat, table, bodies, key)


def take_digests(layout: Layout, position: int, copy: memoryview | None = None) -> JoinedBody:
    """Read one body, for its digests and perhaps for a copy, and return it."""
    info, body = layout.table.bodies[position], JoinedBody(layout.parts[position])
    try:
        info.digests = chunk_digests(body, info.chunk_size, info.algorithm, copy)
    except UnreadableError as error:
        raise located(layout.flat, error) from error.__cause__
    return body


def referenced_body(layout: Layout, position: int, snapshot: bool) -> Buffer:
    copy = scratch(layout.table.bodies[position].size) if snapshot else None
    body = take_digests(layout, position, copy)
    return body if copy is None else JoinedBody([MemoryReader(copy)])


def located(flat: Flattened, error: UnreadableError) -> EncodeError:
    paths = first_paths(flat.outline())
    path = next((paths[i] for i, leaf in enumerate(flat.leaves) if leaf is error.leaf), ())
    return EncodeError(f"cannot encode {show_path(path)}: {error}")


def head_of(layout: Layout) -> bytes:
    """Return all that comes before the attached body."""
    return pack_head(_packed_table(layout), layout.flat.tree, layout.key, layout.flat.version)


def _packed_table(layout: Layout) -> bytes:
    is_aligned = layout.table.attached_size() >= ALIGNED_FROM
    return pack_table(layout.table, _rest_of_head(layout) if is_aligned else None)


def _rest_of_head(layout: Layout) -> int:
    return HEADER_SIZE + len(layout.flat.tree) + (0 if layout.key is None else MAC_SIZE)


def message_of(layout: Layout) -> bytes:
    """Return the whole message. Its digests are those of the copy, even if an array changes."""
    if not layout.table.attached_size():
        return head_of(layout)
    info, flat = layout.table.bodies[0], layout.flat
    # The table is packed once, with a stand-in for the digests that no other part of it can hold.
    chunks = -(-info.size // info.chunk_size)
    stand_in = info.digests = _NEVER_PACKED * (chunks * DIGEST_SIZES[info.algorithm])
    table = _packed_table(layout)
    head_size = len(table) + _rest_of_head(layout)
    message, address = new_bytes(head_size + info.size)
    body = memory_at(address + head_size, info.size)
    if chunks == 1 and info.size <= CHUNK_SIZE:
        _copy_parts(layout.parts[0], address + head_size)
        info.digests = digest(body, info.algorithm)
    else:
        prefer_huge_pages(address, len(message))
        take_digests(layout, 0, body)
    head = pack_head(table.replace(stand_in, info.digests, 1), flat.tree, layout.key, flat.version)
    copy_to(address, head, 0, head_size)
    return message


def _copy_parts(parts: list[ByteReader], address: int) -> None:
    for part in parts:
        part.copy_all(address)
        address += part.size


def to_pieces(
    layout: Layout, whole_arrays: bool = False, snapshot: bool = False
) -> Iterator[Bytes]:
    """Yield the message in order, cut at chunk borders unless `whole_arrays`.

    The attached body is read twice, since its digests come first. A `snapshot` is one copy,
    and so is a small message.
    """
    if snapshot or layout.table.attached_size() < SMALL:
        yield message_of(layout)
        return
    body = take_digests(layout, 0)
    yield head_of(layout)
    step = _LARGEST_FRAME if whole_arrays else layout.table.bodies[0].chunk_size
    for start in range(0, body.size, step):
        yield from body.views(start, min(start + step, body.size), step)
