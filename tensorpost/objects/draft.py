"""A message in the making: which leaf goes in which body, and the bytes that result."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

from tensorpost.arrays.leaves import UnreadableError
from tensorpost.buffers.access import ByteReader, MemoryReader
from tensorpost.buffers.body import JoinedBody, chunk_digests, default_chunk_size
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.digests import BLAKE3, XXH3, digest
from tensorpost.buffers.memory import SMALL, Bytes, copy_into, scratch, unfilled
from tensorpost.errors import EncodeError
from tensorpost.objects.flatten import Flattener
from tensorpost.objects.forwarding import Forward
from tensorpost.objects.shrink import Stored
from tensorpost.wire.header import pack_head
from tensorpost.wire.outline import EntryNode
from tensorpost.wire.table import REF_SIZE, BodyInfo, Entry, Table, blank_digests, pack_table

_LARGEST_FRAME = 1 << 30  # many sockets and queues take no more in one call
_JOINED = 8 * SMALL  # an attached body up to this size is joined first, and copied twice


def new_ref() -> str:
    return os.urandom(REF_SIZE).hex()


class Draft:
    __slots__ = (
        "_algorithm",
        "_attached",
        "_chunk_size",
        "flat",
        "key",
        "offers",
        "stored",
        "table",
    )

    def __init__(self, flat: Flattener, chunk_size: int | None, key: bytes | None) -> None:
        self.flat, self.key = flat, key
        self.stored: dict[int, Stored] = {}
        self.offers: dict[str, Buffer] = {}
        unplaced: Any = None
        self.table = Table(tuple(flat.types), [], [unplaced] * len(flat.leaves))
        self._chunk_size = chunk_size
        self._algorithm = XXH3 if key is None else BLAKE3
        self._attached: list[ByteReader] = []

    def stored_size(self, index: int) -> int:
        return self.stored[index][0].size if index in self.stored else self.flat.leaves[index].size

    def add_body(
        self, ref: str | None, indices: Sequence[int]
    ) -> tuple[BodyInfo, list[ByteReader]]:
        """Put these leaves, in this order, in a new body whose digests are still to be taken."""
        leaves, stored, entries = self.flat.leaves, self.stored, self.table.entries
        body, offset, parts = len(self.table.bodies), 0, []
        for index in indices:
            leaf = leaves[index]
            part, encoding = stored.get(index) or (leaf, None)
            entries[index] = Entry(leaf.spec, body, offset, part.size, encoding)
            parts.append(part)
            offset += part.size
        chunk_size = self._chunk_size or default_chunk_size(offset)
        info = BodyInfo(ref, offset, chunk_size, self._algorithm, b"")
        self.table.bodies.append(info)
        return info, parts

    def attach(self, indices: Sequence[int]) -> None:
        """This comes before any other body."""
        if indices:
            self._attached = self.add_body(None, indices)[1]

    def refer(self, indices: Sequence[int], snapshot: bool) -> None:
        ref = new_ref()
        info, parts = self.add_body(ref, indices)
        body = JoinedBody(parts)
        copy = scratch(body.size) if snapshot else None
        self.take_digests(info, body, copy)
        self.offers[ref] = body if copy is None else JoinedBody([MemoryReader(copy)])

    def forward(self, forward: Forward) -> None:
        info, body, entries = forward
        info.ref = ref = new_ref()
        for index, entry in entries.items():
            entry.body = len(self.table.bodies)
            self.table.entries[index] = entry
        self.table.bodies.append(info)
        self.offers[ref] = body

    def take_digests(
        self, info: BodyInfo, body: JoinedBody, copy_to: memoryview | None = None
    ) -> None:
        try:
            info.digests = chunk_digests(body, info.chunk_size, info.algorithm, copy_to)
        except UnreadableError as error:
            raise self.located(error) from error.__cause__

    def located(self, error: UnreadableError) -> EncodeError:
        leaves = self.flat.leaves
        where = self.flat.outline().where(
            lambda n: type(n) is EntryNode and leaves[n.index] is error.leaf
        )
        return EncodeError(f"cannot encode {where}: {error}")

    def head(self) -> bytes:
        return pack_head(pack_table(self.table), self.flat.tree, self.key)

    def to_bytes(self) -> bytes:
        if not self._attached:
            return self.head()
        info = self.table.bodies[0]
        if 0 < info.size <= _JOINED and info.size <= info.chunk_size:
            try:
                data = b"".join([part.view(0, part.size) for part in self._attached])
            except UnreadableError as error:
                raise self.located(error) from error.__cause__
            info.digests = digest(data, info.algorithm)
            return self.head() + data
        info.digests = blank_digests(info.size, info.chunk_size, info.algorithm)
        head_size = len(self.head())
        message, memory = unfilled(bytes, head_size + info.size)
        self.take_digests(info, JoinedBody(self._attached), memory[head_size:])
        copy_into(memory, 0, self.head())
        return message  # type: ignore[no-any-return]

    def pieces(self, whole_arrays: bool = False, snapshot: bool = False) -> Iterator[Bytes]:
        """The message in order, cut at chunk borders unless `whole_arrays`.

        The attached body is read twice, since its digests come first. A `snapshot` is one copy.
        """
        if snapshot:
            yield self.to_bytes()
            return
        body = JoinedBody(self._attached)
        if self._attached:
            self.take_digests(self.table.bodies[0], body)
        yield self.head()
        step = _LARGEST_FRAME if whole_arrays or not body.size else self.table.bodies[0].chunk_size
        for start in range(0, body.size, step):
            yield from body.views(start, min(start + step, body.size), step)
