"""A rank's index as plain data: its owner, its parts of the versions, and the names of its files.

A file's name follows from the index's owner and turn, so two writers never use one name. A file
that is dropped stays in `retired` until it is gone. A publisher can therefore find all that a
killed one left behind, even where it may not list the files.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, SupportsIndex

from tensorpost.engine import File, Link
from tensorpost.errors import check_count
from tensorpost.transfer.provider import KEPT

_NAME_SIZE = 32
_PREFIX_SIZE = 22  # all files of one index share this much of their names


class Position(NamedTuple):
    """Where a version stands among all of its topic's. Numbers rise within a series."""

    series: int
    version: int


START = Position(0, -1)  # before any version


@dataclass(frozen=True, slots=True)
class Part:
    """One rank's part of one version."""

    position: Position
    since: int  # when this rank began the series, in microseconds; it orders them across a loss
    ranks: int
    owner: str  # the publisher that stored it
    run: str | None
    link: Link
    base: Position | None = None  # the part that the delta applies to


@dataclass(frozen=True)
class Index:
    """What one rank has stored of a topic."""

    topic: str
    rank: int
    owner: str
    claimed: int = 0  # when the owner took over, in microseconds; it is above every earlier one's
    turn: int = 0  # how often the index has been replaced
    parts: dict[Position, Part] = field(default_factory=dict)  # oldest first
    retired: tuple[str, ...] = ()
    settled: Position = START  # the newest version that the owner knows to have appeared
    run: str | None = None
    has_shared: bool = False  # whether the owner has had a part in a version of several ranks
    ousted: frozenset[str] = frozenset()  # other ranks' owners, whose parts it never joins

    @cached_property
    def readable(self) -> dict[Position, Part]:
        """The parts that have a chain of deltas back to a full copy, oldest first."""
        found: dict[Position, Part] = {}
        for position, part in self.parts.items():
            if part.link.full is not None or (part.link.delta is not None and part.base in found):
                found[position] = part
        return found

    @property
    def last(self) -> Part | None:
        return next(reversed(self.readable.values()), None)

    @property
    def reached(self) -> Position:
        """The position after which the owner's next part must come."""
        return max([self.settled, *self.parts])

    def chain(self, position: Position) -> list[Link]:
        """Return a part's link and those of its bases, as far back as the index has them."""
        links: list[Link] = []
        part = self.parts.get(position)
        while part is not None:
            links.append(part.link)
            part = None if part.base is None else self.parts[part.base]
        return links

    def files(self) -> list[File]:
        return [file for part in self.parts.values() for file in part.link.files()]

    def next_names(self) -> tuple[str, str]:
        """Return the names of the delta and the full copy that the next turn may add."""
        prefix, turn = file_prefix(self.topic, self.rank), self.turn + 1
        delta, full = (prefix + _hex(self.owner, turn, kind) for kind in ("delta", "full"))
        return delta[:_NAME_SIZE], full[:_NAME_SIZE]

    def adding(self, part: Part) -> Index:
        return replace(self, parts={**self.parts, part.position: part})

    def without(self, lost: Container[File]) -> Index:
        """Return the index with no mention of these files."""
        parts = {}
        for position, part in self.parts.items():
            link = part.link
            if link.full in lost:
                link = replace(link, full=None)
            if link.delta in lost:
                link, part = replace(link, delta=None, bases=None), replace(part, base=None)
            parts[position] = replace(part, link=link)
        return replace(self, parts=parts)

    def keeping(self, wanted: Iterable[Position]) -> Index:
        """Return the index with only what these parts need. The other files are retired."""
        kept: dict[Position, Part] = {}
        for position in wanted:
            part = self.readable.get(position)
            while part is not None and part.position not in kept:
                kept[part.position] = part
                part = None if part.link.full or part.base is None else self.readable[part.base]
        # A worker that holds the base of the oldest delta must be able to tell so.
        for base in [self.parts[part.base] for part in kept.values() if part.base is not None]:
            described = Link(base.link.sums, base.link.fingerprints)
            kept.setdefault(base.position, replace(base, link=described, base=None))
        index = replace(self, parts=dict(sorted(kept.items())))
        return index.retiring(file.name for file in self.files())

    def retiring(self, names: Iterable[str]) -> Index:
        """Return the index with these files retired, but for those that it needs."""
        needed = {file.name for file in self.files()}
        retired = dict.fromkeys(name for name in (*self.retired, *names) if name not in needed)
        return replace(self, retired=tuple(retired))


def version_number(version: SupportsIndex | None) -> int | None:
    """Check a number that a user gave. It may be a numpy integer or a tensor."""
    if version is None:
        return None
    if not isinstance(version, bool) and hasattr(version, "__index__"):
        version = operator.index(version)
    check_count("version", version, 0, 2**63 - 1)
    return operator.index(version)


def index_name(topic: str, rank: int) -> str:
    return (KEPT + _hex("index", rank, topic))[:_NAME_SIZE]


def file_prefix(topic: str, rank: int) -> str:
    """Return how the names of a rank's messages start, so that a listing finds them all."""
    return (KEPT + _hex("files", rank, topic))[:_PREFIX_SIZE]


def first_layout_names(series: str, turn: int) -> list[str]:
    """Return the names of the files that a publisher of layout 1 adds in this turn."""
    return [(KEPT + _hex(series, turn, kind))[:_NAME_SIZE] for kind in ("delta", "full")]


def _hex(*words: object) -> str:
    text = " ".join(map(str, words)).encode(errors="surrogatepass")
    return hashlib.sha256(text).hexdigest()
