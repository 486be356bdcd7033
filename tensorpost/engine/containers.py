"""Containers: what a feature supplies to `read` and `write`.

A container says where a value's tree and bytes lie, and knows nothing of what they mean. The engine
does all the rest, so every option works alike for messages, files, folders of ranks and topics.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tensorpost.arrays.leaves import Leaf
from tensorpost.engine.reading.joining import merged
from tensorpost.engine.reading.plan import Read, ReadPlan
from tensorpost.engine.reading.sums import have_same_bytes
from tensorpost.engine.writing.flatten import Flattened
from tensorpost.engine.writing.layout import Layout
from tensorpost.transfer.download import Controls
from tensorpost.wire.message import Message
from tensorpost.wire.nodes import ArrayNode, Node

T = TypeVar("T")
Bodies = Sequence[tuple[str | None, Sequence[int]]]  # each body's reference, and its leaves


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    """What one call to `read` wants of a container. Nothing has been written yet."""

    root: Node  # the outline of the result, after select= and rename=
    reads: ReadPlan  # every read, of new arrays and of those in into=
    in_place: ReadPlan  # those of `reads` that fill arrays which the caller already had
    leaf_of: Callable[[Read], Leaf | None]  # a read's destination, to read back; None for bytes


class ReadContainer(ABC):
    """A stored value, as one or more messages whose bodies can be read."""

    holds_entries = True
    """Each entry's bytes lie where its message says. If they do not, define `deliver`."""

    sets_items = False
    """A strict read also makes the containers of `into=` follow the value's other items."""

    @abstractmethod
    def messages(self) -> Sequence[Message]:
        """Return the checked heads, each with its attached body and the source of its others.

        A source may be a URL or a path. A message that has none is read from `source=`.
        """

    def join(self, outlines: list[Node]) -> Node:
        """Make one outline of the messages' outlines. By default, they are the parts of ranks."""
        return merged(outlines) if len(outlines) > 1 else outlines[0]

    def check_wanted(self, root: Node, controls: Controls) -> None:  # noqa: B027 - optional
        """Raise if the part that `select=` leaves cannot be read. Nothing is written yet."""

    def are_equal(self, first: ArrayNode, second: ArrayNode, controls: Controls) -> bool | None:
        """Tell whether two arrays have the same elements. None means that it cannot be told."""
        return have_same_bytes(first, second, controls)

    def deliver(self, plan: Plan, controls: Controls) -> None:
        """Carry out the plan's reads. It is called only if `holds_entries` is false."""
        raise NotImplementedError


class WriteContainer(ABC, Generic[T]):
    """A place for a value. `write` returns what `store` returns."""

    is_in_memory = False
    """`store` only computes, and waits for nothing."""

    def bodies(self, flat: Flattened) -> Bodies | None:
        """Say which leaves lie in which body, if the container keeps all bodies itself.

        The leaves then have no encoding but C order, and a `Lazy` among them is not fetched yet.
        With None, the engine divides them between the attached body and the provider, and applies
        the config's encodings.
        """
        return None

    @abstractmethod
    def store(self, layout: Layout) -> T:
        """Store the layout's head and bodies, or return an object that stores them later.

        No array has been read for them yet.
        """
