"""Private copies of single entries, and the checksums by which an array's version is known."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tensorpost.arrays.fingerprints import device_fingerprint, on_device
from tensorpost.arrays.leaves import Leaf
from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.digests import digest
from tensorpost.buffers.memory import Bytes, scratch
from tensorpost.buffers.threads import map_threads
from tensorpost.engine.writing.hashing import hash_blocks
from tensorpost.wire.encodings import block_size_for, blocks_of
from tensorpost.wire.specs import ArraySpec, Order, make_spec

Ordered = tuple[Leaf, Order]  # an array, and the order of axes in which its bytes are taken


class Copy(Leaf):
    """An entry's bytes on the host, in the order of its spec. By default the memory is new."""

    __slots__ = ("memory",)

    def __init__(
        self, spec: ArraySpec, key: Hashable = None, memory: memoryview | None = None
    ) -> None:
        self.spec, self.size, self.key, self.flags, self.value = spec, spec.nbytes, key, 0, None
        self.memory = scratch(spec.nbytes) if memory is None else memory

    @classmethod
    def of_view(cls) -> Copy:
        """Return what stands for a view, which has no bytes of its own and follows its parent."""
        return cls(make_spec("bytes", "uint8", (0,)))

    def view(self, offset: int, n: int) -> Bytes:
        return self.memory[offset : offset + n]

    def writer(self, order: Order) -> ByteWriter:
        return ByteWriter(None, self.memory)


def checksums_of(arrays: Sequence[Ordered], *, on_devices: bool = True) -> list[bytes]:
    """Return each array's xxh3 sum, or its fingerprint if it lies on a device."""
    staged = [on_device(*array) if on_devices else None for array in arrays]
    readers = [a[0].in_order(a[1]) for a, found in zip(arrays, staged, strict=True) if not found]
    sums = iter(hash_blocks(readers, digest))
    return [device_fingerprint(found) if found else next(sums) for found in staged]


def copy_all(pairs: Sequence[tuple[Leaf, Leaf, Order]]) -> None:
    """Copy each source to its target, within their device if both lie on one."""
    blocks, writers = [], []
    for source, target, order in pairs:
        origin, destination = on_device(source, order), on_device(target, order)
        if origin and destination and destination.copy_from(origin):
            continue
        reader, writer = source.in_order(order), target.writer(order)
        writers.append(writer)
        spans = blocks_of(source.size, block_size_for(source.spec))
        blocks += [(reader, writer, offset, size) for offset, size in spans]
    try:
        nbytes = sum(block[3] for block in blocks)
        map_threads(lambda b: b[1].write(b[2], b[0].view(b[2], b[3])), blocks, nbytes)
    finally:
        for writer in writers:
            writer.finish()
