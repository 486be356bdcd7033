"""Keeps a chain of values from overflowing the C stack when it is freed.

Python frees nested lists, dicts, tuples and instances of Python classes a few levels at a time. It
has no such care for many compiled types, such as `deque` or a numpy array of objects: freeing one
frees what it holds, recursively. With repeats, a shallow tree can chain any number of them.

So the longest such chain in an outline is measured. A reader and a writer do that only if they have
counted enough of those values to make a long one.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensorpost.errors import LimitError
from tensorpost.wire.limits import MAX_CHAIN
from tensorpost.wire.nodes import NODES, TypedNode, parts_of_node


class _Visit:
    """A node, and the longest chain that is known to start at it."""

    __slots__ = ("back", "is_open", "length", "level", "node", "parts")

    def __init__(self, node: object, level: int) -> None:
        self.node, self.level, self.length, self.is_open = node, level, 0, True
        self.parts: Iterator[object] = iter(parts_of_node(node))
        self.back: _Visit | None = None  # the outermost node around it that it leads back to

    def leads_to(self, other: _Visit) -> None:
        # A chain that entered a cycle from outside can go on around it.
        length = 0
        target: _Visit | None = other
        while target is not None and not target.is_open:
            length += target.length
            target = target.back
        if not other.is_open:
            other.length, other.back = length, target
        self.length = max(self.length, length)
        if target is not None and target.level < (self.back or self).level:
            self.back = target


def check_chains(root: object) -> None:
    """Raise LimitError if an outline has a chain of more than MAX_CHAIN such values."""
    stack = [_Visit([root], 0)]
    visits: dict[int, _Visit] = {}
    while stack:
        visit = stack[-1]
        for part in visit.parts:
            if type(part) in NODES:
                if id(part) not in visits:
                    visits[id(part)] = _Visit(part, len(stack))
                    stack.append(visits[id(part)])
                    break
                visit.leads_to(visits[id(part)])
        else:
            stack.pop().is_open = False
            if type(visit.node) is TypedNode and visit.node.kind.frees_recursively:
                visit.length += 1
                if visit.length > MAX_CHAIN:
                    raise LimitError(
                        f"more than {MAX_CHAIN:,} values such as {visit.node.name} hold each other "
                        "in a chain, and freeing it would crash Python; use lists or dicts"
                    )
            elif type(visit.node) is TypedNode:
                visit.length, visit.back = 0, None
            if stack:
                stack[-1].leads_to(visit)
