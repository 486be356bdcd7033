"""The contents of a checkpoint: which array goes in which file, and the bytes of each file.

A header holds the digests of the data after it. Its length does not depend on their values, so it
can be written with zeros for them first, and again once the data has gone by.
"""

from __future__ import annotations

import base64
import contextlib
import io
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, pairwise
from typing import IO

from xxhash import xxh3_64_digest

from tensorpost.arrays.casting import CastLeaf
from tensorpost.arrays.deferred import ProducedLeaf
from tensorpost.arrays.leaves import Leaf, UnreadableError
from tensorpost.buffers.access import ByteReader, MemoryReader
from tensorpost.buffers.body import CHUNK_SIZE, JoinedBody
from tensorpost.buffers.digests import DIGEST_SIZES, XXH3, new_hasher
from tensorpost.buffers.memory import SMALL, Bytes, copy_into, scratch
from tensorpost.buffers.threads import map_threads
from tensorpost.checkpoint.naming import body_ref, tensor_names
from tensorpost.checkpoint.options import SaveConfig
from tensorpost.checkpoint.safetensors_header import MESSAGE, TENSOR_DIGESTS, HeaderWriter
from tensorpost.engine import Bodies, Flattened, Layout, WriteContainer
from tensorpost.wire.table import BodyInfo, Entry, blank_digests


def source_of(leaf: Leaf) -> Leaf:
    """Return the leaf of the array as it is before `dtype=`."""
    return leaf.source if isinstance(leaf, CastLeaf) else leaf


def _produced(leaves: list[Leaf]) -> dict[int, ProducedLeaf]:
    """Return the sources that are produced on demand, by their positions."""
    if not any(issubclass(kind, CastLeaf | ProducedLeaf) for kind in set(map(type, leaves))):
        return {}
    sources = enumerate(map(source_of, leaves))
    return {at: source for at, source in sources if isinstance(source, ProducedLeaf)}


class ShardContents:
    """The tensors of one file. Its lists all have the order in which the tensors lie there.

    A shard here is one file of a checkpoint, and not a `Shard`, which is a rank's part of an array.
    """

    def __init__(
        self, names: list[str], leaves: list[Leaf], parts: list[ByteReader], body: BodyInfo
    ) -> None:
        self.names, self.leaves, self.parts, self.body = names, leaves, parts, body
        self.digests = [bytes(DIGEST_SIZES[XXH3])] * len(parts)
        body.digests = blank_digests(body.size, body.chunk_size, body.algorithm)
        self.produced = _produced(leaves)  # the Deferreds and Lazys, which are read only once
        self._header = HeaderWriter(names, [leaf.spec for leaf in leaves])

    def header(self, metadata: dict[str, str]) -> bytes:
        digests = b"".join([self.digests[position] for position in self._header.order])
        return self._header.pack({**metadata, TENSOR_DIGESTS: base64.b64encode(digests).decode()})

    def read(self) -> Iterator[memoryview]:
        """Yield the data in one reused buffer, and set the digests at its end."""
        body, digests, done = self.body, [], 0
        chunk = new_hasher(body.algorithm)
        for piece in self._copies():
            chunk.update(piece)
            done += len(piece)
            if done % body.chunk_size == 0 or done == body.size:
                digests.append(chunk.digest())
                chunk = new_hasher(body.algorithm)
            yield piece
        body.digests = b"".join(digests)

    def _copies(self) -> Iterator[memoryview]:
        """The copy is what gets hashed, so the file matches its digests even if an array changes.

        A chunk is a power of two in size, so no piece crosses the border of one.
        """
        room = min(CHUNK_SIZE, self.body.chunk_size, self.body.size)
        buffer, filled, digests = scratch(room), 0, []
        for position, part in enumerate(self.parts):
            size, is_produced = part.size, position in self.produced
            if is_produced:
                self._produce(position)
            if size < SMALL and filled + size < room:
                place = buffer[filled : filled + size]
                place[:] = part.view(0, size)
                digests.append(xxh3_64_digest(place))
                filled += size
            else:
                tensor, offset = new_hasher(XXH3), 0
                while n := min(size - offset, room - filled):
                    copy_into(buffer, filled, part.view(offset, n))
                    tensor.update(buffer[filled : filled + n])
                    offset, filled = offset + n, filled + n
                    if filled == room:
                        yield buffer
                        filled = 0
                digests.append(tensor.digest())
            if is_produced:
                self.produced[position].release()
        if filled:
            yield buffer[:filled]
        self.digests = digests

    def _produce(self, position: int) -> None:
        try:
            self.produced[position].produced()
        except UnreadableError as error:
            error.leaf = self.leaves[position]  # which has a path, also if it is a cast
            raise

    def spool(self, file: IO[bytes]) -> None:
        """Move the Deferreds and Lazys to the end of `file`, where they can be read twice."""
        for position, source in self.produced.items():
            self._produce(position)
            start, part = file.seek(0, io.SEEK_END), self.parts[position]
            file.writelines(JoinedBody([part]).views(0, part.size))
            source.release()
            self.parts[position] = _Spooled(file, start, part.size)
        self.produced = {}

    def produce_all(self) -> None:
        for position in self.produced:
            self._produce(position)


