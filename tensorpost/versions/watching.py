"""Polling a topic's indexes until the version that a subscriber wants has appeared."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from functools import cache, partial

from tensorpost.errors import (
    DecodeError,
    ExpiredError,
    ForbiddenError,
    TransferTimeoutError,
)
from tensorpost.transfer.download import Controls
from tensorpost.versions.index import Index
from tensorpost.versions.places import DamagedIndexError, Topic
from tensorpost.versions.releases import IndexOf, Release, appeared, why_not_appeared

_jitter = random.SystemRandom()  # it leaves the program's seeded generator alone
_REMEMBERED_OWNERS = 64


class Watcher:
    """A subscriber's view of a topic. It never goes back to an index that it has seen replaced."""

    def __init__(self, topic: Topic, poll_interval: float) -> None:
        self._topic, self._poll_interval = topic, poll_interval
        self._latest: dict[int, Index] = {}
        self._turns: dict[int, dict[str, int]] = {}  # by rank, the last turn seen of each owner
        self._highest = (-1, -1)  # the order of the newest version that was seen

    def forget(self) -> None:
        """Take the stored indexes as they are, since the files of later ones are gone."""
        self._latest, self._turns = {}, {}

    def newest(
        self,
        timeout: float,
        controls: Controls,
        is_wanted: Callable[[Release], bool] = lambda release: True,
        what: str = "no version",
        waits_for_repair: bool = False,
    ) -> Release:
        """Wait until the newest version is one that is wanted. `what` names its absence."""

        def pick(newest: Release, _: IndexOf) -> Release | None:
            return newest if is_wanted(newest) else None

        return self._poll(pick, what, timeout, controls, waits_for_repair)

    def pinned(self, version: int, timeout: float, controls: Controls) -> Release:
        """Wait for the version with this number in the topic's current series."""

        def pick(newest: Release, index_of: IndexOf) -> Release | None:
            if newest.position.version < version:
                return None
            series = [r for r in appeared(index_of) if r.position.series == newest.position.series]
            for release in series:
                if release.position.version == version:
                    return release
            raise ExpiredError(
                f"{self._topic} has no version {version}: its versions are now between "
                f"{series[-1].position.version} and {newest.position.version}. Pull one of those, "
                "or raise the publisher's keep= if it was retired too soon"
            )

        return self._poll(pick, f"no version {version}", timeout, controls, False)

    def _poll(
        self,
        pick: Callable[[Release, IndexOf], Release | None],
        what: str,
        timeout: float,
        controls: Controls,
        waits_for_repair: bool,
    ) -> Release:
        deadline, pause = time.monotonic() + timeout, self._poll_interval / 8
        while True:
            controls.check_cancel()
            highest = self._highest  # as it was before the read, whatever other threads see since
            faults: list[Exception] = []
            index_of = cache(partial(self._index, controls.timeout, faults))
            newest = next(appeared(index_of), None)
            if newest is not None:
                self._refuse_replay(newest, highest)
                if (found := pick(newest, index_of)) is not None:
                    return found
            if faults and isinstance(faults[0], DamagedIndexError) and not waits_for_repair:
                raise faults[0]
            left = deadline - time.monotonic()
            if left <= 0:
                raise self._timed_out(f"{what} in {timeout:g} s", index_of, faults)
            time.sleep(min(left, pause * _jitter.uniform(0.5, 1)))
            pause = min(2 * pause, self._poll_interval)

    def _index(self, timeout: float, faults: list[Exception], rank: int) -> Index | None:
        try:
            index = self._topic.read(rank, timeout)
        except (ForbiddenError, DamagedIndexError) as error:
            # A bucket answers 403 for a missing file, unless the reader may also list it.
            faults.append(error)
            return None
        if index is None or self._topic.key is not None:  # a signed replay is refused instead
            return index
        turns, latest = self._turns.setdefault(rank, {}), self._latest.get(rank)
        if latest and index.turn <= turns.get(index.owner, -1) and index.reached <= latest.reached:
            return latest  # a cache has given an old one
        self._latest[rank], turns[index.owner] = index, index.turn
        if len(turns) > _REMEMBERED_OWNERS:
            turns.pop(next(iter(turns)), None)
        return index

    def _refuse_replay(self, newest: Release, highest: tuple[int, int]) -> None:
        if self._topic.key is not None and newest.order < highest:
            raise DecodeError(
                f"{self._topic} offers version {newest.position.version}, which is older than "
                f"{highest[1]}: it is replayed or cached. If the topic was really set back, "
                "publish with rewind=True, or make a new Subscriber"
            )
        self._highest = max(self._highest, newest.order)

    def _timed_out(
        self, what: str, index_of: IndexOf, faults: list[Exception]
    ) -> TransferTimeoutError:
        why = why_not_appeared(index_of)
        if faults:
            why = f"the last try gave: {faults[0]}"
        return TransferTimeoutError(
            f"timed out: {self._topic} got {what}{f' ({why})' if why else ''}; check the place "
            f"({self._topic.indexes}), the topic and that all ranks publish, or raise timeout="
        )
