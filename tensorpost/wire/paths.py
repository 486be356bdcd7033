"""Paths: the keys and positions that lead from the root of an outline to a node.

A typed node adds no step: a path goes on in its data, or in a container's items. Everything here
visits a shared node once, so its time is linear in the size of the outline.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorpost.buffers.cursor import Memo
from tensorpost.errors import Aside, Path, show_path
from tensorpost.wire.boxes import show_box
from tensorpost.wire.budget import spend
from tensorpost.wire.nodes import NODES as NODES
from tensorpost.wire.nodes import ArrayNode, Node, Piece, TypedNode, parts_of_node

EXTRA, ARGUMENTS, ATTRIBUTES = Aside("extra"), Aside("arguments"), Aside("attributes")

_HERE = object()  # no step
_MAX_WRAPPERS = 256
_STEP_COST = 8
_KEY_PARTS = 1024
_TYPED_PARTS = 16  # an object counts as this many, since it may lead to all of a graph
_NAMELESS = Aside("key")  # a key that holds an array, or has more parts, goes by its position


def children(node: object) -> Iterator[tuple[object, Node]]:
    """Each child of a node, with the step to it."""
    if type(node) is TypedNode:
        if node.arguments:
            yield ARGUMENTS, node.arguments
        yield from zip((_HERE, EXTRA), node.children, strict=False)
    elif type(node) is dict:
        for position, (step, key, value) in enumerate(keyed_steps(node)):
            if type(key) in NODES:
                yield Aside(f"key {position}"), key
            yield step, value
    elif type(node) is list or type(node) is tuple:
        yield from enumerate(node)
    elif type(node) is ArrayNode and node.attributes is not None:
        yield ATTRIBUTES, node.attributes


def keyed_steps(node: dict[Node, Node]) -> Iterator[tuple[object, Node, Node]]:
    """The step, key and value of each item. Of keys that look alike, all but one go by position."""
    taken: set[object] = {_NAMELESS}
    for position, (key, value) in enumerate(node.items()):
        if type(key) is str:
            yield key, key, value
        else:
            step = step_of(key)
            yield Aside(f"value {position}") if step in taken else step, key, value
            taken.add(step)


def unwrapped(node: Node) -> Node:
    """What a path goes on in: the data of a typed node that is no container."""
    for _ in range(_MAX_WRAPPERS):
        if type(node) is not TypedNode or len(node.children) != 1:
            break
        node = node.children[0]
    return node


def steps(node: Node) -> dict[object, Node]:
    """The nodes that are one step from this one. No path goes on in a tensor's attributes."""
    node = unwrapped(node)
    found = {} if type(node) is ArrayNode else dict(children(node))
    if _HERE in found:
        found = {**dict(children(found.pop(_HERE))), **found}
        found.pop(_HERE, None)
    return found


def nodes(root: object) -> Iterator[tuple[list[object], Node]]:
    """Every node in order, with its first path, which is valid until the next."""
    path: list[object] = []
    pending: list[Iterator[tuple[object, Any]]] = [iter([(_HERE, root)])]
    lengths = [0]
    seen = set()
    while pending:
        for step, node in pending[-1]:
            if type(node) not in NODES or id(node) in seen:
                continue
            seen.add(id(node))
            del path[lengths[-1] :]
            if step is not _HERE:
                path.append(step)
            yield path, node
            if type(node) is not ArrayNode or node.attributes is not None:
                pending.append(children(node))
                lengths.append(len(path))
                break
        else:
            pending.pop()
            lengths.pop()


def array_nodes(root: object) -> list[ArrayNode]:
    """Every mention of an array or a run of bytes, in order. It is quicker than `arrays`."""
    found, seen, pending = [], Memo(), [root]
    while pending:
        node = pending.pop()
        if type(node) in NODES and seen.meet(node, 0) < 0:
            if type(node) is ArrayNode:
                found.append(node)
                if node.attributes is None:
                    continue
            pending += reversed(parts_of_node(node))
    return found


def arrays(root: object) -> list[tuple[Path, ArrayNode]]:
    """Every mention of an array or a run of bytes, with its first path."""
    found = []
    for path, node in nodes(root):
        if type(node) is ArrayNode:
            if len(path) > _MAX_WRAPPERS:
                spend(_STEP_COST * len(path))
            found.append((tuple(path), node))
    return found


def pieces(root: object) -> list[tuple[Path, Piece]]:
    """Every mention of an entry. A tile's path ends with its box."""
    return [
        (path if node.only_piece() else (*path, Aside(f"tile {show_box(piece.box)}")), piece)
        for path, node in arrays(root)
        for piece in node.pieces
    ]


def first_paths(root: object) -> dict[int, Path]:
    """By the index of each entry. A tied array goes by the first of its paths."""
    return {piece.index: path for path, piece in reversed(pieces(root))}


def where(root: object, wanted: Callable[[Node], object]) -> str:
    """The path of the first node that is wanted, as an error shows it."""
    return show_path(next((path for path, node in nodes(root) if wanted(node)), ()))


def holders(root: object, held: Iterable[object]) -> set[int]:
    """The ids of these nodes, and of all from which one of them can be reached."""
    parents: dict[int, list[int]] = {}
    unvisited = [root]
    while unvisited:  # with no steps, since that of a key can be long
        node = unvisited.pop()
        for child in parts_of_node(node):
            if type(child) in NODES:
                if id(child) not in parents and child is not root:
                    unvisited.append(child)
                parents.setdefault(id(child), []).append(id(node))
    found: set[int] = set()
    pending = [id(node) for node in held]
    while pending:
        if (current := pending.pop()) not in found:
            found.add(current)
            pending += parents.get(current, ())
    return found


def step_of(key: object) -> object:
    """A key's node as a step, which compares equal across outlines."""
    if type(key) not in NODES:
        return Aside("nan") if key != key else key
    try:
        return _step(key, iter(range(_KEY_PARTS)))
    except (StopIteration, ValueError, RecursionError):
        return _NAMELESS


def _step(key: object, allowance: Iterator[int]) -> object:
    next(allowance)
    if type(key) is tuple:
        return tuple([_step(part, allowance) for part in key])
    return Aside(_text(key, allowance)) if type(key) in NODES else step_of(key)


def _text(node: Any, allowance: Iterator[int]) -> str:
    next(allowance)
    if type(node) is TypedNode:
        for _ in range(_TYPED_PARTS - 1):
            next(allowance)
        if node.name in ("builtins.set", "builtins.frozenset") and node.children:
            members = sorted([_text(part, allowance) for part in parts_of_node(node.children[0])])
            return f"{node.name}([{', '.join(members)}])"
        parts = [_text(child, allowance) for child in (*node.arguments, *node.children)]
        return f"{node.name}({', '.join(parts)})"
    if type(node) is dict:
        parts = [f"{_text(k, allowance)}: {_text(v, allowance)}" for k, v in node.items()]
        return "{" + ", ".join(parts) + "}"
    if type(node) in (list, tuple):
        text = ", ".join([_text(item, allowance) for item in node])
        return f"[{text}]" if type(node) is list else f"({text})"
    if type(node) in NODES:
        raise ValueError
    return repr(node[:_KEY_PARTS] if type(node) in (str, bytes) else node)