class _Spooled(ByteReader):
    __slots__ = ("_file", "_start")

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self.size = file, start, size

    def view(self, offset: int, n: int) -> Bytes:
        self._file.seek(self._start + offset)
        return self._file.read(n)


class Contents:
    """A value, laid out as the files of a checkpoint. No array has been read yet."""

    def __init__(self, layout: Layout, bodies: Bodies, metadata: dict[str, str]) -> None:
        self.flat, self.metadata, self._layout = layout.flat, metadata, layout
        names, leaves = tensor_names(self.flat), self.flat.leaves
        self.shards = [
            ShardContents([names[i] for i in indices], [leaves[i] for i in indices], parts, body)
            for (_, indices), parts, body in zip(
                bodies, layout.parts, layout.table.bodies, strict=True
            )
        ]
        self.size = sum(shard.body.size for shard in self.shards)
        self.produced = [leaf for shard in self.shards for leaf in shard.produced.values()]
        self.is_snapshot = False  # whether the arrays are our own copies, which cannot change
        new_hasher(layout.table.bodies[0].algorithm)  # its library loads now, not on a thread

    def message(self) -> str:
        """Return the message's head as text, with the digests that the shards have by now."""
        return base64.b64encode(self._layout.head()).decode()

    def header(self, shard: ShardContents) -> bytes:
        """A single file holds the message itself. With shards, their index does."""
        added = {MESSAGE: self.message()} if len(self.shards) == 1 else {}
        return shard.header(self.metadata | added)

    def move_to(self, memory: memoryview) -> None:
        """Copy the arrays into `memory`, and read them from there from now on."""
        parts = [part for shard in self.shards for part in shard.parts]
        whole = JoinedBody(parts)

        def copy_from(start: int) -> None:
            for piece in whole.views(start, min(start + 4 * CHUNK_SIZE, whole.size)):
                copy_into(memory, start, piece)
                start += len(piece)

        with self.reading():
            for shard in self.shards:
                shard.produce_all()  # on the caller's thread, with its grad mode and its device
            map_threads(copy_from, range(0, whole.size, 4 * CHUNK_SIZE), whole.size)
        bounds = pairwise(accumulate((part.size for part in parts), initial=0))
        for shard in self.shards:
            shard.parts = [MemoryReader(memory[a:b]) for a, b in islice(bounds, len(shard.parts))]
            shard.produced = {}
        self.is_snapshot = True
        self.close()

    def close(self) -> None:
        """Tell the sources of the Lazys that they have been saved."""
        while self.produced:
            leaf = self.produced.pop()
            leaf.release()
            leaf.close()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Add its path to the error of an array that cannot be read."""
        try:
            yield
        except UnreadableError as error:
            raise self._layout.located(error) from error.__cause__


class InSafetensors(WriteContainer[Contents]):
    """Has the engine lay a value out as safetensors files, with one body for each file."""

    def __init__(self, config: SaveConfig) -> None:
        self._config = config
        self._bodies: Bodies = ()

    def bodies(self, flat: Flattened) -> Bodies:
        groups = _partition([leaf.size for leaf in flat.leaves], self._config.shard_limit)
        widths = [leaf.spec.itemsize for leaf in flat.leaves]
        # Wide dtypes go first, so that every tensor is aligned without a hole.
        alignments = {width: -min(16, width & -width) for width in set(widths)}
        for indices in groups if len(alignments) > 1 else ():
            indices.sort(key=lambda index: alignments[widths[index]])
        self._bodies = [(body_ref(number), indices) for number, indices in enumerate(groups)]
        return self._bodies

    def store(self, layout: Layout) -> Contents:
        """Return the files that are still to be written. It is `commit` that streams them out."""
        # A view's bytes stay in the body for other tools, and its entry points at its parent.
        entries = layout.table.entries
        for index, view in layout.flat.views.items():
            entries[index] = Entry(entries[index].spec, entries[view.parent].body, 0, 0, None, view)
        return Contents(layout, self._bodies, {"format": "pt", **(self._config.metadata or {})})


def _partition(sizes: Sequence[int], limit: int | None) -> list[list[int]]:
    """Return the indices of each shard's arrays. An array over the limit has a shard to itself."""
    shards: list[list[int]] = [[]]
    filled = 0
    for index, size in enumerate(sizes):
        if limit is not None and filled and filled + size > limit:
            shards.append([])
            filled = 0
        shards[-1].append(index)
        filled += size
    return shards
