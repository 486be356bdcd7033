"""A publisher's hold on one rank's index: taking it over, mending it, and committing to it.

Every change is one conditional replacement of the index. Owners are ordered by when they claimed
it, which is how a publisher tells its two kinds of surprise apart. If the stored index is a later
owner's, the publisher has been displaced, and stops for good. If it is damaged, missing, or older
than the one that the publisher wrote, the place has lost data, and the publisher writes its own
index again.

Files are removed only after a commit that leaves them out. From then on no index can name them,
because any writer that still means to has lost its condition.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

from tensorpost.buffers.digests import digest
from tensorpost.engine import File
from tensorpost.errors import ConflictError, FileError, TransferError
from tensorpost.storage.store import Store
from tensorpost.transfer.log import log
from tensorpost.transfer.provider import is_kept
from tensorpost.versions.index import START, Index, Part, file_prefix, index_name
from tensorpost.versions.layout import pack_index
from tensorpost.versions.places import DamagedIndexError, Topic
from tensorpost.versions.releases import IndexOf, Release, appeared

_TRIES = 20
_PROCESS_ID_SIZE = 8
_SEED = os.urandom(16)


def now() -> int:
    return time.time_ns() // 1000


class Ownership:
    """One publisher's standing with its rank's index."""

    def __init__(self, topic: Topic, rank: int, ranks: int, run: str | None, run_is_given: bool):
        self._topic, self._rank, self._ranks = topic, rank, ranks
        self._run, self._run_is_given = run, run_is_given
        self._name = index_name(topic.name, rank)
        process = digest(_SEED + b"%d" % os.getpid()).hex()[:_PROCESS_ID_SIZE]
        self.owner = process + os.urandom(8).hex()
        self._index: Index | None = None  # as this publisher last wrote it
        self._data: bytes | None = None  # those bytes, unless a call has failed since
        self._expected: bytes | None = None  # what the commit in progress replaces
        self._displaced_another = False  # and has not published since
        self._team: list[str] = []  # the owners with whom it has shared a version, by rank
        self._is_displaced = False

    def others(self, own: Index | None) -> IndexOf:
        """Read the other ranks' indexes, each at most once. One that is damaged counts as none."""

        def index_of(rank: int) -> Index | None:
            with contextlib.suppress(DamagedIndexError):
                return own if rank == self._rank else self._topic.read(rank)
            return None

        return cache(index_of)

    def newest(self) -> Release | None:
        """Return the newest version to have appeared. This changes nothing."""
        return next(appeared(self.others(self._stored()[1])), None)

    def _stored(self) -> tuple[bytes | None, Index | None]:
        data = self._topic.indexes.read(self._name)
        if data is not None and data == self._data:
            return data, self._index
        try:
            return data, self._topic.parse(self._rank, data)
        except DamagedIndexError as error:
            log().warning("%s", error)
            return data, None

    def hold(self, check: Callable[[Index], object] = lambda index: None) -> Index:
        """Return this publisher's index, once it is the stored one.

        Args:
            check: It is given the index before another owner is displaced, and may refuse it.

        Raises:
            ConflictError: A later publisher has taken over.
        """
        for _ in range(_TRIES):
            data, stored = self._stored()
            if stored is not None and stored is self._index and data == self._data:
                return stored
            if self._index is None:
                index = self._taken_over(stored)
                check(index)
                self._displaced_another = stored is not None
            else:
                self._refuse_if_displaced(stored)
                index = self._mended(self._index, stored)
            if stored is not None:
                leftovers = (*stored.retired, *stored.next_names())
                index = index.retiring([*leftovers, *(file.name for file in stored.files())])
                index = replace(index, turn=max(index.turn, stored.turn))
            # The listing comes before the commit, so it cannot have a later owner's files.
            index = index.retiring(self._listed())
            with contextlib.suppress(ConflictError):
                return self._replace(index, data)
        raise ConflictError(f"others keep changing {self._topic}; stop them, and try again")

    def _refuse_if_displaced(self, stored: Index | None) -> None:
        if stored is not None and self._index is not None:
            self._is_displaced |= (stored.claimed, stored.owner) > (self._index.claimed, self.owner)
        if self._is_displaced:
            whose = f"rank {self._rank} of " * (self._ranks > 1)
            raise ConflictError(
                f"another publisher has taken over {whose}{self._topic}, so this one has stored "
                "nothing; stop one of the two, or give each its own topic. A new Publisher takes "
                "it back"
            )

    def _taken_over(self, stored: Index | None) -> Index:
        """Return the index with which this publisher starts.

        It keeps no part that has not appeared, since the other ranks may yet publish that number.
        """
        before = stored or Index(self._topic.name, self._rank, "")
        index_of = self.others(stored)
        release = next(appeared(index_of), None)
        newest = START if release is None else release.position
        peers = [found for r in range(self._ranks) if r != self._rank and (found := index_of(r))]
        shared = {part.owner for part in release.parts} if release else set()
        # A run that came from the process group outlives the processes that torchrun restarts.
        knows_run = self._run is not None and (
            self._run_is_given or before.owner[:_PROCESS_ID_SIZE] == self.owner[:_PROCESS_ID_SIZE]
        )
        ousted = frozenset(
            peer.owner
            for peer in peers
            if peer.has_shared or peer.owner in shared or peer.owner in before.ousted
            if not (knows_run and peer.run == self._run)
        )
        return replace(
            before.keeping(position for position in before.parts if position <= newest),
            owner=self.owner,
            claimed=max(now(), before.claimed + 1),
            settled=max(newest, before.settled, *(peer.settled for peer in peers)),
            run=self._run,
            has_shared=False,
            ousted=ousted,
        )

    def _mended(self, own: Index, stored: Index | None) -> Index:
        """Return the index to write after a failed call, or after the place has lost data."""
        if stored is not None and stored.owner == self.owner and stored.turn >= own.turn:
            return stored
        lost = {file for file in own.files() if self.stamp(file) is None}
        index = own.without(lost).retiring(own.next_names())
        return replace(index.keeping(index.parts), turn=own.turn + 1)

    def _listed(self) -> list[str]:
        """Return this rank's files where they can be listed, for those that no index names."""
        place, prefix = self._topic.place, file_prefix(self._topic.name, self._rank)
        self._topic.indexes.tidy()
        with contextlib.suppress(Exception):  # a publisher may have no right to list
            if isinstance(place, Store):
                names = [file.name for file in place._folder.files()]
                return [name for name in names if name.startswith(prefix) and is_kept(name)]
        return []

    def stamp(self, file: File) -> object:
        return self._topic.indexes.stamp(file.name)

    def refuse_if_ousted(self, index: Index) -> None:
        """Raise if this rank's parts can never appear again, which would otherwise go unnoticed."""
        index_of = self.others(index)
        for rank in range(self._ranks):
            peer = index_of(rank)
            if peer is None or peer is index:
                continue
            has_changed = self._run is None and self._team and self._team[rank] != peer.owner
            if self.owner in peer.ousted or (has_changed and peer.claimed > index.claimed):
                raise ConflictError(
                    f"another run has taken over rank {rank} of {self._topic}, and parts of two "
                    "runs are never joined; restart all ranks together, or give them the same "
                    "run= if one may restart alone"
                )

    def begin(self) -> None:
        """Note that files are about to be stored. If no commit follows, `hold` cleans up."""
        self._expected, self._data = self._data, None

    def commit(self, index: Index, part: Part, keep: int) -> Index:
        """Add a part, and drop those that are no longer wanted.

        Raises:
            ConflictError: The index has changed since `hold`, and does not have the part.
        """
        index = index.adding(part)
        release = next(appeared(self.others(index)), None)
        newest = START if release is None else release.position
        owners = [] if release is None else [found.owner for found in release.parts]
        if self.owner in owners and len(owners) == self._ranks > 1:
            self._team = owners
        own = list(index.readable)
        waiting = [position for position in own if position > newest]
        # A rank that is ahead keeps the parts that the others reach next, and its newest.
        wanted = [*own[: len(own) - len(waiting)][-keep:], *waiting[:keep], *waiting[-keep:]]
        settled = max(index.settled, newest)
        index = replace(index.keeping(wanted), settled=settled, has_shared=bool(self._team))
        try:
            index = self._replace(index, self._expected)
        except ConflictError:
            stored = self._stored()[1]
            found = None if stored is None else stored.parts.get(part.position)
            if found != part:  # or else the commit got through, and only its answer was lost
                self._remove(file.name for file in part.link.files())
                self._refuse_if_displaced(stored)
                raise
        self._displaced_another = False
        return index

    def clear(self) -> None:
        """Remove all parts. The index goes too, unless it must tell a displaced owner so."""
        index = self.hold()
        # If the numbers start again, they must not meet another rank's parts from before.
        index = self._replace(replace(index.keeping([]), settled=index.reached), self._data)
        if index.retired:
            raise FileError(f"some files of {self._topic} were not removed; check your access")
        if not self._displaced_another:
            self._topic.indexes.replace(self._name, None, self._data)

    def _replace(self, index: Index, expected: bytes | None) -> Index:
        """Commit an index as the next turn, and then remove the files that it has retired."""
        index, self._data = replace(index, turn=index.turn + 1), None
        data = pack_index(index, self._topic.key)
        self._topic.indexes.replace(self._name, data, expected)
        self._index = index
        self._index = index = replace(index, retired=self._remove(index.retired))
        self._data = data
        return index

    def _remove(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return the names of the files that are still there, for the next commit to try again."""
        left = []
        for name in names:
            try:
                self._topic.place.withdraw(name)
            except TransferError as error:
                log().warning("an old file of %s was not removed: %s", self._topic, error)
                left.append(name)
        return tuple(left)
