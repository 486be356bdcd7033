"""The container for a version: one chain of stored messages for each rank."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from tensorpost.arrays.casting import dotted
from tensorpost.arrays.leaves import BytesLeaf, Leaf
from tensorpost.engine.containers import Plan, ReadContainer
from tensorpost.engine.reading.chains.copies import Copy
from tensorpost.engine.reading.chains.follower import Follower, Route
from tensorpost.engine.reading.chains.routes import SUM_SIZE, Chain
from tensorpost.engine.reading.chains.stored import unlike_the_index
from tensorpost.engine.reading.plan import Read
from tensorpost.errors import EncodeError
from tensorpost.transfer.download import Controls
from tensorpost.wire.message import Message
from tensorpost.wire.nodes import ArrayNode
from tensorpost.wire.paths import children, nodes
from tensorpost.wire.table import Entry


class Chains(ReadContainer):
    """One version of a value.

    Making it downloads the head of each rank's newest message. That begins a new attempt, so it
    resets what the follower noted of the last one.
    """

    holds_entries = False
    sets_items = True

    def __init__(self, follower: Follower, chains: Sequence[Chain], controls: Controls) -> None:
        self._follower = follower
        self._plan: Plan | None = None  # the one that was delivered
        self._heads: list[Message] = []
        self._places: dict[Entry, tuple[Chain, int]] = {}
        files = follower.files
        files.keep_only({file for chain in chains for link in chain for file in link.files()})
        follower.has_begun, follower.written = False, set()
        for chain in chains:
            # A delta comes first, because a reader that is nearly up to date needs no other file.
            file = min(chain[0].files(), key=files.failed.__contains__)
            head = files.open(file, controls).message
            with files.reading(file):
                if len(head.table.entries) * SUM_SIZE != len(chain[0].sums):
                    raise unlike_the_index()
            self._heads.append(head)
            self._places |= {entry: (chain, at) for at, entry in enumerate(head.table.entries)}

    def messages(self) -> Sequence[Message]:
        return self._heads

    def are_equal(self, first: ArrayNode, second: ArrayNode, controls: Controls) -> bool:
        """Compare the arrays' sums, so that nothing is downloaded."""
        return self._content(first) == self._content(second)

    def deliver(self, plan: Plan, controls: Controls) -> None:
        self._plan = plan
        self._follower.carry_out(self._routes(plan, controls), controls)

    def prefetch(self, plan: Plan, controls: Controls) -> None:
        """Download what `deliver` will need for this plan."""
        self._follower.prefetch(self._routes(plan, controls), controls)

    def copies(self, controls: Controls) -> list[Copy]:
        """Return the decoded bytes of every entry, with no type looked up and no array made."""
        copies = [Copy.of_view() if e.view else Copy(e.spec) for e in self._places]
        pairs = zip(self._places.items(), copies, strict=True)
        routes = [Route(*place, entry, copy) for (entry, place), copy in pairs if copy.size]
        self._follower.choose(routes, controls)
        self._follower.carry_out(routes, controls)
        return copies

    @property
    def has_begun(self) -> bool:
        """Whether `deliver` got as far as a destination."""
        return self._follower.has_begun

    def written(self) -> list[str]:
        """Return the names of the arrays of `into=` that `deliver` changed, even if it failed."""
        if self._plan is None:
            return []
        written = self._follower.written & {read.entry for read in self._plan.in_place}
        named = _named_arrays(self._plan.root) if written else ()
        return [name for name, node in named if not written.isdisjoint(_stored_entries(node))]

    def contents(self) -> tuple[dict[str, Hashable], set[str]]:
        """Return what `deliver` left in each array, and the names of the arrays that are new."""
        assert self._plan is not None
        in_place = {read.entry for read in self._plan.in_place}
        read = {read.entry for read in self._plan.reads}
        contents: dict[str, Hashable] = {}
        new = set()
        for name, node in _named_arrays(self._plan.root):
            entries = _stored_entries(node)
            if not read.isdisjoint(entries):
                contents[name] = self._content(node)
                if in_place.isdisjoint(entries):
                    new.add(name)
        return contents, new

    def _content(self, node: ArrayNode) -> Hashable:
        places = [self._places[entry] for entry in _stored_entries(node)]
        return tuple(
            (piece.box, piece.entry.spec.packed, _window(piece.entry), chain[0].sum(position))
            for piece, (chain, position) in zip(node.pieces, places, strict=True)
        )

    def _routes(self, plan: Plan, controls: Controls) -> list[Route]:
        """Make one route for each entry that is wanted, and choose its steps."""
        routes: dict[Entry, Route] = {}
        in_place = set(plan.in_place)
        for read in sorted(plan.reads, key=lambda read: read not in in_place):
            entry = read.entry
            route = routes.setdefault(entry, Route(*self._places[entry], entry))
            if route.target is not None or not _make_target(route, read, plan):
                route.others.append(read)
            else:
                route.is_in_place = read in in_place
        wanted = [route for route in routes.values() if route.entry.spec.nbytes]
        self._follower.choose(wanted, controls)
        return wanted


def _make_target(route: Route, read: Read, plan: Plan) -> bool:
    """Make the read's destination the route's target, if it holds exactly the entry's bytes."""
    spec, destination = read.entry.spec, read.destination
    if read.box is not None:
        return False
    try:
        leaf = plan.leaf_of(read)
    except EncodeError:  # an array on the meta device takes bytes, and cannot give them back
        return False
    if leaf is not None and leaf.spec.dtype == spec.dtype:
        route.target = leaf
    elif not spec.is_array and not isinstance(destination, Leaf) and destination.memory:
        # The memory is written through its address, which a bytearray may not keep.
        route.target = Copy(spec, memory=destination.memory)
        route.kept = BytesLeaf(destination.value)
    return route.target is not None


def _stored_entries(node: ArrayNode) -> list[Entry]:
    """Return the entries that hold an array's bytes. Those of a view are in its parent."""
    return [
        piece.entry
        if (view := piece.entry.view) is None
        else piece.message.table.entries[view.parent]
        for piece in node.pieces
    ]


def _window(entry: Entry) -> Hashable:
    return entry.view and (entry.view.offset, entry.view.strides)


def _named_arrays(root: object) -> Iterator[tuple[str, ArrayNode]]:
    """Yield the arrays of an outline with their dotted names.

    A tied array comes under each of its names, where `paths.arrays` gives only the first.
    """
    for path, node in nodes(root):
        if type(node) is ArrayNode and node.spec.is_array:
            yield dotted(tuple(path)), node
        elif type(node) in (dict, list, tuple):
            for step, child in children(node):
                if type(child) is ArrayNode and child.spec.is_array:
                    yield dotted((*path, step)), child
