"""An index as a message, in layout 2 or, for reading, in layout 1. See docs/format-topics.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorpost.engine import NO_BASE, SUM_SIZE, File, Link
from tensorpost.errors import CorruptError, DecodeError, brief
from tensorpost.message.decoder import decode
from tensorpost.message.encoder import encode
from tensorpost.transfer.provider import is_kept
from tensorpost.versions.index import START, Index, Part, Position, first_layout_names
from tensorpost.wire.budget import OBJECT_COST, Budget, spend
from tensorpost.wire.limits import Limits
from tensorpost.wire.message import open_message
from tensorpost.wire.packing import malformed

_LAYOUT = 2
_FIRST_FIELDS = "version", "ranks", "sums", "full", "delta", "bases"  # of a row of layout 1


def pack_index(index: Index, key: bytes | None) -> bytes:
    rows = [
        {
            "series": part.position.series,
            "version": part.position.version,
            "since": part.since,
            "ranks": part.ranks,
            "owner": part.owner,
            "run": part.run,
            "sums": part.link.sums,
            "fingerprints": part.link.fingerprints,
            "full": part.link.full and list(part.link.full),
            "delta": part.link.delta and list(part.link.delta),
            "base": part.base and list(part.base),
            "bases": part.link.bases,
        }
        for part in index.parts.values()
    ]
    fields = {
        "layout": _LAYOUT,
        "topic": index.topic,
        "rank": index.rank,
        "owner": index.owner,
        "claimed": index.claimed,
        "turn": index.turn,
        "run": index.run,
        "has_shared": index.has_shared,
        "ousted": sorted(index.ousted),
        "settled": list(index.settled),
        "retired": list(index.retired),
        "versions": rows,
    }
    return encode(fields, key=key, shared=False)


def read_index(data: bytes, topic: str, rank: int, key: bytes | None, limits: Limits) -> Index:
    """Parse and check an index of this topic and rank.

    Raises:
        CorruptError: The index is damaged, so a publisher may replace it.
        DecodeError: It is whole, but needs another key, higher limits or a later release.
    """
    if any(entry.encoding for entry in open_message(data, limits, key).table.entries):
        raise malformed("a topic's index is never compressed")
    fields = decode(data, key=key, limits=limits)
    match fields:
        case {"layout": int(layout)} if layout > _LAYOUT:
            raise DecodeError(
                f"the topic is stored in the layout {brief(layout)}; upgrade tensorpost"
            )
        case {"topic": str(found), "rank": int(whose)} if (found, whose) != (topic, rank):
            raise CorruptError(
                f"the index of rank {brief(whose)} of {brief(found)} was put in the place of "
                "this one; check who can write there, and any cache on the way"
            )
        case {"layout": int(1), "series": str(owner), "turn": int(turn), "retired": [*retired]}:
            retired += first_layout_names(owner, turn + 1) if abs(turn) < 2**63 else []
            fields = _upgraded({**fields, "retired": retired}, owner)
    match fields:
        case {
            "topic": str(),
            "rank": int(),
            "owner": str(owner),
            "claimed": int(claimed),
            "turn": int(turn),
            "run": None | str() as run,
            "has_shared": bool(has_shared),
            "ousted": [*ousted],
            "settled": [int(series), int(version)],
            "retired": [*retired],
            "versions": [*rows],
        } if _are_names(ousted, retired) and max(abs(turn), abs(version)) < 2**63:
            with Budget(limits, len(data)):
                parts, settled = _read_parts(rows), Position(series, version)
            state = tuple(retired), settled, run, has_shared, frozenset(ousted)
            return Index(topic, rank, owner, claimed, turn, parts, *state)
    raise malformed("it is not the index of a topic")


def _are_names(ousted: list[Any], retired: list[Any]) -> bool:
    return all(type(name) is str for name in (*ousted, *retired)) and all(map(is_kept, retired))


def _upgraded(fields: Mapping[str, object], owner: str) -> Mapping[str, object]:
    """Give an index of layout 1 the fields of layout 2. All its versions are of one series."""
    rows = fields.get("versions")
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        return {}
    added = {"series": 0, "since": 0, "owner": owner, "run": None, "fingerprints": b""}
    bases = [None if row.get("base") is None else [0, row["base"]] for row in rows]
    rows = [
        {**{name: row.get(name) for name in _FIRST_FIELDS}, **added, "base": base}
        for row, base in zip(rows, bases, strict=True)
    ]
    state = {"claimed": 0, "run": None, "has_shared": False, "ousted": [], "settled": list(START)}
    return {**fields, **state, "owner": owner, "versions": rows}


def _read_parts(rows: list[object]) -> dict[Position, Part]:
    parts: dict[Position, Part] = {}
    for row in rows:
        part = _read_part(row, parts)
        parts[part.position] = part
    names = [file.name for part in parts.values() for file in part.link.files()]
    if len(set(names)) < len(names):  # or one small file could be applied any number of times
        raise malformed("a topic's index names one file twice")
    return parts


def _read_part(row: object, earlier: dict[Position, Part]) -> Part:
    match row:
        case {
            "series": int(series),
            "version": int(version),
            "since": int(since),
            "ranks": int(ranks),
            "owner": str(owner),
            "run": None | str() as run,
            "sums": bytes(sums),
            "fingerprints": bytes(fingerprints),
            "full": full,
            "delta": delta,
            "base": None | [int(), int()] as base,
            "bases": None | list() as bases,
        } if ranks > 0 and 0 <= version < 2**63 and len(fingerprints) in (0, len(sums)):
            # Many rows may name one long list, and each is checked and followed on its own.
            spend(OBJECT_COST * (len(sums) // SUM_SIZE + len(bases or ())))
            position, base = Position(series, version), base and Position(*base)
            link = Link(sums, fingerprints, _read_file(full), _read_file(delta), base and bases)
            if base is None:
                fits = delta is None
            else:
                fits = base in earlier and delta is not None and _fits(link, earlier[base].link)
            if fits and position > next(reversed(earlier), START):
                return Part(position, since, ranks, owner, run, link, base)
    raise malformed("a version in a topic's index has the wrong fields")


def _fits(link: Link, base: Link) -> bool:
    """Tell whether each entry has a base of its own, or none."""
    if link.bases is None:
        return len(link.sums) <= len(base.sums)
    if any(type(at) is not int for at in link.bases):
        return False
    used = [at for at in link.bases if at != NO_BASE]
    return (
        len(link.bases) * SUM_SIZE == len(link.sums)
        and all(0 <= at * SUM_SIZE < len(base.sums) for at in used)
        and len(set(used)) == len(used)
    )


def _read_file(row: object) -> File | None:
    match row:
        case None:
            return None
        case [str(name), int(size), int(head), bytes(digest)] if is_kept(name) and 0 < head <= size:
            return File(name, size, head, digest)
    raise malformed("a file in a topic's index has the wrong fields")
