"""A chain of versions as plain data, and the cheapest route along it for one entry."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

SUM_SIZE = 8
NO_BASE = -1


class File(NamedTuple):
    """A stored message. The digest of its head vouches for all of it."""

    name: str
    size: int
    head_size: int
    head_digest: bytes


@dataclass(frozen=True, slots=True)
class Link:
    """One version of a message. With neither file, it only describes the base of a delta."""

    sums: bytes  # the xxh3 sum of each entry's decoded bytes
    fingerprints: bytes  # the checksum of each that a device can compute, or empty
    full: File | None = None
    delta: File | None = None
    bases: Sequence[int] | None = None  # each entry's position in the delta's base, if any moved

    def sum(self, position: int) -> bytes:
        return self.sums[position * SUM_SIZE : (position + 1) * SUM_SIZE]

    def checksums(self, position: int) -> tuple[bytes, bytes]:
        """Return both checksums by which an entry of this version can be recognised."""
        start = position * SUM_SIZE
        return self.sum(position), self.fingerprints[start : start + SUM_SIZE]

    def files(self) -> list[File]:
        return [file for file in (self.delta, self.full) if file is not None]


Chain = Sequence[Link]  # the wanted version first; each link's delta applies to the next link


class Step(NamedTuple):
    """One entry of one stored message."""

    file: File
    position: int
    is_full: bool


class Way(NamedTuple):
    """The result of `cheapest`: the steps to an entry, newest first.

    They start from the array with the checksum `start`, or with None from nothing. A `Route` adds
    the arrays that a way starts from and ends in.
    """

    start: bytes | None
    steps: list[Step]


def cheapest(
    chain: Chain, position: int, holds: Callable[[bytes], bool], avoided: Container[File]
) -> Way | None:
    """Walk back until a version that is held, or until the deltas cost more than a full copy.

    Return None if every way leads through one of the `avoided` files.
    """
    steps: list[Step] = []
    from_full: Way | None = None
    allowance = 0  # the size of the nearest full copy, less the deltas that would replace it
    for depth, link in enumerate(chain, 1):
        if held := next(filter(holds, link.checksums(position)), None):
            return Way(held, steps)
        if from_full is None and link.full is not None and link.full not in avoided:
            from_full = Way(None, [*steps, Step(link.full, position, True)])
            allowance = link.full.size
        if link.delta is None or depth == len(chain):
            break
        before = position if link.bases is None else link.bases[position]
        allowance -= link.delta.size
        if from_full is not None and allowance < 0:
            break
        # A delta that leaves this entry as it was is skipped.
        if before == NO_BASE or chain[depth].sum(before) != link.sum(position):
            if link.delta in avoided:
                break
            steps.append(Step(link.delta, position, False))
        if before == NO_BASE:
            return Way(None, steps)
        position = before
    return from_full
