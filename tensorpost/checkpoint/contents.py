"""The contents of a checkpoint: which array goes in which file, and the bytes of each file.

A header holds the digests of the data after it. Its length does not depend on their values, so it
is first written with zeros for them, and again once the data has gone by.
"""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice, pairwise

from tensorpost.arrays.leaves import UnreadableError
from tensorpost.buffers.access import ByteReader, MemoryReader
from tensorpost.buffers.body import CHUNK_SIZE, JoinedBody
from tensorpost.buffers.digests import DIGEST_SIZES, XXH3, new_hasher
from tensorpost.buffers.memory import copy_into, scratch
from tensorpost.buffers.threads import map_threads
from tensorpost.checkpoint.naming import body_ref, tensor_names
from tensorpost.checkpoint.safetensors_header import MESSAGE, TENSOR_DIGESTS, pack_header
from tensorpost.engine.writing import layout as layouts
from tensorpost.engine.writing.flatten import Flattened
from tensorpost.errors import EncodeError
from tensorpost.wire.encodings import C_ORDER, Encoding
from tensorpost.wire.specs import ArraySpec
from tensorpost.wire.table import BodyInfo, blank_digests

_SAMPLED_ARRAYS = 16
_SAMPLED_SIZE = 8 << 10


def changed() -> EncodeError:
    return EncodeError(
        "an array changed while it was being saved; pause training, or use save_in_background"
    )


@dataclass
class ShardContents:
    """The tensors of one file, in the order in which they lie there."""

    specs: dict[str, ArraySpec]
    parts: list[ByteReader]
    body: BodyInfo
    tensor_digests: bytes

    def read(self) -> Iterator[memoryview]:
        """Yield the data in one reused buffer, and set the digests at its end.

        The copy is what gets hashed, so the file matches its digests even if an array changes.
        """
        body, buffer = self.body, scratch(min(CHUNK_SIZE, self.body.size))
        chunk_digests, tensor_digests = [], []
        chunk, done, filled = new_hasher(body.algorithm), 0, 0
        for part in self.parts:
            tensor, offset = new_hasher(XXH3), 0
            while offset < part.size:
                left_in_chunk = min(body.chunk_size - done % body.chunk_size, body.size - done)
                n = min(part.size - offset, len(buffer) - filled, left_in_chunk)
                copy_into(buffer, filled, part.view(offset, n))
                tensor.update(buffer[filled : filled + n])
                offset, filled, done = offset + n, filled + n, done + n
                if filled == len(buffer) or n == left_in_chunk:
                    chunk.update(buffer[:filled])
                    yield buffer[:filled]
                    filled = 0
                if n == left_in_chunk:
                    chunk_digests.append(chunk.digest())
                    chunk = new_hasher(body.algorithm)
            tensor_digests.append(tensor.digest())
        body.digests, self.tensor_digests = b"".join(chunk_digests), b"".join(tensor_digests)


@dataclass
class Contents:
    """A value, laid out as the files of a checkpoint. No array has been read yet."""

    shards: list[ShardContents]
    metadata: dict[str, str]
    pack_message: Callable[[], bytes]  # with the digests that the shards have by then
    explain: Callable[[UnreadableError], EncodeError]

    @property
    def size(self) -> int:
        return sum(shard.body.size for shard in self.shards)

    def message(self) -> str:
        return base64.b64encode(self.pack_message()).decode()

    def header(self, shard: ShardContents) -> bytes:
        """A single file holds the message itself. With shards, their index does."""
        added = {MESSAGE: self.message()} if len(self.shards) == 1 else {}
        added[TENSOR_DIGESTS] = base64.b64encode(shard.tensor_digests).decode()
        return pack_header(shard.specs, self.metadata | added)

    def sample(self) -> list[bytes]:
        """A few small arrays. Biases and step counts change with every step of training."""
        parts = (part for shard in self.shards for part in shard.parts)
        small = islice((p for p in parts if 0 < p.size <= _SAMPLED_SIZE), _SAMPLED_ARRAYS)
        return [bytes(part.view(0, part.size)) for part in small]

    def move_to(self, memory: memoryview) -> None:
        """Copy the arrays into `memory`, and read them from there from now on."""
        parts = [part for shard in self.shards for part in shard.parts]
        whole = JoinedBody(parts)

        def copy_from(start: int) -> None:
            for piece in whole.views(start, min(start + 4 * CHUNK_SIZE, whole.size)):
                copy_into(memory, start, piece)
                start += len(piece)

        with self.reading():
            map_threads(copy_from, range(0, whole.size, 4 * CHUNK_SIZE), whole.size)
        bounds = pairwise(accumulate((part.size for part in parts), initial=0))
        for shard in self.shards:
            shard.parts = [MemoryReader(memory[a:b]) for a, b in islice(bounds, len(shard.parts))]

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Say where in the value an unreadable array is."""
        try:
            yield
        except UnreadableError as error:
            raise self.explain(error) from error.__cause__


def lay_out(
    flat: Flattened, max_shard_size: int | None, metadata: dict[str, str], key: bytes | None
) -> Contents:
    names, leaves = tensor_names(flat), flat.leaves
    groups = _partition([leaf.size for leaf in leaves], max_shard_size)
    for indices in groups:
        # Wide dtypes go first, so that every tensor is aligned without a hole.
        indices.sort(key=lambda i: -min(16, leaves[i].spec.itemsize & -leaves[i].spec.itemsize))
    stored = {  # safetensors knows C order only
        index: (leaf.in_order(None), Encoding(C_ORDER))
        for index, leaf in enumerate(leaves)
        if leaf.spec.order is not None
    }
    bodies = [(body_ref(number), indices) for number, indices in enumerate(groups)]
    layout, shards = layouts.lay_out(flat, bodies, stored, None, key), []
    new_hasher(layout.table.bodies[0].algorithm)  # its library loads now, not on a saving thread
    for indices, body, parts in zip(groups, layout.table.bodies, layout.parts, strict=True):
        body.digests = blank_digests(body.size, body.chunk_size, body.algorithm)
        specs = {names[index]: leaves[index].spec for index in indices}
        shards.append(ShardContents(specs, parts, body, bytes(len(parts) * DIGEST_SIZES[XXH3])))
    head, explain = partial(layouts.head_of, layout), partial(layouts.located, flat)
    return Contents(shards, {"format": "pt", **metadata}, head, explain)


def _partition(sizes: list[int], limit: int | None) -> list[list[int]]:
    """The indices of each shard's arrays. An array over the limit gets a shard of its own."""
    shards: list[list[int]] = [[]]
    filled = 0
    for index, size in enumerate(sizes):
        if limit is not None and filled and filled + size > limit:
            shards.append([])
            filled = 0
        shards[-1].append(index)
        filled += size
    return shards
