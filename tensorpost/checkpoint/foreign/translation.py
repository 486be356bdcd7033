"""Translate a pickle's record into a value that the engine can write as a tree.

The result is made of plain values, of typed nodes, and of leaves that lie in the file. It shares
what the record shares, and has its cycles. So each container is made empty first and filled later,
which also keeps the depth of the record off Python's stack.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from tensorpost.checkpoint.foreign.files import Extent
from tensorpost.checkpoint.foreign.leaves import FileLeaf
from tensorpost.checkpoint.foreign.nodes import FileArray, Members, Pairs, Typed, run_of
from tensorpost.checkpoint.foreign.records import Call, MutableExtent, Name, Storage, spend
from tensorpost.checkpoint.foreign.reductions.table import named, reduced
from tensorpost.checkpoint.foreign.reductions.torch_tensors import storage_node
from tensorpost.wire.node_type import NodeType
from tensorpost.wire.nodes import TypedNode
from tensorpost.wire.tree import add_keys

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def translate(record: object) -> object:
    """Return the value that stands for `record`. It runs no code that the record names."""
    return _Translation().run(record)


class _Translation:
    """One pass over a record."""

    def __init__(self) -> None:
        self._done: dict[int, tuple[object, object]] = {}  # each part is held, to keep its id
        self._unfilled: deque[Callable[[], object]] = deque()
        self._types: dict[tuple[str, int], NodeType] = {}

    def run(self, record: object) -> object:
        root = self._value(record)
        while self._unfilled:
            self._unfilled.popleft()()
        return root

    def _value(self, part: object) -> object:
        if type(part) in _SCALARS:
            return part
        found = self._done.get(id(part))
        if found is None:
            found = self._done[id(part)] = part, self._make(part)
        return found[1]

    def _values(self, parts: list[object]) -> list[object]:
        spend(len(parts))
        return [part if type(part) in _SCALARS else self._value(part) for part in parts]

    def _later(self, parts: list[object], store: Callable[[list[object]], object]) -> None:
        self._unfilled.append(lambda: store(self._values(parts)))

    def _make(self, part: object) -> object:
        match part:
            case Call():
                return self._value(reduced(part))
            case list():
                items: list[object] = []
                self._later(part, items.extend)
                return items
            case tuple():
                return self._tuple(part)
            case dict():
                return self._make(Pairs([half for pair in part.items() for half in pair]))
            case Pairs():
                mapping: dict[object, object] = {}
                self._later(part.halves, lambda both: add_keys(mapping, both[::2], both[1::2]))
                return mapping
            case Members(is_frozen=True):
                return frozenset(add_keys(set(), self._values(part.items)))
            case Members():
                members: set[object] = set()
                self._later(part.items, partial(add_keys, members))
                return members
            case Typed():
                return self._node(part)
            case Name():
                return self._value(named(part))
            case FileArray():
                leaf = FileLeaf(part)
                leaf.held_attributes = self._value(part.attributes)  # type: ignore[assignment]
                return leaf
            case Extent():
                return self._value(run_of(part, "bytes"))
            case MutableExtent():
                return self._value(run_of(part.extent, "bytearray"))
            case Storage():
                return self._value(storage_node(part))
        return part  # a short bytearray, or an object that a reduction has made itself

    def _tuple(self, outer: tuple[object, ...]) -> object:
        """A tuple cannot be filled later, so those inside it are made first, without recursion."""
        pending = [outer]
        while pending:
            inner = [p for p in pending[-1] if type(p) is tuple and id(p) not in self._done]
            spend(len(pending[-1]))
            if inner:
                pending += inner
            elif id(part := pending.pop()) not in self._done:
                self._done[id(part)] = part, tuple(self._values(list(part)))
        return self._done[id(outer)][1]

    def _node(self, part: Typed) -> TypedNode:
        kind = part.name, part.version
        if kind not in self._types:
            self._types[kind] = NodeType(*kind)
        node = TypedNode(self._types[kind], [])
        self._later(part.arguments, partial(setattr, node, "arguments"))
        self._later(part.children, partial(setattr, node, "children"))
        return node
