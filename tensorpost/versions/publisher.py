"""`Publisher`: stores each version of a value as a delta, and now and then in full."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import Any

from tensorpost.arrays.leaves import UnreadableError
from tensorpost.buffers.access import MemoryReader
from tensorpost.buffers.body import JoinedBody
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.digests import digest
from tensorpost.encodings.planes import zstandard
from tensorpost.engine.reading.plan import Read, ReadPlan, run
from tensorpost.engine.writing.flatten import Flattened
from tensorpost.engine.writing.hashing import flatten_state
from tensorpost.engine.writing.layout import Layout, head_of, located, take_digests, to_bytes
from tensorpost.engine.writing.prepare import prepare_flat
from tensorpost.engine.writing.shrink import KnownBases
from tensorpost.errors import (
    CorruptError,
    ExpiredError,
    TransferError,
    UsageError,
    check_count,
    show_path,
)
from tensorpost.options import (
    DEFAULT_TIMEOUT,
    EncodeOptions,
    SendOptions,
    UnknownOptionError,
    Unpack,
    encode_options,
)
from tensorpost.transfer.download import QUIET
from tensorpost.transfer.log import log
from tensorpost.transfer.memory import MemoryProvider
from tensorpost.transfer.provider import offer_all
from tensorpost.versions.catching_up import Follower, Release
from tensorpost.versions.copies import Copy, fill, sums_of
from tensorpost.versions.index import NO_BASE, File, Index, Record, appeared, index_name
from tensorpost.versions.places import Location, Topic, open_place
from tensorpost.versions.stored import head_algorithm
from tensorpost.wire.boxes import whole
from tensorpost.wire.message import open_message
from tensorpost.wire.outline import read_outline
from tensorpost.wire.paths import arrays, first_paths
from tensorpost.wire.table import Entry

_WORTHLESS = 0.9  # a delta of this share of the full size is not stored


class Publisher:
    """Publishes the versions of a topic, for any number of `Subscriber`s.

    It keeps one copy of the last version on the CPU. A new one carries on from what is stored.

    Args:
        place: A `Server`, a `Connection`, a `Store`, or the URL or folder of one.
        topic: A name. It may have one publisher at a time, or one for each rank.
        keep: How many of the latest versions stay. A worker further behind takes a full copy.
        full_every: Store a full copy at least once in this many versions. By default, `keep`.
        rank: Which part of a sharded trainer this is, from 0.
        world_size: How many ranks publish. A version appears when all of them have.
        token: The server's token, if `place` is a URL.
        **options: Those of `encode`, without `provider`, `receivers` and `base`.

    Raises:
        DecodeError: The topic exists, and was published with another `key`.
        TransferError: The place cannot be read.

    Example:
        ```python
        publisher = tp.Publisher(tp.Store("versions"), "policy", keep=4)
        publisher.publish(model, version=step)
        ```
    """

    version: int | None
    """The last version that was published, perhaps before a restart. None if there is none."""

    def __init__(
        self,
        place: Location,
        topic: str,
        *,
        keep: int = 4,
        full_every: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        token: str | None = None,
        **options: Unpack[SendOptions],
    ) -> None:
        check_count("keep", keep, 1)
        self._keep, self._full_every = keep, keep if full_every is None else full_every
        check_count("full_every", self._full_every, 1)
        if (rank is None) != (world_size is None):
            raise UsageError("rank= and world_size= go together; pass both, or neither")
        self._takes_shards = world_size is not None
        self._rank, self._ranks = rank or 0, 1 if world_size is None else world_size
        check_count("world_size", self._ranks, 1)
        check_count("rank", self._rank, 0, self._ranks - 1)
        self._options = _checked(options)
        zstandard()  # missed now, not at the second version
        self._topic = Topic(open_place(place, token), topic, options.get("key"))
        self._lock = threading.Lock()
        self._written: Index | None = None  # None if a publish has failed since, or there was none
        self._copies: dict[Hashable, tuple[int, Copy]] = {}  # of the last version, by path and spec
        self._tree: bytes | None = None  # of a last version that an earlier publisher stored
        self._unremoved: list[str] = []  # retired files, for the next commit to try again
        index = self._read(self._rank)
        if index is not None and self._takes_shards:
            index = self._without_unfinished(index)
        self.version = _last(index)

    def publish(self, obj: Any, version: int | None = None, **options: Unpack[SendOptions]) -> int:
        """Store a version, whole or not at all. `obj` may change as soon as this returns.

        Args:
            obj: A torch module, or any value that `encode` takes. It may hold modules.
            version: A number above the last one. By default, the next, starting with 1.
            **options: Those of `encode`, in place of the publisher's. `key` cannot change.

        Returns:
            The version's number.

        Raises:
            ValueError: `version` is not above the last one.
            EncodeError: A part of `obj` cannot travel faithfully.
            TransferError: It could not be stored. The call may be made again.
        """
        checked = encode_options({**self._options, **_checked(options)})
        if checked["key"] != self._topic.key:
            raise UsageError("a topic has one key; give it to Publisher(), not to publish()")
        flat = flatten_state(obj, checked)
        with self._lock:
            index = self._read(self._rank)
            if index is None or index is not self._written:
                index = self._take_over(index)
            try:
                number = self._number(version)
                if not self._is_stored(index, number, flat):
                    self._publish(index, number, flat, checked)
            except UnreadableError as error:
                raise located(flat, error) from error.__cause__
            self.version, self._tree = number, None
            return number

    def clear(self) -> None:
        """Remove all that this rank has stored of the topic, and free the publisher's copy."""
        with self._lock:
            self._written, self._copies = None, {}
            if (index := self._read(self._rank)) is not None:
                self._sweep(index)
                index = self._commit(index, [])
                self._remove([*self._unremoved, index_name(index.topic, index.rank)])

    def _read(self, rank: int) -> Index | None:
        return self._topic.read(rank, DEFAULT_TIMEOUT)

    def _number(self, version: Any) -> int:
        if version is None and self._ranks > 1:
            raise UsageError("all ranks must give a version the same number; pass version=")
        if version is None:
            return 1 if self.version is None else self.version + 1
        if not isinstance(version, bool) and hasattr(version, "__index__"):
            version = operator.index(version)
        check_count("version", version, 0, 2**63 - 1)
        return int(version)

    def _is_stored(self, index: Index, version: int, flat: Flattened) -> bool:
        """Whether this repeats a publish that got through, though its caller was not told."""
        if self.version is None or version > self.version:
            return False
        is_like_last = version == _last(index) and flat.tree == self._tree
        if is_like_last and b"".join(sums_of(flat.leaves)) == index.records[version].sums:
            return True
        raise UsageError(
            f"{self._topic} is at version {self.version}, and a version never changes or goes "
            f"back; pass a version above publisher.version, not {version}, or use another topic"
        )

    def _publish(self, index: Index, version: int, flat: Flattened, options: EncodeOptions) -> None:
        outline = flat.outline()
        if not self._takes_shards:
            _refuse_shards(outline)
        keys = _keys(outline, flat.leaves)
        old, self._copies, self._written = dict(self._copies), {}, None
        bases = [old.pop(key, None) for key in keys]
        old.clear()
        copies = [
            Copy(leaf.spec) if base is None else base[1]
            for leaf, base in zip(flat.leaves, bases, strict=True)
        ]
        delta_name, full_name = index.next_names()
        chain, delta, full = index.chain(_last(index) or 0), None, None
        nbytes = len(flat.tree) + sum(leaf.size for leaf in flat.leaves)
        if options["quantize"] is not None:  # workers hold other bits, so no delta would fit them
            full = self._store_rounded(full_name, prepare_flat(flat, options)[0], copies)
        else:
            if chain and any(bases):
                known = KnownBases(
                    (i, b[1]) for i, b in enumerate(bases) if b and b[1].spec.is_array
                )
                layout = prepare_flat(flat, {**options, "base": known})[0]
                if layout.table.attached_size() < _WORTHLESS * nbytes:
                    delta = self._store(delta_name, layout)
            fill(copies, flat.leaves)
            # A new worker takes the last full copy and all deltas since, so those are kept short.
            since = [file.size for file in (delta, *(r.delta for r in chain[:-1])) if file]
            if delta is None or len(chain) >= self._full_every or 2 * sum(since) > nbytes:
                for copy, leaf in zip(copies, flat.leaves, strict=True):
                    copy.key = leaf.key  # by which like tiles are laid side by side
                full = self._store(full_name, prepare_flat(flat.with_leaves([*copies]), options)[0])
        positions = [NO_BASE if base is None else base[0] for base in bases]
        moved = positions if delta and positions != list(range(len(positions))) else None
        sums, base_version = b"".join(sums_of(copies)), chain[0].version if delta else None
        index = index.adding(Record(version, self._ranks, sums, full, delta, base_version, moved))
        self._written = self._commit(index, self._wanted(index))
        self._copies = dict(zip(keys, enumerate(copies), strict=True))

    def _commit(self, index: Index, versions: Iterable[int]) -> Index:
        """Replace the index by one with only these versions, and then remove the others."""
        index = index.keeping(versions, self._unremoved)
        self._topic.write(index)
        self._remove_retired(index)
        return index

    def _remove_retired(self, index: Index) -> None:
        self._unremoved = []
        for name in index.retired:
            try:
                self._remove([name])
            except TransferError as error:
                log().warning("an old file of %s was not removed: %s", self._topic, error)
                self._unremoved.append(name)

    def _store(self, name: str, layout: Layout) -> File:
        if isinstance(self._topic.place.bodies, MemoryProvider):  # it keeps what it is given
            return self._store_bytes(name, to_bytes(layout))
        if layout.table.bodies:
            take_digests(layout, 0)
        head = head_of(layout)
        parts = [MemoryReader(head), *(part for body in layout.parts for part in body)]
        return self._offer(name, head, JoinedBody(parts))

    def _store_bytes(self, name: str, data: bytes) -> File:
        head = data[: open_message(data).head_size]
        return self._offer(name, head, JoinedBody([MemoryReader(data)]))

    def _store_rounded(self, name: str, layout: Layout, copies: Sequence[Copy]) -> File:
        """Fill `copies` with what a worker will get."""
        data = to_bytes(layout)
        message = open_message(data)
        pairs = zip(message.table.entries, copies, strict=True)
        run([Read(message, entry, None, copy) for entry, copy in pairs], QUIET)
        return self._store_bytes(name, data)

    def _offer(self, name: str, head: bytes, whole_file: Buffer) -> File:
        offer_all(self._topic.place.bodies, {name: whole_file}, None)
        return File(name, whole_file.size, len(head), digest(head, head_algorithm(self._topic.key)))

    def _wanted(self, index: Index) -> list[int]:
        """The last versions. A rank that is ahead also keeps those around the newest to appear."""
        own = [version for version, record in index.records.items() if record.files()]
        newest = self._newest_to_appear(index)
        waiting = [version for version in own if version > newest]
        done = own[: len(own) - len(waiting)]
        return [*done[-self._keep :], *waiting[: self._keep], *waiting[-self._keep :]]

    def _newest_to_appear(self, own: Index) -> int:
        index_of = cache(lambda rank: own if rank == self._rank else self._read(rank))
        return next((record.version for record in appeared(index_of)), -1)

    def _without_unfinished(self, index: Index) -> Index:
        """A part from before a restart must not be joined with other ranks' parts from after it."""
        newest = self._newest_to_appear(index)
        if max(index.records, default=newest) > newest:
            self._sweep(index)
            index = self._commit(index, [v for v in index.records if v <= newest])
        return index

    def _take_over(self, index: Index | None) -> Index:
        """Carry on from an index that another publisher, or a call that failed, has left."""
        self._copies, self._tree = {}, None
        self._topic.place.tidy()
        if index is None:
            index = Index(self._topic.name, self._rank, os.urandom(16).hex(), 0, {}, [])
            self._topic.write(index)  # first, so that the names of its files can be found
        else:
            self._sweep(index)
        if (last := _last(index)) is not None:
            self.version = max(last, self.version or 0)
            try:
                self._download(Release(last, [index]))
            except (CorruptError, ExpiredError) as error:
                log().warning("%s starts again from a full copy: %s", self._topic, error)
        self._written = index
        return index

    def _download(self, release: Release) -> None:
        """Get the last version back, as the base of the next delta."""
        follower = Follower(self._topic)
        (head,) = heads = follower.heads(release, QUIET, False)
        reads: dict[Entry, ReadPlan] = {entry: [] for entry in head.table.entries}
        follower.carry_out(follower.plan(release, heads, reads, (), QUIET, False), QUIET)
        copies = list(follower.copies.values())
        self._copies = dict(zip(_keys(read_outline(head), copies), enumerate(copies), strict=True))
        self._tree = bytes(head.tree)

    def _sweep(self, index: Index) -> None:
        """Remove what a publisher has left if it was killed just before or after `index`."""
        self._remove(index.next_names())
        self._remove_retired(index)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._topic.place.bodies.withdraw(name)


def _checked(options: Any) -> dict[str, Any]:
    for name in options.keys() & {"provider", "receivers", "base"}:
        raise UnknownOptionError(f"a Publisher sets {name}= itself; leave it out")
    encode_options(options)
    return dict(options)


def _last(index: Index | None) -> int | None:
    return max(index.records, default=None) if index else None


def _keys(outline: Any, leaves: Sequence[Any]) -> list[Hashable]:
    """What an entry has in common with its base in the version before."""
    paths = first_paths(outline)
    return [(paths.get(position), leaf.spec.packed) for position, leaf in enumerate(leaves)]


def _refuse_shards(outline: Any) -> None:
    for path, node in arrays(outline):
        if node.box != whole(node.shape):
            raise UsageError(
                f"{show_path(path)} is a part of a larger array; give each rank's Publisher its "
                "rank= and world_size=, or rank=0 and world_size=1 if there are no others"
            )
