"""The entries of the table: one for each memory, however many objects and mentions it has."""

from __future__ import annotations

from collections.abc import Hashable

from tensorpost.arrays.lazy import PendingArray
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.views import find_views, may_hold_views
from tensorpost.engine.writing.forwarding import LazyLeaf
from tensorpost.errors import Path
from tensorpost.wire.views import View


class Entries:
    """The leaves of a walk, in the order of their first mentions.

    Attributes:
        exact: The indices of the leaves inside built-in types, which nothing may round.
        tiles: The indices of the leaves that are parts of shard nodes.
        paths: The first path of each leaf, if the walk was asked for them.
    """

    __slots__ = ("_aliases", "_indices", "_owners", "exact", "leaves", "paths", "tiles")

    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self.paths: list[Path] = []
        self.exact: set[int] | None = None
        self.tiles: set[int] | None = None
        self._indices: dict[Hashable, int] = {}  # by the leaves' keys
        self._owners: list[object] = []  # the first object of each leaf
        self._aliases: dict[int, dict[Hashable, tuple[int, object]]] | None = None

    def index_of(self, leaf: Leaf, owner: object, is_exact: bool) -> int:
        """The entry for a leaf, which holds the elements of the object `owner`."""
        index = count = len(self.leaves)
        key = leaf.key
        if key is None and leaf.spec.is_array:  # it is empty, so it has no memory to be known by
            key = id(owner), leaf.spec.packed
        if key is not None:
            index = self._indices.setdefault(key, count)
        if index == count:
            self.leaves.append(leaf)
            self._owners.append(owner)
        elif type(leaf) is LazyLeaf:
            self.leaves[index].value += leaf.value
        if is_exact:
            if self.exact is None:
                self.exact = set()
            self.exact.add(index)
        return index

    def add_tile(self, index: int) -> None:
        if self.tiles is None:
            self.tiles = set()
        self.tiles.add(index)

    def alias_of(self, index: int, owner: object) -> int:
        """The number of an object among those over an entry's memory. The first has 0."""
        first = self._owners[index]
        if first is owner:
            return 0
        if self._aliases is None:
            self._aliases = {}
        known = self._aliases.setdefault(index, {_identity(first): (0, first)})
        return known.setdefault(_identity(owner), (len(known), owner))[0]

    def views(self) -> dict[int, View]:
        """The leaves that lie inside others.

        A library may share memory behind its users' backs, as pandas does until one of two frames
        is written. So the arrays inside its types stay apart, as do the tiles that ranks join.
        """
        if len(self.leaves) < 2 or not may_hold_views(self.leaves):
            return {}
        return find_views(self.leaves, {*(self.exact or ()), *(self.tiles or ())})


def _identity(owner: object) -> Hashable:
    """Each mention of a lazy array is a `Lazy` of its own, though all stand for one object."""
    return (owner.node.flags, owner.node.alias) if isinstance(owner, PendingArray) else id(owner)
