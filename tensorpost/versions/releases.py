"""Which parts of the ranks make up a version, and which run a publisher belongs to.

Parts join if they have the same series, number, count of ranks and run, and if no owner among them
has ousted another. A new owner of a rank ousts those who have shared a version with its
predecessor, unless it knows that they are of its own run. So the ranks need no barrier: however
their starts and their publishes interleave with those of an earlier job, the two are not mixed.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tensorpost.engine import Link
from tensorpost.versions.index import Index, Part, Position

IndexOf = Callable[[int], Index | None]  # gives the same index of a rank each time


class Release(NamedTuple):
    """A version that has appeared, with the index of each of its ranks."""

    position: Position
    indexes: list[Index]

    @property
    def parts(self) -> list[Part]:
        return [index.parts[self.position] for index in self.indexes]

    @property
    def order(self) -> tuple[int, int]:
        """This rises from each version to the next, across a rewind or a lost index too."""
        return self.parts[0].since, self.position.version

    @property
    def identity(self) -> object:
        """This is equal for two releases only if they are the same publication."""
        return self.order, [part.owner for part in self.parts]

    def chains(self) -> list[list[Link]]:
        return [index.chain(self.position) for index in self.indexes]


def appeared(index_of: IndexOf) -> Iterator[Release]:
    """Yield the versions that all their ranks have published, newest first."""
    first = index_of(0)
    for position, part in reversed(first.readable.items()) if first else ():
        indexes = []
        for rank in range(part.ranks):
            index = index_of(rank)
            other = index.readable.get(position) if index else None
            if index is None or other is None or (other.ranks, other.run) != (part.ranks, part.run):
                break
            indexes.append(index)
        else:
            release = Release(position, indexes)
            owners = {part.owner for part in release.parts}
            if all(i.owner not in owners or i.ousted.isdisjoint(owners) for i in indexes):
                yield release


def why_not_appeared(index_of: IndexOf) -> str | None:
    """Say what the newest part of rank 0 is waiting for, if it is waiting."""
    first = index_of(0)
    part = first.last if first else None
    newest = next((release.position for release in appeared(index_of)), None)
    if first is None or part is None or part.position == newest:
        return None
    waits = f"version {part.position.version} has not appeared, since"
    for rank in range(1, part.ranks):
        index = index_of(rank)
        other = index.readable.get(part.position) if index else None
        last = index.last if index else None
        if other is None and last and last.position.version == part.position.version:
            return (
                f"{waits} rank {rank} has that number only in another series; all ranks must "
                "restart, rewind and clear together"
            )
        if other is None:
            return f"{waits} rank {rank} has not published it"
        if other.ranks != part.ranks:
            return f"{waits} ranks 0 and {rank} differ in world_size="
    return f"{waits} its parts are of different runs; give all ranks of a job the same run="


def run_of_process_group(world_size: int) -> str | None:
    """Return an ID that all processes of torch's default group get, with no collective call.

    The first to ask leaves a random one in the group's store. A group that is smaller than
    `world_size` cannot hold all the ranks, so it says nothing about them.
    """
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return None
    if dist.get_world_size() < world_size:
        return None
    # torchrun keeps its store when it restarts the workers. Each node counts its own restarts, so
    # the count can tell the attempts apart only if there is one node.
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if is_one_node else ""
    store = dist.distributed_c10d._get_default_store()
    found: bytes = store.compare_set(f"tensorpost/run/{attempt}", "", os.urandom(16).hex())
    return found.decode()
