"""Storing a rank's part of each version: as a delta, in full, or both."""

from __future__ import annotations

import random
from collections.abc import Hashable, Sequence

from tensorpost.arrays.leaves import Leaf, UnreadableError
from tensorpost.buffers.access import ByteReader, MemoryReader
from tensorpost.buffers.body import JoinedBody
from tensorpost.buffers.digests import digest
from tensorpost.engine import (
    DEFAULT_DECODE,
    NO_BASE,
    Chains,
    Copy,
    EncodeConfig,
    File,
    Flattened,
    Follower,
    KnownBases,
    Layout,
    Link,
    WriteContainer,
    head_algorithm,
    outline_of,
    read_flat,
    write,
)
from tensorpost.errors import CorruptError, ExpiredError
from tensorpost.transfer.download import QUIET
from tensorpost.transfer.log import log
from tensorpost.transfer.memory import MemoryProvider
from tensorpost.transfer.provider import offer_all
from tensorpost.versions.index import Index, Part
from tensorpost.versions.places import Topic
from tensorpost.versions.snapshots import Checksums, fill, first_reading, keys_of, stored_leaves
from tensorpost.wire.message import open_message

_WORTHLESS = 0.9  # a delta of this share of the full size is not stored
_READINGS = 3
_PROBED = 8  # the most deltas of a chain that one publish looks at
_sampler = random.SystemRandom()  # it leaves the program's seeded generator alone


class _Unstored(WriteContainer[Layout]):
    """Gives the layout back, since what is worth storing is known only once it is laid out."""

    def store(self, layout: Layout) -> Layout:
        return layout


class PartWriter:
    """Holds one copy of the last part, as the base of the next delta."""

    def __init__(self, topic: Topic, full_every: int) -> None:
        self._topic, self._full_every = topic, full_every
        self._copies: dict[Hashable, tuple[int, Copy]] = {}  # with their positions, by `keys_of`
        self._link: Link | None = None  # of the part that the copies hold
        self._stamps: dict[File, object] = {}
        self.found_tree: bytes | None = None  # of a last part that had to be read back

    def forget(self) -> None:
        self._copies, self._link, self.found_tree = {}, None, None

    def catch_up(self, index: Index) -> None:
        """Read the last part back, unless the copies hold it. A damaged one is given up."""
        last = index.last
        if last is not None and self._link is not None and last.link.sums == self._link.sums:
            return
        self.forget()
        if last is None:
            return
        self._stamps = {file: self._topic.indexes.stamp(file.name) for file in _needed(index, last)}
        follower = Follower(self._topic.place, self._topic.key, self._topic.limits)
        try:
            stored = Chains(follower, [index.chain(last.position)], QUIET)
            copies = stored.copies(QUIET)
            keys = keys_of(outline_of(stored), copies)
        except (CorruptError, ExpiredError) as error:
            log().warning("%s starts again from a full copy: %s", self._topic, error)
            return
        self._copies, self._link = dict(zip(keys, enumerate(copies), strict=True)), last.link
        self.found_tree = bytes(stored.messages()[0].tree)

    def store(self, index: Index, flat: Flattened, config: EncodeConfig) -> Link:
        """Store the files of the part that follows the last one of this index."""
        leaves = stored_leaves(flat, config)
        keys, old = keys_of(flat.outline(), leaves), self._copies
        self.forget()  # the copies are about to change
        bases = [old.pop(key, None) for key in keys]
        old.clear()  # before new copies are made
        copies = [
            Copy(leaf.spec) if base is None else base[1]
            for leaf, base in zip(leaves, bases, strict=True)
        ]
        for copy, leaf in zip(copies, leaves, strict=True):
            copy.key = leaf.key  # by which like tiles are laid side by side
        known = KnownBases((at, b[1]) for at, b in enumerate(bases) if b and b[1].spec.is_array)
        # Workers of a quantized topic hold other bits than the trainer, so no delta would fit them.
        has_base = any(bases) and config.quantize is None
        layout, checksums = _snapshot(flat, leaves, copies, known if has_base else None, config)
        delta_name, full_name = index.next_names()
        delta = full = None
        if layout is not None:
            delta = self._store(delta_name, layout)
        if delta is None or self._needs_full(index, delta, _size_of(flat, leaves)):
            steady = [c if c.size else leaf for c, leaf in zip(copies, flat.leaves, strict=True)]
            layout = write(flat.with_leaves(steady), config, _Unstored())
            if config.quantize is None:
                full = self._store(full_name, layout)
            else:
                data = layout.to_bytes()
                checksums = fill(copies, read_flat(open_message(data), DEFAULT_DECODE).leaves)
                full = self._offer(full_name, data[: open_message(data).head_size], [data])
        positions = [NO_BASE if base is None else base[0] for base in bases]
        moved = positions if delta and positions != list(range(len(positions))) else None
        self._link = Link(
            b"".join(checksums.sums), b"".join(checksums.fingerprints), full, delta, moved
        )
        self._copies = dict(zip(keys, enumerate(copies), strict=True))
        return self._link

    def _needs_full(self, index: Index, delta: File, nbytes: int) -> bool:
        """A new worker takes a full copy and all deltas since, so those must be few and whole."""
        assert index.last is not None
        *deltas, full = needed = _needed(index, index.last)
        self._stamps = {file: self._stamps.get(file) for file in (delta, *needed)}
        if len(needed) >= self._full_every or 2 * sum(f.size for f in (delta, *deltas)) > nbytes:
            return True
        probed = [full, *deltas[:1], *_sampler.sample(deltas[1:], min(len(deltas[1:]), _PROBED))]
        for file in probed:
            stamp = self._topic.indexes.stamp(file.name)
            if stamp is None or stamp != self._stamps[file]:
                log().warning("%s has lost or changed a file, and gets a full copy", self._topic)
                return True
        return False

    def _store(self, name: str, layout: Layout) -> File:
        if isinstance(self._topic.place, MemoryProvider):  # it keeps what it is given, uncopied
            data = layout.to_bytes()
            return self._offer(name, data[: open_message(data).head_size], [data])
        body = layout.parts[0] if layout.table.bodies and layout.body(0) else []
        head = layout.head()
        return self._offer(name, head, [head, *body])

    def _offer(self, name: str, head: bytes, parts: Sequence[bytes | ByteReader]) -> File:
        body = JoinedBody([MemoryReader(p) if isinstance(p, bytes) else p for p in parts])
        offer_all(self._topic.place, {name: body}, None)
        file = File(name, body.size, len(head), digest(head, head_algorithm(self._topic.key)))
        self._stamps[file] = self._topic.indexes.stamp(name)
        return file


