"""A tree with nothing recomposed, and the paths in it. This needs no registry."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tensorpost.buffers.memory import Bytes
from tensorpost.errors import Aside, Path, show_path
from tensorpost.wire.tree import SET, TreeReader

EXTRA = Aside("extra")


@dataclass(slots=True, eq=False, repr=False)
class EntryNode:
    """A mention of an entry of the table."""

    index: int
    role: int
    ordinal: int

    def __repr__(self) -> str:
        return f"<array {self.index}>"


@dataclass(slots=True, eq=False, repr=False)
class TypedNode:
    """A value of a registered type, or a class."""

    name: str
    children: list[Any]  # none for a class; else the data, or a container's items and extra
    ordinal: int = 0

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.children))})"


class _Outliner(TreeReader):
    __slots__ = ("entry_count", "types")

    def __init__(self, types: Sequence[tuple[str, int]], entry_count: int) -> None:
        self.types = types
        self.entry_count = entry_count

    def entry(self, index: int, role: int) -> Any:
        if index >= self.entry_count:
            raise IndexError
        return EntryNode(index, role, self.count)

    def named_class(self, index: int) -> Any:
        return TypedNode(self.types[index][0], [])

    def typed(self, index: int, children: list[Any], ordinal: int) -> Any:
        return TypedNode(self.types[index][0], children, ordinal)

    def members(self, code: int, items: list[Any]) -> Any:
        return TypedNode("builtins.set" if code == SET else "builtins.frozenset", [items])


class Outline:
    def __init__(self, tree: Bytes, types: Sequence[tuple[str, int]], entry_count: int) -> None:
        self.root = _Outliner(types, entry_count).read(tree)

    def nodes(self) -> Iterator[tuple[list[Any], EntryNode | TypedNode]]:
        """Every entry and typed node in order, with its path, which is valid until the next."""
        path: list[Any] = []
        pending = [iter([(_HERE, self.root)])]
        lengths = [0]
        while pending:
            for step, node in pending[-1]:
                kind = type(node)
                if kind not in _BRANCHES:
                    continue
                del path[lengths[-1] :]
                if step is not _HERE:
                    path.append(step)
                if kind is EntryNode or kind is TypedNode:
                    yield path, node
                if kind is not EntryNode:
                    pending.append(_children(node))
                    lengths.append(len(path))
                    break
            else:
                pending.pop()
                lengths.pop()

    def entries(self) -> list[tuple[Path, EntryNode]]:
        return [(tuple(path), node) for path, node in self.nodes() if type(node) is EntryNode]

    def where(self, wanted: Callable[[Any], bool]) -> str:
        """The path of the first node that is wanted, as an error shows it."""
        return show_path(next((path for path, node in self.nodes() if wanted(node)), ()))


_HERE = object()
_BRANCHES = frozenset({list, tuple, dict, EntryNode, TypedNode})


def _children(node: Any) -> Iterator[tuple[Any, Any]]:
    if type(node) is TypedNode:
        yield from zip((_HERE, EXTRA), node.children, strict=False)
    elif type(node) is dict:
        for position, (key, value) in enumerate(node.items()):
            if type(key) in _BRANCHES:
                yield Aside(f"key {position}"), key
            yield _step(key), value
    else:
        yield from enumerate(node)


def _step(key: Any) -> Any:
    """A key as a path step that compares equal across messages."""
    if type(key) is tuple:
        return tuple(map(_step, key))
    if type(key) is TypedNode or type(key) is EntryNode:
        try:
            return Aside(repr(key))
        except (ValueError, RecursionError):
            return Aside("unprintable key")
    return Aside("nan") if key != key else key
