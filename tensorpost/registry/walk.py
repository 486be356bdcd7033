"""The walk between live values and outlines, in both directions.

`Walk` makes the outline of a live value, by the same rules as the encoder, and `Builder` makes a
value from an outline. Whatever looks into a value, or replaces parts of one, is made of these two.
Both keep sharing and cycles, visit each object once, and take values of any depth.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import Any

from tensorpost.buffers.access import ByteReader
from tensorpost.errors import DecodeError, printable
from tensorpost.registry.binding import Binding
from tensorpost.registry.node_types import BoundType, NamedType, container_parts
from tensorpost.registry.registry import Registry
from tensorpost.wire.budget import charge
from tensorpost.wire.limits import MAX_DEPTH
from tensorpost.wire.node_type import SET_TYPES, NodeType
from tensorpost.wire.nodes import NODES, ArrayNode, LiveNode, Node, TypedNode
from tensorpost.wire.paths import holders, nodes
from tensorpost.wire.tree import add_keys

ATOMS = frozenset({type(None), bool, int, float, str, bytes})

Building = Generator[Node, Any, object]  # it yields nodes, is sent their values, and returns one

_LEVELS_AT_ONCE = 16
_MAX_LEVELS = 10 * MAX_DEPTH  # from a part of a graph, a node can be further than from its root


def parts_of(binding: Binding, data: object) -> tuple[BoundType, Iterable[object], list[object]]:
    """The type, arguments and children of the node for what `decompose` returned."""
    kind = BoundType(binding, binding.version)
    if not binding.container:
        return kind, (), [data]
    arguments, items, extra = container_parts(data)
    return kind, arguments, [items, extra]


class Walk:
    """Makes outlines. A subclass chooses what to open, by overriding `other`.

    A node that lies deep is returned empty, and is filled before the outermost call returns.
    """

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._known: dict[int, tuple[object, Node]] = {}  # by id: each value, kept alive, its node
        self._postponed: list[tuple[int, Callable[[], object]]] = []
        self._level = self._first_level = 0

    def outline(self, value: Any) -> Node:
        """The node for a value. The same value always gives the same node."""
        cls = type(value)
        node: Node = value
        if cls in ATOMS:
            return node
        if id(value) in self._known:
            node = self._known[id(value)][1]
            if type(node) is TypedNode:
                node.shared = True
            return node
        if cls is list:
            items: list[Node] = []
            node = self.remember(value, items)
            self._fill(lambda: items.extend(map(self.outline, value)))
        elif cls is dict:
            mapping: dict[Node, Node] = {}
            node = self.remember(value, mapping)
            pairs = zip(map(self.outline, value), map(self.outline, value.values()), strict=True)
            self._fill(lambda: mapping.update(pairs))
        elif cls is tuple:
            node = self._tuple(value)
        elif cls is set or cls is frozenset:
            node = self.typed(value, SET_TYPES[cls is frozenset], (), [list(value)])
        else:
            node = self.remember(value, self.other(value))
        return node

    def _tuple(self, value: tuple[object, ...]) -> Node:
        """A tuple cannot be filled later, so those inside it are made first."""
        pending, node = [value], None
        while pending:
            inner = [i for i in pending[-1] if type(i) is tuple and id(i) not in self._known]
            if inner:
                pending += reversed(inner)
            else:
                items = pending.pop()
                if id(items) not in self._known:
                    node = self.remember(items, tuple(map(self.outline, items)))
        return self.remember(value, node)

    def _fill(self, work: Callable[[], object]) -> None:
        if self._level - self._first_level >= _LEVELS_AT_ONCE:
            if self._level > _MAX_LEVELS:
                raise RecursionError("the value has no end")
            self._postponed.append((self._level, work))
            return
        level = self._level
        try:
            self._level += 1
            work()
            while not level and self._postponed:
                self._first_level, work = self._postponed.pop()
                self._level = self._first_level + 1
                work()
        finally:
            self._level = level
            if not level:
                self._first_level = 0

    def remember(self, value: object, node: Node) -> Node:
        """Make `node` stand for `value`, unless one does already. Return that which does."""
        return self._known.setdefault(id(value), (value, node))[1]

    def other(self, value: Any) -> Node:
        """The node for a value that the format has no node of its own for."""
        binding = self.registry._for_type(type(value))
        if binding is not None:
            return self.decomposed(value, binding)
        name = self.registry._name_of(value)
        if name is not None:
            return TypedNode(NamedType(name, value), [])
        binding = self.registry._for_value(value)
        return LiveNode(value) if binding is None else self.decomposed(value, binding)

    def decomposed(self, value: object, binding: Binding) -> Node:
        """The node for a value that this binding takes apart."""
        data = binding.decomposer.decompose(value)
        if isinstance(data, ByteReader):
            return LiveNode(value, data)
        return self.typed(value, *parts_of(binding, data))

    def typed(
        self, value: object, kind: NodeType, arguments: Iterable[object], children: Iterable[object]
    ) -> TypedNode:
        """The node for a value of this type, given the live parts that it is made of."""
        node = TypedNode(kind, [])
        self.remember(value, node)

        def fill() -> None:
            node.arguments = list(map(self.outline, arguments))
            node.children = list(map(self.outline, children))

        self._fill(fill)
        return node

    def rebuilder(
        self, root: Node, changes: dict[int, object], renewed: Iterable[Node] = ()
    ) -> Builder:
        """What builds the outline `root`, with other values for the nodes whose ids are given.

        Only what holds a changed or a `renewed` node is built again. The rest is the original.
        """
        changed = [node for _, node in nodes(root) if id(node) in changes]
        stale = holders(root, [*changed, *renewed])
        kept = {id(node): value for value, node in self._known.values() if id(node) not in stale}
        return Builder({**kept, **changes})


class Builder:
    """Makes values. `values` has those that are known, by the id of their node."""

    def __init__(self, values: dict[int, object]) -> None:
        self.values = values
        self._begun: dict[int, int] = {}  # by the id of a typed node: how often it was started
        self._is_repeating = False

    def build(self, node: object) -> Any:
        """The value of a node."""
        stack: list[Building] = []
        values = self.values
        while True:
            if type(node) not in NODES:
                value = node
            elif id(node) in values:
                value = values[id(node)]
            elif type(node) is LiveNode or (type(node) is ArrayNode and node.attributes is None):
                value = values[id(node)] = self.leaf(node)
            else:
                stack.append(self._any(node))
                value = None
            while stack:
                try:
                    node = stack[-1].send(value)
                    break
                except StopIteration as stop:
                    stack.pop()
                    value = stop.value
            else:
                return value

    def _any(self, node: Any) -> Building:
        cls, values = type(node), self.values
        if cls is TypedNode:
            # In a cycle, an immutable value has been completed inside itself by now.
            return values.setdefault(id(node), (yield from self.building(node)))
        if cls is ArrayNode:
            array = values[id(node)] = self.leaf(node)
            self.set_attributes(array, (yield node.attributes))
            return array
        if self._is_repeating:
            charge(node)
        if cls is dict:
            mapping: dict[object, object] = {}
            values[id(node)] = mapping
            keys, items = [], []
            for key, item in node.items():
                keys.append((yield key) if type(key) in NODES else key)
                if type(item) is ArrayNode and id(item) in values:  # the most common case
                    items.append(values[id(item)])
                else:
                    items.append((yield item) if type(item) in NODES else item)
            return add_keys(mapping, keys, items)
        items = []
        if cls is list:
            values[id(node)] = items
        for item in node:
            items.append((yield item) if type(item) in NODES else item)
        return items if cls is list else values.setdefault(id(node), tuple(items))

    def leaf(self, node: Any) -> object:
        """The value of an array, or of anything else that was not opened."""
        return node.value

    def set_attributes(self, array: object, attributes: dict[str, object]) -> None:
        """Give a tensor's attributes to what `leaf` returned for it. By default, none."""

    def building(self, node: TypedNode) -> Building:
        """Make a typed value. It yields each node whose value it needs."""
        kind, key = node.kind, id(node)
        if not kind.version:
            return kind.itself()
        self._begun[key] = self._begun.get(key, 0) + 1
        if self._begun[key] > 1:  # a cycle leads back to it, so it is made inside itself
            if self._begun[key] > MAX_DEPTH // 4:
                raise DecodeError(
                    f"a cycle passes through a {printable(kind.name)}; "
                    "give its decomposer create() and fill(), as the sender's has"
                )
            self._is_repeating = True
            for part in own_parts(node):
                self.values.pop(id(part), None)
        if not (node.arguments or (node.shared and kind.two_phase)):
            children = yield from _each(node.children)
            return self.values[key] if key in self.values else kind.make(children, node.position)
        arguments = yield from _each(node.arguments)
        if key not in self.values:
            value = self.values[key] = kind.create(arguments, node.position)
            kind.fill(value, (yield from _each(node.children)), node.position)
        return self.values[key]


def _each(parts: list[Node]) -> Generator[Node, object, list[object]]:
    built = []
    for part in parts:
        built.append((yield part))
    return built


def own_parts(node: TypedNode) -> list[Node]:
    """The lists and dicts that a decomposer made for this node, and reads to make its value."""
    parts = [*node.arguments, *node.children]
    if node.children and type(record := node.children[-1]) is dict:
        parts += [part for key, part in record.items() if type(part) is list or key == "state"]
    return [part for part in parts if type(part) in (list, dict)]
