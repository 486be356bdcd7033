"""`Lazy`, as users and the encoder see it. The decoder supplies the behaviour."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from types import EllipsisType
from typing import Any, NoReturn, Protocol

from tensorpost.errors import UsageError
from tensorpost.wire.outline import ArrayNode, TypedNode
from tensorpost.wire.specs import ArraySpec
from tensorpost.wire.table import Entry


class Lazy:
    """An array, or a value made of arrays, that has not been downloaded yet.

    `decode(lazy=True)` gives these. `tensorpost.fetch` resolves all those in a tree at once.
    """

    __slots__ = ("__weakref__",)
    __iter__ = None

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The array's shape, or None if the value is no plain array."""
        return None

    @property
    def dtype(self) -> Any:
        """The array's dtype in its own library, or None if the value is no plain array."""
        return None

    @property
    def nbytes(self) -> int:
        """The size of the arrays that `fetch` would give."""
        raise NotImplementedError

    def fetch(self, into: object = None, *, cast: bool = False) -> Any:
        """Download the value. Each call gives a new one, unless it is given a destination.

        Args:
            into: An array to fill, or a `Shard`, for which only its own box is read.
            cast: Convert to the dtype of `into`.
        """
        raise NotImplementedError

    def __getitem__(self, rows: slice | tuple[slice | EllipsisType, ...]) -> Any:
        """Download a part of an array, given a range on any of its axes: `lazy[:, 128:256]`."""
        raise UsageError("only a Lazy array has rows; call fetch() on this one")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        """Without this, numpy would silently wrap it in an array of objects."""
        raise UsageError("a Lazy holds no data; call its fetch() first")

    def close(self) -> None:
        """Tell the provider that this value is not needed."""
        raise NotImplementedError


class Origin(Protocol):
    """The call to `decode` that a lazy array came from."""

    lease: Any
    controls: Any
    bases: dict[Entry, Any]

    def receive(self, nodes: Iterable[ArrayNode], controls: Any = None) -> Any:
        """Download these arrays. Return something whose `value(node)` gives each."""


class PendingArray(Lazy):
    """An array or a run of bytes. `spec` is what it will have once `arrays=` is applied."""

    __slots__ = ("attributes", "hold", "node", "origin", "spec")
    attributes: dict[str, object] | None  # those of a tensor, which may hold lazies
    hold: Any  # on the lease, if it is a reference
    node: ArrayNode
    origin: Origin
    spec: ArraySpec

    @property
    def identity(self) -> Hashable:
        """The same for lazy arrays that are tied."""
        return self.node.key


class PendingValue(Lazy):
    """A value that cannot be recomposed yet. The children of `node` are live, and hold lazies."""

    __slots__ = ("node",)
    node: TypedNode
