"""Joining the outlines of several ranks into one, whose arrays are whole.

The ranks' outlines are followed side by side. Dicts get the keys of all ranks, and the shards at
one path become the pieces of one array. Any other value is taken from one rank. No outline is
changed, because a rank may hold one node at several paths where the others hold different ones.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from copy import copy
from operator import is_

from tensorpost.errors import DecodeError, Path, show_path
from tensorpost.registry.node_types import BoundType
from tensorpost.wire.boxes import whole
from tensorpost.wire.budget import OBJECT_COST, spend
from tensorpost.wire.dtypes import show_dtype
from tensorpost.wire.nodes import ArrayNode, Node, TypedNode
from tensorpost.wire.paths import NODES, keyed_steps
from tensorpost.wire.specs import make_spec
from tensorpost.wire.table import TENSORS

Parts = dict[int, Node]  # what each rank has at one path, by rank and in rising order
_Merging = Generator[tuple[object, Parts], Node, Node]  # yields a step, and is sent its node


def merged(roots: Sequence[Node], prefer: int = 0) -> Node:
    """Return one outline with every rank's keys and shards.

    A value that is no shard comes from the rank `prefer`, or else from the lowest rank that has it.
    """
    return Merger(prefer).merge(roots)


class Merger:
    """Joins outlines, and notes in `rivals` the whole arrays that it passed over for each one."""

    def __init__(self, prefer: int = 0) -> None:
        self._prefer = prefer
        self._done: dict[tuple[int, ...], Node] = {}  # by the ids of the parts
        self._path: list[object] = []
        self._opaque = 0  # how many values of other libraries, such as frames, we are inside
        self.rivals: dict[ArrayNode, list[ArrayNode]] = {}

    def merge(self, roots: Sequence[Node]) -> Node:
        """Return the joined outline. It keeps its own stack, so any depth is fine."""
        stack = [self._merge(dict(enumerate(roots)))]
        node: Node = None
        while True:
            try:
                step, parts = stack[-1].send(node)
            except StopIteration as stop:
                stack.pop()
                if not stack:
                    root: Node = stop.value
                    return root
                node = stop.value
                self._path.pop()
            else:
                self._path.append(step)
                stack.append(self._merge(parts))
                node = None

    def _merge(self, parts: Parts) -> _Merging:
        shards = (part for part in parts.values() if type(part) is ArrayNode and part.is_shard)
        chosen = next(shards, parts.get(self._prefer, next(iter(parts.values()))))
        if type(chosen) not in NODES:
            return chosen
        parts = {rank: part for rank, part in parts.items() if _are_alike(part, chosen)}
        key = (id(chosen), *map(id, parts.values()))
        if key not in self._done:
            spend(OBJECT_COST * len(parts))  # ranks that share nodes differently multiply the keys
            if isinstance(chosen, ArrayNode):
                arrays = [part for part in parts.values() if isinstance(part, ArrayNode)]
                self._done[key] = self._array(chosen, arrays)
            elif isinstance(chosen, dict):
                yield from self._dict(key, chosen, parts)
            elif isinstance(chosen, TypedNode):
                yield from self._typed(key, chosen, parts)
            elif isinstance(chosen, (list, tuple)):
                yield from self._sequence(key, chosen, parts)
        return self._done[key]

    def _array(self, chosen: ArrayNode, parts: list[ArrayNode]) -> ArrayNode:
        if chosen.is_shard:
            return joined(parts, self._where())
        if chosen.spec.is_array and not self._opaque and len(parts) > 1:
            self.rivals.setdefault(chosen, []).extend(part for part in parts if part is not chosen)
        return chosen

    # Each container is entered in `_done` before its items are, so that a cycle finds it. If its
    # items then turn out to be the chosen rank's, that rank's node is kept, with its sharing.

    def _dict(self, key: tuple[int, ...], chosen: dict[Node, Node], parts: Parts) -> _Merging:
        result: dict[Node, Node] = {}
        self._done[key] = result
        groups: dict[object, tuple[Node, Parts]] = {}
        for rank, part in parts.items():
            assert isinstance(part, dict)
            for step, name, item in keyed_steps(part):
                groups.setdefault(step, (name, {}))[1][rank] = item
        for step, (name, items) in groups.items():
            result[name] = yield step, items
        if list(result) == list(chosen) and all(map(is_, result.values(), chosen.values())):
            self._done[key] = chosen
        return None

    def _sequence(
        self, key: tuple[int, ...], chosen: list[Node] | tuple[Node, ...], parts: Parts
    ) -> _Merging:
        items: list[Node] = []
        if type(chosen) is list:
            self._done[key] = items
        sequences = {r: part for r, part in parts.items() if isinstance(part, (list, tuple))}
        for index in range(len(chosen)):
            items.append((yield index, {rank: part[index] for rank, part in sequences.items()}))
        if all(map(is_, items, chosen)):
            self._done[key] = chosen
        else:
            self._done.setdefault(key, tuple(items))
        return None

    def _typed(self, key: tuple[int, ...], chosen: TypedNode, parts: Parts) -> _Merging:
        self._done[key] = chosen
        if isinstance(chosen.kind, BoundType):
            is_opaque = chosen.kind.binding.decomposer.exact and chosen.name not in TENSORS
        elif chosen.name in ("builtins.set", "builtins.frozenset"):
            return None
        else:
            is_opaque = False
        result = self._done[key] = copy(chosen)
        typed = {rank: part for rank, part in parts.items() if isinstance(part, TypedNode)}
        result.children = []
        self._opaque += is_opaque
        for index in range(len(chosen.children)):
            children: Parts = {rank: part.children[index] for rank, part in typed.items()}
            result.children.append((yield _NO_STEP, children))
        self._opaque -= is_opaque
        if all(map(is_, result.children, chosen.children)):
            self._done[key] = chosen
        return None

    def _where(self) -> Path:
        return tuple(step for step in self._path if step is not _NO_STEP)


_NO_STEP = object()  # a typed node adds none to a path


def _are_alike(part: object, chosen: object) -> bool:
    """Lists of other lengths and objects of other types are other values, and are not joined."""
    if type(part) is not type(chosen):
        return False
    if isinstance(part, TypedNode) and isinstance(chosen, TypedNode):
        return part.name == chosen.name and len(part.children) == len(chosen.children)
    if isinstance(part, (list, tuple)) and isinstance(chosen, (list, tuple)):
        return len(part) == len(chosen)
    return True


def joined(parts: Sequence[ArrayNode], path: Path) -> ArrayNode:
    """Return the whole array of which these are boxes."""
    first = parts[0]
    for part in parts:
        if (part.spec.dtype, part.shape) != (first.spec.dtype, first.shape):
            found = (f"{show_dtype(node.spec.dtype)}{list(node.shape)}" for node in (first, part))
            raise DecodeError(
                f"the shards of {show_path(path)} are of {' and of '.join(found)}; "
                "pass the messages of one step of one job"
            )
    pieces = [piece for part in parts for piece in part.pieces]
    pieces = [piece for piece in pieces if piece.entry.spec.nbytes] or pieces  # these are not tied
    spec = make_spec(first.spec.kind, first.spec.dtype, first.shape)
    key = frozenset((piece.entry, piece.box) for piece in pieces)
    return first.replace(spec=spec, pieces=pieces, box=whole(first.shape), is_shard=False, key=key)
