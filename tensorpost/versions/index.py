"""A topic's index: the one file that is ever replaced, and whose replacement commits a version.

Each rank has its own, so ranks need no lock. A version has appeared once all its ranks list it.

Every other file is a message, and is written once, before the index names it. Its name follows from
the index's `series` and `turn`, and a file that is dropped is in `retired` until it is gone. So a
publisher can find all that a killed one left behind, without listing anything.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tensorpost.errors import DecodeError, printable
from tensorpost.message.decoder import decode
from tensorpost.message.encoder import encode
from tensorpost.transfer.provider import KEPT, is_kept
from tensorpost.wire.packing import malformed

_LAYOUT = 1
SUM_SIZE = 8
NO_BASE = -1


class File(NamedTuple):
    """A stored message. The digest of its head vouches for all of it."""

    name: str
    size: int
    head_size: int
    head_digest: bytes


@dataclass(frozen=True, slots=True)
class Record:
    """One rank's part of a version. With neither file, it only describes the base of a delta."""

    version: int
    ranks: int
    sums: bytes  # of each entry's bytes
    full: File | None = None
    delta: File | None = None
    base: int | None = None  # the version that `delta` applies to
    bases: list[int] | None = None  # each entry's position in that version, unless it is the same

    def sum(self, position: int) -> bytes:
        return self.sums[position * SUM_SIZE : (position + 1) * SUM_SIZE]

    def files(self) -> list[File]:
        return [file for file in (self.delta, self.full) if file is not None]


@dataclass(frozen=True, slots=True)
class Index:
    """What one rank has stored of a topic."""

    topic: str
    rank: int
    series: str  # random, and new whenever a topic starts from nothing
    turn: int  # how often the index has been replaced
    records: dict[int, Record]  # by version, oldest first
    retired: list[str]

    def next_names(self) -> tuple[str, str]:
        """For the delta and the full copy that the next turn may add."""
        return _name(self.series, self.turn + 1, "delta"), _name(self.series, self.turn + 1, "full")

    def chain(self, version: int) -> list[Record]:
        """The records from this version back to a full copy, or none if it cannot be read."""
        chain: list[Record] = []
        record = self.records.get(version)
        while record is not None:
            chain.append(record)
            if record.full is not None:
                return chain
            record = self.base_of(record)
        return []

    def base_of(self, record: Record) -> Record | None:
        return None if record.base is None else self.records.get(record.base)

    def adding(self, record: Record) -> Index:
        return replace(self, records={**self.records, record.version: record})

    def keeping(self, versions: Iterable[int], unremoved: list[str]) -> Index:
        """The next turn's index, with only what these versions need."""
        kept = {record.version: record for version in versions for record in self.chain(version)}
        for base in filter(None, map(self.base_of, list(kept.values()))):
            kept.setdefault(base.version, Record(base.version, base.ranks, base.sums))
        names = {file.name for record in kept.values() for file in record.files()}
        retired = [f.name for r in self.records.values() for f in r.files() if f.name not in names]
        records = dict(sorted(kept.items()))
        return replace(self, turn=self.turn + 1, records=records, retired=unremoved + retired)


def index_name(topic: str, rank: int) -> str:
    return _name("index", rank, topic)


def _name(*parts: object) -> str:
    text = " ".join(map(str, parts)).encode(errors="surrogatepass")
    return (KEPT + hashlib.sha256(text).hexdigest())[:32]


def appeared(index_of: Callable[[int], Index | None], after: int = -1) -> Iterator[Record]:
    """Rank 0's records of the versions that all their ranks have published, newest first."""

    def has(rank: int, record: Record) -> bool:
        index = index_of(rank)
        chain = index.chain(record.version) if index else []
        return bool(chain) and chain[0].ranks == record.ranks

    first = index_of(0)
    for record in reversed(first.records.values()) if first else ():
        if record.version > after and all(has(rank, record) for rank in range(record.ranks)):
            yield record


def pack_index(index: Index, key: bytes | None) -> bytes:
    rows = [
        {
            "version": record.version,
            "ranks": record.ranks,
            "sums": record.sums,
            "full": record.full and list(record.full),
            "delta": record.delta and list(record.delta),
            "base": record.base,
            "bases": record.bases,
        }
        for record in index.records.values()
    ]
    fields = {name: getattr(index, name) for name in ("topic", "rank", "series", "turn", "retired")}
    return encode({"layout": _LAYOUT, **fields, "versions": rows}, key=key)


def read_index(data: bytes, topic: str, rank: int, key: bytes | None, limits: Any) -> Index:
    """Raises DecodeError unless it is a well-formed index of this topic and rank."""
    fields = decode(data, key=key, limits=limits)
    match fields:
        case {"layout": int(layout)} if layout > _LAYOUT:
            raise DecodeError(f"the topic is stored in the layout {layout}; upgrade tensorpost")
        case {"topic": str(found), "rank": int(whose)} if (found, whose) != (topic, rank):
            raise DecodeError(
                f"the index of rank {whose} of {printable(repr(found))} was put in the place of "
                "this one; check who can write there, and any cache on the way"
            )
        case {
            "topic": str(),
            "rank": int(),
            "series": str(series),
            "turn": int(turn),
            "versions": [*rows],
            "retired": [*retired],
        } if all(type(name) is str and is_kept(name) for name in retired):
            records: dict[int, Record] = {}
            for row in rows:
                record = _read_record(row, records)
                records[record.version] = record
            return Index(topic, rank, series, turn, records, retired)
    raise malformed("it is not the index of a topic")


def _read_record(row: Any, earlier: dict[int, Record]) -> Record:
    match row:
        case {
            "version": int(version),
            "ranks": int(ranks),
            "sums": bytes(sums),
            "full": full,
            "delta": delta,
            "base": None | int() as base,
            "bases": None | list() as bases,
        } if version > next(reversed(earlier), -1) and ranks > 0:
            count = len(sums) // SUM_SIZE
            if base is None and delta is None:
                return Record(version, ranks, sums, _read_file(full))
            if base in earlier and delta is not None:
                most = len(earlier[base].sums) // SUM_SIZE
                positions = range(count) if bases is None else bases
                used = [at for at in positions if at != NO_BASE]
                fits = len(positions) == count and all(at in range(most) for at in used)
                if fits and all(type(at) is int for at in used) and len(set(used)) == len(used):
                    files = _read_file(full), _read_file(delta)
                    return Record(version, ranks, sums, *files, base, bases)
    raise malformed("a version in a topic's index has the wrong fields")


def _read_file(row: Any) -> File | None:
    match row:
        case None:
            return None
        case [str(name), int(size), int(head), bytes(digest)] if is_kept(name) and 0 < head <= size:
            return File(name, size, head, digest)
    raise malformed("a file in a topic's index has the wrong fields")
