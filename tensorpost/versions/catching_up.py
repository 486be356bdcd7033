"""Bringing arrays to a version by the fewest bytes, an entry at a time.

Nothing is assumed of what an array holds: its checksum says which version that is, if any. So a
worker that is new, restarted, interrupted or drifted is no special case, and only the arrays that
are wrong are downloaded again.

A delta applies to exactly its entry. Where the destination is something else (new, cast, or a part
of the entry), a private copy follows the versions, and the destination is filled from it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorpost.arrays.leaves import Leaf
from tensorpost.buffers.body import CHUNK_SIZE, JoinedBody
from tensorpost.buffers.digests import UNCHECKED
from tensorpost.engine.reading.blocks import Base
from tensorpost.engine.reading.plan import Read, ReadPlan, run
from tensorpost.transfer.chunks import Job
from tensorpost.transfer.download import QUIET, Controls, download, reporter
from tensorpost.transfer.spool import SpillPolicy
from tensorpost.versions.copies import Copy, sums_of
from tensorpost.versions.index import NO_BASE, SUM_SIZE, File, Index, Record
from tensorpost.versions.places import Topic
from tensorpost.versions.stored import StoredMessage
from tensorpost.wire.encodings import DELTA
from tensorpost.wire.message import Message
from tensorpost.wire.packing import malformed
from tensorpost.wire.table import BodyInfo, Entry, Table

CopyKey = tuple[int, int, bytes]  # a rank, an entry's position, and the checksum of what is held


class Release(NamedTuple):
    """A version, and the index of each of its ranks."""

    version: int
    indexes: list[Index]


class Step(NamedTuple):
    """One entry of one stored message."""

    version: int
    file: File
    position: int
    is_full: bool


@dataclass(slots=True, eq=False)
class Route:
    """How one entry gets to the version: by `steps`, newest first, from what `start` names."""

    entry: Entry
    goal: CopyKey
    reads: ReadPlan
    target: Leaf | None  # None if it needs a copy
    start: CopyKey | None
    steps: list[Step]


def cheapest(
    index: Index,
    record: Record,
    position: int,
    holds: Callable[[CopyKey], bool],
    prefer_full: bool,
) -> tuple[CopyKey | None, list[Step]]:
    """Walk back until what is held is met, or until the deltas cost more than a full copy."""
    steps: list[Step] = []
    from_full: list[Step] = []
    allowance = 0
    while not holds(key := (index.rank, position, record.sum(position))):
        if record.full is not None and not from_full:
            from_full = [*steps, Step(record.version, record.full, position, True)]
            allowance = 0 if prefer_full else record.full.size
        base = index.base_of(record)
        if record.delta is None or base is None or (from_full and record.delta.size > allowance):
            return None, from_full
        allowance -= record.delta.size
        before = position if record.bases is None else record.bases[position]
        if before == NO_BASE or base.sum(before) != key[2]:
            steps.append(Step(record.version, record.delta, position, False))
        if before == NO_BASE:
            return None, steps
        record, position = base, before
    return key, steps


class Follower:
    """The downloads and copies that one reader of a topic keeps between versions."""

    def __init__(self, topic: Topic) -> None:
        self._topic, self._spill = topic, SpillPolicy()
        self._stored: dict[File, StoredMessage] = {}
        self.copies: dict[CopyKey, Copy] = {}
        self.has_written = False  # whether the last `carry_out` got as far as a destination

    def heads(self, release: Release, controls: Controls, prefer_full: bool) -> list[Message]:
        """For each rank, a message that has the version's tree and the specs of its entries."""
        records = [record for index in release.indexes for record in index.records.values()]
        listed = {file for record in records for file in record.files()}
        self._stored = {file: found for file, found in self._stored.items() if file in listed}
        messages = []
        for index in release.indexes:
            record = index.records[release.version]
            messages.append(self._open(record.files()[-prefer_full], controls).message)
            if len(messages[-1].table.entries) * SUM_SIZE != len(record.sums):
                raise malformed("a stored version is not what the index says")
        return messages

    def plan(
        self,
        release: Release,
        heads: list[Message],
        reads: Mapping[Entry, ReadPlan],
        in_place: Container[Read],
        controls: Controls,
        prefer_full: bool,
    ) -> list[Route]:
        """`reads` are of the entries of `heads`. Those `in_place` go to arrays that exist."""
        targets = {
            entry: read.destination
            for entry, group in reads.items()
            for read in group
            if read in in_place and read.box is None and len(group) == 1
            if isinstance(read.destination, Leaf)
            if read.destination.spec.dtype == entry.spec.dtype
        }
        readers = [target.in_order(entry.spec.order) for entry, target in targets.items()]
        held = dict(zip(targets, sums_of(readers), strict=True))
        routes = []
        for index, head in zip(release.indexes, heads, strict=True):
            record = index.records[release.version]
            for position, entry in enumerate(head.table.entries):
                if entry in reads:
                    holds = _sum_is(held[entry]) if entry in held else self.copies.__contains__
                    start, steps = cheapest(index, record, position, holds, prefer_full)
                    goal = index.rank, position, record.sum(position)
                    route = Route(entry, goal, reads[entry], targets.get(entry), start, steps)
                    routes.append(self._shortened(route, controls))
        return routes

    def _shortened(self, route: Route, controls: Controls) -> Route:
        """An entry that changed too widely for a delta is stored whole, and needs no base."""
        for count, step in enumerate(route.steps, 1):
            entries = self._open(step.file, controls).message.table.entries
            found = entries[step.position] if step.position < len(entries) else None
            if found is None or found.spec.packed != route.entry.spec.packed:
                raise malformed("a stored version is not what the index says")
            if found.encoding is None or found.encoding.name != DELTA:
                return replace(route, start=None, steps=route.steps[:count])
        return route

    def download(self, routes: list[Route], controls: Controls) -> None:
        """Get all that `carry_out` will need, and write to no destination."""
        download(self._spool_jobs(routes, True), controls)

    def carry_out(self, routes: list[Route], controls: Controls) -> None:
        """The deltas come first, since they are small and retention might take them meanwhile.

        A full copy then goes straight to its destination.
        """
        self.has_written = False
        jobs = self._spool_jobs(routes, False)
        steps = [step for route in routes for step in route.steps]
        streamed = [step for step in steps if not self._stored[step.file].is_spooled]
        done = sum(stop - start for job in jobs for start, stop, _ in job.targets)
        total = done + sum(self._entry(step).size for step in streamed)
        with reporter(controls.progress, total) as report:
            report(0)
            download(jobs, replace(controls, progress=lambda n, _: report(n)))
            targets, self.has_written = self._take_targets(routes), True
            stages: dict[tuple[int, bool], list[tuple[Step, Leaf]]] = {}
            for route in routes:
                for step in route.steps:
                    stage = step.version, self._stored[step.file].is_spooled
                    stages.setdefault(stage, []).append((step, targets[route]))
            for (_, is_spooled), work in sorted(stages.items(), key=lambda item: item[0]):
                progress = replace(controls, progress=lambda n, _, at=done: report(at + n))  # type: ignore[misc]
                self._apply(work, QUIET if is_spooled else progress)
                done += 0 if is_spooled else sum(self._entry(step).size for step, _ in work)
        copies = {route: copy for route, copy in targets.items() if isinstance(copy, Copy)}
        self.copies = {route.goal: copy for route, copy in copies.items()}
        _deliver(copies)
        for stored in self._stored.values():
            stored.drop_body()

    def _open(self, file: File, controls: Controls) -> StoredMessage:
        if file not in self._stored:
            self._stored[file] = StoredMessage(self._topic, file, controls)
        return self._stored[file]

    def _entry(self, step: Step) -> Entry:
        return self._stored[step.file].message.table.entries[step.position]

    def _spool_jobs(self, routes: list[Route], full_too: bool) -> list[Job]:
        wanted: dict[File, list[Entry]] = {}
        for step in (step for route in routes for step in route.steps):
            if full_too or not step.is_full or self._stored[step.file].is_spooled:
                wanted.setdefault(step.file, []).append(self._entry(step))
        stored = self._stored
        return [
            job for f, entries in wanted.items() for job in stored[f].spool(entries, self._spill)
        ]

    def _take_targets(self, routes: list[Route]) -> dict[Route, Leaf]:
        """A copy that is about to change is forgotten, in case the change is interrupted."""
        old, self.copies = self.copies, {}
        targets: dict[Route, Leaf] = {}
        for route in routes:
            if route.target is not None:
                targets[route] = route.target
            elif route.start is not None:
                targets[route] = copy = old[route.start]
                if not route.steps:
                    self.copies[route.goal] = copy
        old.clear()  # before new ones are made
        return {route: targets.get(route) or Copy(route.entry.spec) for route in routes}

    def _apply(self, work: Iterable[tuple[Step, Leaf]], controls: Controls) -> None:
        plan, bases = [], {}
        for step, target in work:
            entry = self._entry(step)
            plan.append(Read(self._stored[step.file].message, entry, None, target))
            if entry.encoding is not None and entry.encoding.name == DELTA:
                bases[entry] = Base(target.in_order(entry.spec.order), target.key, entry.encoding)
        run(plan, controls, bases)


def _sum_is(held: bytes) -> Callable[[CopyKey], bool]:
    return lambda key: key[2] == held


def _deliver(copies: Mapping[Route, Copy]) -> None:
    """Carry out the reads of these routes, from a message whose body is their copies."""
    body = JoinedBody(list(copies.values()))
    table = Table((), [BodyInfo(None, body.size, CHUNK_SIZE, UNCHECKED, b"")], [])
    message, plan, offset = Message(table, b"").with_bodies(body), [], 0
    for route, copy in copies.items():
        entry = Entry(route.entry.spec, 0, offset, copy.size, None)
        plan += [Read(message, entry, read.box, read.destination) for read in route.reads]
        offset += copy.size
    run(plan, QUIET)