def _snapshot(
    flat: Flattened,
    leaves: Sequence[Leaf],
    copies: Sequence[Copy],
    bases: KnownBases | None,
    config: EncodeConfig,
) -> tuple[Layout | None, Checksums]:
    """Fill the copies with the value. Return its delta from what they held, if that is worth it.

    If an array changes meanwhile, the delta is given up, and the value is read until it is steady.
    """
    # A compressed entry has no checksum of its own, so the first reading must come before it.
    earlier = first_reading(leaves) if config.compress or bases is None else None
    layout = None if bases is None else write(flat, config.replace(base=bases), _Unstored())
    if layout is not None:
        earlier = earlier or first_reading(leaves, layout.table.entries)
        # An entry that is stored as it is has not been read yet, and is read from its copy.
        copy_of = {id(leaf): copy for leaf, copy in zip(leaves, copies, strict=True)}
        for parts in layout.parts:
            parts[:] = [copy_of.get(id(part), part) for part in parts]
        if layout.table.attached_size() >= _WORTHLESS * _size_of(flat, leaves):
            layout = None
    for _ in range(_READINGS):
        checksums = fill(copies, leaves)
        unsteady = checksums.first_unlike(earlier or ())
        if unsteady is None:
            return layout, checksums
        layout, earlier = None, checksums.sums
    assert unsteady is not None
    raise UnreadableError(
        flat.leaves[unsteady],
        "it kept changing while it was read, so nothing was stored; publish between two steps",
    )


def _size_of(flat: Flattened, leaves: Sequence[Leaf]) -> int:
    return len(flat.tree) + sum(leaf.size for leaf in leaves)


def _needed(index: Index, part: Part) -> list[File]:
    """Return the files that a new worker reads for a part: its deltas, and last a full copy."""
    files: list[File] = []
    for link in index.chain(part.position):
        if link.full is not None:
            return [*files, link.full]
        assert link.delta is not None
        files.append(link.delta)
    raise AssertionError("a readable part has a full copy")
