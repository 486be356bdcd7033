"""The walk between live values and outlines, in both directions.

`Walk` makes the outline of a live value, by the same rules as the encoder's fast loop, and
`Builder` makes a value from an outline. Whatever looks into a value, or replaces parts of one, is
made of these two. Both keep sharing and cycles, and visit each object once.
"""

from __future__ import annotations

from typing import Any

from tensorpost.buffers.access import ByteReader
from tensorpost.registry.binding import Binding
from tensorpost.registry.node_types import BoundType, NamedType, container_parts
from tensorpost.registry.registry import Registry
from tensorpost.wire.outline import LiveNode, TypedNode
from tensorpost.wire.paths import NODES, holders, nodes
from tensorpost.wire.tree import add_keys
from tensorpost.wire.tree_reader import SET_TYPES

ATOMS = frozenset({type(None), bool, int, float, str, bytes})


def parts_of(binding: Binding, data: Any) -> tuple[BoundType, Any, Any]:
    """The type, arguments and children of the node for what `decompose` returned."""
    arguments, *children = container_parts(data) if binding.decomposer.container else ((), data)
    return BoundType(binding, binding.version), arguments, children


class Walk:
    """Makes outlines. A subclass chooses what to open, by overriding `other`."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._known: dict[int, tuple[Any, Any]] = {}  # by id: each value, kept alive, and its node

    def outline(self, value: Any) -> Any:
        cls = type(value)
        if cls in ATOMS:
            return value
        if id(value) in self._known:
            node = self._known[id(value)][1]
            if type(node) is TypedNode:
                node.shared = True
            return node
        if cls is list:
            node = self.remember(value, [])
            node += [self.outline(item) for item in value]
        elif cls is dict:
            node = self.remember(value, {})
            node.update([(self.outline(key), self.outline(item)) for key, item in value.items()])
        elif cls is tuple:
            node = tuple([self.outline(item) for item in value])
        elif cls is set or cls is frozenset:
            node = self.remember(value, TypedNode(SET_TYPES[cls is frozenset], []))
            node.children = [[self.outline(member) for member in value]]
        else:
            node = self.other(value)
        return self.remember(value, node)

    def remember(self, value: Any, node: Any) -> Any:
        """Make `node` stand for `value`, unless one does already. Return that which does."""
        return self._known.setdefault(id(value), (value, node))[1]

    def other(self, value: Any) -> Any:
        """The node for a value that the format has no node of its own for."""
        binding = self.registry._for_type(type(value))
        if binding is not None:
            return self.decomposed(value, binding)
        name = self.registry._name_of(value)
        return LiveNode(value) if name is None else TypedNode(NamedType(name, value), [])

    def decomposed(self, value: Any, binding: Binding) -> Any:
        data = binding.decomposer.decompose(value)
        if isinstance(data, ByteReader):
            return LiveNode(value, data)
        return self.typed(value, *parts_of(binding, data))

    def typed(self, value: Any, kind: Any, arguments: Any, children: Any) -> TypedNode:
        node: TypedNode = self.remember(value, TypedNode(kind, []))
        node.arguments = [self.outline(argument) for argument in arguments]
        node.children = [self.outline(child) for child in children]
        return node

    def rebuilder(self, root: Any, changes: dict[int, Any], renewed: Any = ()) -> Builder:
        """What builds the outline `root`, with other values for the nodes whose ids are given.

        Only what holds a changed or a `renewed` node is built again. The rest is the original.
        """
        changed = [node for _, node in nodes(root) if id(node) in changes]
        stale = holders(root, [*changed, *renewed])
        kept = {id(node): value for value, node in self._known.values() if id(node) not in stale}
        return Builder({**kept, **changes})


class Builder:
    """Makes values. `values` has those that are known, by the id of their node."""

    def __init__(self, values: dict[int, Any]) -> None:
        self.values = values
        self._begun: set[int] = set()

    def build(self, node: Any) -> Any:
        cls = type(node)
        if cls not in NODES:
            return node
        if id(node) in self.values:
            return self.values[id(node)]
        if cls is list:
            value = self.values[id(node)] = []
            for item in node:
                value.append(self.build(item))
            return value
        if cls is dict:
            mapping: Any = self.values.setdefault(id(node), {})
            pairs = [(self.build(key), self.build(item)) for key, item in node.items()]
            return add_keys(mapping, [key for key, _ in pairs], [item for _, item in pairs])
        if cls is tuple:
            result: Any = tuple([self.build(item) for item in node])
        else:
            result = self.typed(node) if cls is TypedNode else self.leaf(node)
        # In a cycle, an immutable value has been completed inside itself by now.
        return self.values.setdefault(id(node), result)

    def leaf(self, node: Any) -> Any:
        """The value of an array, or of anything else that was not opened."""
        return node.value

    def typed(self, node: TypedNode) -> Any:
        kind = node.kind
        if not kind.version:
            return kind.itself()
        if id(node) in self._begun:  # a cycle leads back to it, so it is made inside itself
            for part in own_parts(node):
                self.values.pop(id(part), None)
        self._begun.add(id(node))
        if not (node.arguments or (node.shared and kind.two_phase)):
            children = [self.build(child) for child in node.children]
            if id(node) in self.values:
                return self.values[id(node)]
            return kind.make(children, node.position)
        arguments = [self.build(argument) for argument in node.arguments]
        if id(node) not in self.values:
            value = self.values[id(node)] = kind.create(arguments, node.position)
            kind.fill(value, [self.build(child) for child in node.children], node.position)
        return self.values[id(node)]


def own_parts(node: TypedNode) -> list[Any]:
    """The lists and dicts that a decomposer made for this node, and reads to make its value."""
    parts = [*node.arguments, *node.children]
    if node.children and type(record := node.children[-1]) is dict:
        parts += [part for key, part in record.items() if type(part) is list or key == "state"]
    return [part for part in parts if type(part) in (list, dict)]
