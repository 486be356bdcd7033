"""Bringing arrays to a version, and checking that they have arrived there."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tensorpost.arrays.leaves import Leaf
from tensorpost.encodings.delta import Delta
from tensorpost.engine.reading.chains.copies import Copy, Ordered, checksums_of, copy_all
from tensorpost.engine.reading.chains.patching import StoredDelta, patch_all
from tensorpost.engine.reading.chains.routes import Chain, File, Step, Way, cheapest
from tensorpost.engine.reading.chains.stored import StoredFiles, unlike_the_index
from tensorpost.engine.reading.plan import Read, ReadPlan, run
from tensorpost.engine.reading.views import from_memory
from tensorpost.errors import CorruptError, EncodeError
from tensorpost.transfer.chunks import Job
from tensorpost.transfer.download import QUIET, Controls, download, reporter
from tensorpost.transfer.source import Source
from tensorpost.transfer.spool import DEFAULT_MEMORY_BUDGET, SpillPolicy
from tensorpost.wire.limits import Limits
from tensorpost.wire.specs import ArraySpec
from tensorpost.wire.table import Entry

_LEAST_SPOOLED = 1 << 20
_SPOOLED_SHARE = 10  # a read keeps at most a tenth of the value's size in downloaded deltas


@dataclass(slots=True, eq=False)
class Route:
    """How one entry gets to the version, and where it goes."""

    chain: Chain
    position: int
    entry: Entry
    target: Leaf | None = None  # a destination that is exactly the entry, if there is one
    is_in_place: bool = False  # whether the caller had `target` before this read
    kept: Leaf | None = None  # what is to stand for `target` after this read, if not itself
    others: ReadPlan = field(default_factory=list)  # the reads that are filled from the target
    source: Leaf | None = None  # the array that the steps start from
    steps: list[Step] = field(default_factory=list)  # newest first

    @property
    def leaf(self) -> Leaf:
        """The target, once the route has one: its own, or the private copy that `_start` gave."""
        assert self.target is not None
        return self.target

    @property
    def array(self) -> Ordered:
        return self.leaf, self.entry.spec.order

    @property
    def goal(self) -> tuple[bytes, bytes]:
        return self.chain[0].checksums(self.position)


class _Held(NamedTuple):
    """An array that held an entry after the last read. Its owner may have changed it since."""

    spec: ArraySpec
    leaf: Leaf


class Follower:
    """What one reader keeps between versions: the files' heads, and where its arrays are."""

    def __init__(self, source: Source, key: bytes | None, limits: Limits) -> None:
        self.files = StoredFiles(source, key, limits)
        self._prefetch_spill = SpillPolicy()
        self._held: list[_Held] = []
        # For each array that is cast or is a part: what it was given, and its checksum afterwards.
        self._delivered: dict[Hashable, tuple[object, bytes]] = {}
        self.has_begun = False  # whether the last try got as far as a destination
        self.written: set[Entry] = set()  # the entries whose arrays in into= the last try changed

    def choose(self, routes: list[Route], controls: Controls) -> None:
        """Give each route its source and its steps. This reads arrays, and writes none."""
        in_place = [route for route in routes if route.is_in_place]
        found = checksums_of([r.array for r in in_place], on_devices=_have_fingerprints(routes))
        own = dict(zip(in_place, found, strict=True))
        at_hand = self._at_hand([route for route in routes if not route.is_in_place])
        for route in routes:
            if route.target is not None and route.is_in_place:
                sources = {own[route]: route.target}
            else:
                sources = at_hand.get(route.entry.spec.packed, {})
            arguments = route.chain, route.position, sources.__contains__
            # With no way around the files that failed, one more try gives the error to report.
            way = cheapest(*arguments, self.files.failed) or cheapest(*arguments, ())
            if way is None:
                raise unlike_the_index()
            start, route.steps = self._shortened(way, route.entry.spec, controls)
            route.source = None if start is None else sources[start]

    def _at_hand(self, routes: list[Route]) -> dict[object, dict[bytes, Leaf]]:
        """Return the arrays of the last read that these routes could start from, by checksum."""
        wanted = {route.entry.spec.packed for route in routes}
        held = [h for h in self._held if h.spec.packed in wanted and _is_readable(h.leaf)]
        arrays = [(leaf, spec.order) for spec, leaf in held]
        found = checksums_of(arrays, on_devices=_have_fingerprints(routes))
        at_hand: dict[object, dict[bytes, Leaf]] = {}
        for (spec, leaf), checksum in zip(held, found, strict=True):
            at_hand.setdefault(spec.packed, {})[checksum] = leaf
        return at_hand

    def _shortened(self, way: Way, spec: ArraySpec, controls: Controls) -> Way:
        """Cut a way at an entry that changed too widely for a delta, since that needs no base."""
        for count, step in enumerate(way.steps, 1):
            entries = self.files.open(step.file, controls).message.table.entries
            with self.files.reading(step.file):
                found = entries[step.position] if step.position < len(entries) else None
                if found is None or found.view or found.spec.packed != spec.packed:
                    raise unlike_the_index()
                if found.encoding is None or not found.encoding.needs_base:
                    return Way(None, way.steps[:count])
                if way.start is None and count == len(way.steps):
                    raise unlike_the_index()
        return way

    def _entry(self, step: Step) -> Entry:
        return self.files[step.file].message.table.entries[step.position]

    def prefetch(self, routes: list[Route], controls: Controls) -> None:
        """Download all that `carry_out` will need, and write to no destination."""
        steps = [step for route in routes for step in route.steps]
        self._download_and_start(self._jobs(steps, self._prefetch_spill), [], controls)

    def carry_out(self, routes: list[Route], controls: Controls) -> None:
        """Bring every destination to the version, or raise.

        The deltas are downloaded first, since they are small and retention might take them
        meanwhile. A full copy then goes straight to its destination.
        """
        nbytes = sum(route.entry.spec.nbytes for route in routes)
        budget = min(max(nbytes // _SPOOLED_SHARE, _LEAST_SPOOLED), DEFAULT_MEMORY_BUDGET)
        steps = [step for route in routes for step in route.steps]
        spooled = [s for s in steps if not s.is_full or self.files[s.file].spool is not None]
        self._download_and_start(self._jobs(spooled, SpillPolicy(budget)), routes, controls)
        changed = [route for route in routes if route.steps or route.source is not route.target]
        on_devices = _have_fingerprints(routes)
        self._verify(changed, self._patch(changed, controls, on_devices), on_devices)
        self._held = [_Held(route.entry.spec, route.kept or route.leaf) for route in routes]
        self.has_begun = True  # with no routes, the engine goes on to set the other items
        self._fill_others(routes)
        self.files.drop_bodies()

    def _jobs(self, steps: list[Step], spill: SpillPolicy) -> dict[File, list[Job]]:
        wanted: dict[File, list[Entry]] = {}
        for step in steps:
            wanted.setdefault(step.file, []).append(self._entry(step))
        return {file: self.files[file].jobs_for(found, spill) for file, found in wanted.items()}

    def _download_and_start(
        self, jobs: dict[File, list[Job]], routes: list[Route], controls: Controls
    ) -> None:
        """Run the jobs, and then begin to write: each target gets what its deltas apply to."""
        needs_no_base: dict[File, list[Route]] = {}
        for route in routes:
            if route.source is None:
                needs_no_base.setdefault(route.steps[-1].file, []).append(route)
        sizes = {f: sum(t[1] - t[0] for job in jobs[f] for t in job.targets) for f in jobs}
        streamed = {
            file: sum(self._entry(route.steps[-1]).size for route in group)
            for file, group in needs_no_base.items()
            if file not in jobs
        }
        with reporter(controls.progress, sum(sizes.values()) + sum(streamed.values())) as report:
            done = 0
            report(done)
            counted = replace(controls, progress=lambda so_far, _: report(done + so_far))
            for file, group_of_jobs in jobs.items():
                with self.files.reading(file):
                    download(group_of_jobs, counted)
                done += sizes[file]
            controls.check_cancel()
            if routes:
                self._start(routes)
            for file, group in needs_no_base.items():
                message = self.files[file].message
                plan = [Read(message, self._entry(r.steps[-1]), None, r.leaf) for r in group]
                with self.files.reading(file):
                    run(plan, counted if file in streamed else replace(controls, progress=None))
                done += streamed.get(file, 0)

    def _start(self, routes: list[Route]) -> None:
        """Give every route a target, and copy its source there.

        A private copy is taken over by the first route that starts from it. All copying happens
        before any patch, since several routes may start from one array.
        """
        self.has_begun = True
        sources = {id(route.source) for route in routes}
        self._held = [held for held in self._held if id(held.leaf) in sources]  # frees the rest
        taken = set()
        for route in routes:
            if (
                route.target is None
                and type(route.source) is Copy
                and id(route.source) not in taken
            ):
                route.target = route.source
                taken.add(id(route.source))
            elif route.target is None:
                route.target = Copy(route.entry.spec)
            elif route.is_in_place and route.steps:
                self.written.add(route.entry)
        copy_all(
            [
                (route.source, *route.array)
                for route in routes
                if route.source is not None and route.source is not route.leaf
            ]
        )

    def _patch(
        self, routes: list[Route], controls: Controls, on_devices: bool
    ) -> dict[Route, bytes]:
        """Apply the routes' deltas, and return the sums of those results that have been hashed."""
        work: dict[Route, tuple[Leaf, Sequence[StoredDelta]]] = {}
        for route in routes:
            found = [(step.file, self._entry(step)) for step in reversed(route.steps)]
            deltas = [StoredDelta(f, e, e.encoding) for f, e in found if type(e.encoding) is Delta]
            if deltas:
                work[route] = route.leaf, deltas
        sums = patch_all(list(work.values()), self.files, controls, on_devices)
        return {route: found for route, found in zip(work, sums, strict=True) if found}

    def _verify(self, routes: list[Route], sums: dict[Route, bytes], on_devices: bool) -> None:
        """Check each array that was written. The others were checked when they were chosen."""
        rest = [route for route in routes if route not in sums]
        found = checksums_of([route.array for route in rest], on_devices=on_devices)
        for route, checksum in (*sums.items(), *zip(rest, found, strict=True)):
            if checksum not in route.goal:
                with self.files.reading(*(step.file for step in route.steps[:1])):
                    raise CorruptError(
                        "an array does not have the sum that the index gives it: the stored "
                        "version is damaged, or the array was changed during the call"
                    )

    def _fill_others(self, routes: list[Route]) -> None:
        """Carry out the remaining reads, from the routes' targets."""
        others = [
            (route, route.leaf.in_order(route.entry.spec.order), read)
            for route in routes
            for read in route.others
        ]
        reads = from_memory([reader for _, reader, _ in others], [read for *_, read in others])
        plan: ReadPlan = []
        wanted: list[tuple[Read, Entry, Leaf, object]] = []
        for (route, _, _), read in zip(others, reads, strict=True):
            if isinstance(read.destination, Leaf):
                wanted.append((read, route.entry, read.destination, (route.goal, read.box)))
            else:
                plan.append(read)
        self._fill_unless_current(wanted, plan)

    def _fill_unless_current(
        self, wanted: list[tuple[Read, Entry, Leaf, object]], plan: ReadPlan
    ) -> None:
        """Leave alone an array that got the same content last time, and has not changed since."""
        before = checksums_of([(leaf, leaf.spec.order) for _, _, leaf, _ in wanted])
        last, self._delivered, stale = self._delivered, {}, []
        for (read, entry, leaf, content), checksum in zip(wanted, before, strict=True):
            if last.get(leaf.key) == (content, checksum):
                self._delivered[leaf.key] = content, checksum
            else:
                stale.append((entry, leaf, content, checksum))
                plan.append(read)
        # Until the checksums tell which have changed, a failure must count them all as written.
        certain, self.written = self.written, self.written | {entry for entry, *_ in stale}
        run(plan, QUIET)
        after = checksums_of([(leaf, leaf.spec.order) for _, leaf, _, _ in stale])
        for (entry, leaf, content, old), new in zip(stale, after, strict=True):
            self._delivered[leaf.key] = content, new
            if new != old:
                certain.add(entry)
        self.written = certain


def _have_fingerprints(routes: list[Route]) -> bool:
    return all(route.chain[0].fingerprints for route in routes)


def _is_readable(leaf: Leaf) -> bool:
    """Tell whether an array still has its memory, which its owner may have freed or shrunk."""
    try:
        leaf.view(max(0, leaf.size - 1), min(1, leaf.size))
    except EncodeError:
        return False
    return True
