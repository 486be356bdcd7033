"""`Publisher`: checks a version's number, and has its part stored and committed."""

from __future__ import annotations

import threading
from functools import partial
from typing import SupportsIndex

from tensorpost.arrays.leaves import Leaf, UnreadableError
from tensorpost.arrays.state_dicts import may_hold_meta, refuse_meta
from tensorpost.encodings.planes import zstandard
from tensorpost.engine import (
    EncodeConfig,
    Flattened,
    PublishOptions,
    checksums_of,
    flatten_state,
    located,
)
from tensorpost.errors import ConflictError, UsageError, check_count, show_path
from tensorpost.options import Unpack, check_switch, wrong_value
from tensorpost.versions.index import Index, Part, Position, version_number
from tensorpost.versions.ownership import Ownership, now
from tensorpost.versions.parts import PartWriter
from tensorpost.versions.places import Location, Topic, open_place
from tensorpost.versions.releases import run_of_process_group
from tensorpost.versions.snapshots import stored_leaves
from tensorpost.wire.boxes import whole
from tensorpost.wire.limits import DEFAULT_LIMITS
from tensorpost.wire.paths import arrays

_LONGEST_RUN = 1024


class Publisher:
    """Publishes the versions of a topic, for any number of `Subscriber`s.

    It keeps one copy of the last version on the CPU. A new one carries on from what is stored. It
    takes the topic over at its first `publish` or `clear`, or with `rank=` when it is made, and the
    publisher that had the topic before can then store nothing more.

    Args:
        place: A `Server`, a `Connection`, a `Store`, or the URL or folder of one.
        topic: A name. It has one publisher at a time, or one for each rank.
        keep: How many of the latest versions stay. A worker further behind takes a full copy.
        full_every: Store a full copy at least once in this many versions. By default, `keep`.
        rank: Which part of a sharded trainer this is, from 0.
        world_size: How many ranks publish. A version appears when all of them have.
        run: A name that all ranks of this job share, and no other job. Only parts of one run are
            joined. By default it comes from torch's process group, if there is one.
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
        run: str | int | None = None,
        token: str | None = None,
        **options: Unpack[PublishOptions],
    ) -> None:
        check_count("keep", keep, 1)
        self._keep, full_every = keep, keep if full_every is None else full_every
        check_count("full_every", full_every, 1)
        if (rank is None) != (world_size is None):
            raise UsageError("rank= and world_size= go together; pass both, or neither")
        self._is_rank, self._ranks = rank is not None, 1 if world_size is None else world_size
        check_count("world_size", self._ranks, 1)
        check_count("rank", rank or 0, 0, self._ranks - 1)
        self._run = _checked_run(run)
        if run is None and self._ranks > 1:
            self._run = run_of_process_group(self._ranks)
        self._config = EncodeConfig.of(options, PublishOptions, "Publisher")
        zstandard()  # so that it is missed now, and not at the second version
        self._topic = Topic(open_place(place, token), topic, self._config.key, DEFAULT_LIMITS)
        self._ownership = Ownership(self._topic, rank or 0, self._ranks, self._run, run is not None)
        self._writer, self._lock = PartWriter(self._topic, full_every), threading.Lock()
        self._since: tuple[int, int] | None = None  # a series, and when this rank began it
        self._is_current = self._is_rank  # whether no other publisher can have outdated `version`
        if self._is_rank:
            self._ownership.hold()
        newest = self._ownership.newest()
        self.version = None if newest is None else newest.position.version

    def publish(
        self,
        obj: object,
        version: SupportsIndex | None = None,
        *,
        rewind: bool = False,
        **options: Unpack[PublishOptions],
    ) -> int:
        """Store a version, whole or not at all. `obj` may change as soon as this returns.

        Args:
            obj: A torch module, or any value that `encode` takes. It may hold modules.
            version: A number above the last one. By default, the next, starting with 1.
            rewind: Start a new series of versions, whose first number may be any. A trainer that
                has resumed from an earlier step passes it once, on every rank.
            **options: Those of `encode`, in place of the publisher's. `key` cannot change.

        Returns:
            The version's number.

        Raises:
            ValueError: `version` is not above the last one.
            EncodeError: A part of `obj` cannot travel faithfully, or keeps changing.
            ConflictError: Another publisher has taken the topic over.
            TransferError: The version could not be stored. The call may be made again.
        """
        check_switch("rewind", rewind)
        number = version_number(version)
        if number is None and self._ranks > 1:
            raise UsageError("all ranks must give a version the same number; pass version=")
        if number is None and rewind:
            raise UsageError("rewind=True starts again from a number; pass it as version=")
        config = self._config.updated(options, PublishOptions, "publish")
        if config.key != self._topic.key:
            raise UsageError("a topic has one key; give it to Publisher(), not to publish()")
        flat = flatten_state(obj, config)
        if may_hold_meta(flat.types):
            refuse_meta(obj, config.registry)
        if not self._is_rank:
            _refuse_shards(flat)
        with self._lock:
            try:
                try:
                    self.version = self._publish(flat, number, rewind, config)
                except ConflictError:  # if the place has only lost the index, this mends it
                    self.version = self._publish(flat, number, rewind, config)
            except UnreadableError as error:
                raise located(flat, error) from error.__cause__
            self._is_current = True
            return self.version

    def clear(self) -> None:
        """Remove all that this rank has stored of the topic, and free the publisher's copy.

        Raises:
            ConflictError: Another publisher has taken the topic over.
        """
        with self._lock:
            self._writer.forget()
            self._ownership.clear()
            self.version = None

    def _publish(
        self, flat: Flattened, number: int | None, rewind: bool, config: EncodeConfig
    ) -> int:
        # A call that is refused must not displace the topic's owner.
        position_in = partial(self._position, stored_leaves(flat, config), number, rewind)
        index = self._ownership.hold(position_in)
        self._ownership.refuse_if_ousted(index)
        self._writer.catch_up(index)
        position, last = position_in(index), index.last
        if last is not None and position == last.position:
            if flat.tree == self._writer.found_tree:  # it got through, and the caller was not told
                return position.version
            raise self._not_above(position.version, position.version)
        self._ownership.begin()
        link = self._writer.store(index, flat, config)
        base = last.position if last is not None and link.delta is not None else None
        since = self._start_of(position.series, index)
        part = Part(position, since, self._ranks, self._ownership.owner, self._run, link, base)
        try:
            self._ownership.commit(index, part, self._keep)
        except BaseException:
            self._writer.forget()
            raise
        return position.version

    def _position(
        self, leaves: list[Leaf], number: int | None, rewind: bool, index: Index
    ) -> Position:
        """Return where the version goes. That is the last part's place if it may be a repeat."""
        series, reached = index.reached
        last = index.last
        is_own = last is not None and last.owner == self._ownership.owner
        # With nothing stored, the topic was cleared or lost, and its numbers may start again.
        is_empty = not index.parts and (self.version is None or not self._is_current)
        if number is None:
            number = 1 if is_empty or reached < 0 else reached + 1
        if number > reached and not rewind:
            return Position(series, number)
        may_repeat = not rewind or (is_own and self._writer.found_tree is not None)
        if last and last.position == (series, number) and may_repeat and _has_sums(leaves, last):
            return last.position
        if rewind or is_empty:
            return Position(series + 1, number)
        raise self._not_above(reached, number)

    def _not_above(self, reached: int, number: int) -> UsageError:
        return UsageError(
            f"{self._topic} is at version {reached}, and a version never changes or goes back; "
            f"pass a version above publisher.version, not {number}, or rewind=True if the trainer "
            "has resumed from an earlier step"
        )

    def _start_of(self, series: int, index: Index) -> int:
        """Return when this rank began a series. A later series always has a later time."""
        known = [(part.position.series, part.since) for part in index.parts.values()]
        found = max([*known, *filter(None, [self._since])], default=(-1, 0))
        self._since = found if found[0] == series else (series, max(now(), found[1] + 1))
        return self._since[1]


def _checked_run(run: object) -> str | None:
    if run is None:
        return None
    if isinstance(run, bool) or not isinstance(run, (str, int)) or run == "":
        raise wrong_value("run", run, "a name or a number that all ranks of the job share")
    if len(str(run)) > _LONGEST_RUN:
        raise UsageError(f"run= may have {_LONGEST_RUN:,} characters at most")
    return str(run)


def _has_sums(leaves: list[Leaf], part: Part) -> bool:
    arrays = [(leaf, leaf.spec.order) for leaf in leaves]
    return b"".join(checksums_of(arrays, on_devices=False)) == part.link.sums


def _refuse_shards(flat: Flattened) -> None:
    for path, node in arrays(flat.outline()):
        if node.box != whole(node.shape):
            raise UsageError(
                f"{show_path(path)} is a part of a larger array; give each rank's Publisher its "
                "rank= and world_size=, or rank=0 and world_size=1 if there are no others"
            )
