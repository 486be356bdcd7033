"""Wording the encoder's errors: where a value lies, and what to do about it."""

from __future__ import annotations

from collections.abc import Mapping

from tensorpost.arrays.lazy import Lazy
from tensorpost.arrays.shards import as_shard
from tensorpost.buffers.buffer import Buffer
from tensorpost.errors import Aside, Attribute, EncodeError, restate, show_path
from tensorpost.registry.advice import is_named, provisional_children, unregistered_error
from tensorpost.registry.functions import Constructor, function_of, is_bound_method
from tensorpost.registry.registry import Registry
from tensorpost.registry.walk import Walk
from tensorpost.wire.node_type import NodeType
from tensorpost.wire.nodes import LiveNode, Node, TypedNode
from tensorpost.wire.paths import nodes

_IN_ATTRIBUTE = "it is in an attribute of a tensor, so you can"


class Refusal(Exception):  # noqa: N818 - `explain` turns it into the error that users see
    """A value cannot travel, for this `reason`, or with None because it is not registered."""

    def __init__(self, reason: str | None) -> None:
        self.reason = reason
        self.steps: list[tuple[object, object]] = []  # each step and its container, innermost first
        self.culprit: object = None
        self.way_out: str | None = None  # one that the place of the value offers

    def at(self, step: object, container: object) -> Refusal:
        """Note a container on the way out. The first may be the culprit itself, with no step."""
        if step is None and not self.steps and self.culprit is None:
            self.culprit = container
        else:
            self.steps.append((step, container))
        return self

    def inside(self, value: object, step: object, is_container: bool) -> None:
        """Note a typed value on the way out. Its items are steps of its own."""
        if step is not None or not is_container:
            self.steps.append((step or Aside(type(value).__name__), value))
        elif self.steps:
            item = self.steps[-1][0]
            is_attribute = type(item) is str and not isinstance(value, Mapping)
            self.steps[-1] = Attribute(item) if is_attribute else item, value


def explain(refusal: Refusal, root: object, registry: Registry, shared: bool) -> EncodeError:
    """The error that the user sees."""
    error = _explained(refusal, root, registry, shared)
    if refusal.way_out is not None and refusal.way_out not in str(error):
        first, *rest = str(error).split("\n")  # the last line may be one to paste
        restate(
            error,
            "\n".join(
                [first.replace(": ", f": {_IN_ATTRIBUTE} {refusal.way_out}. Otherwise: ", 1), *rest]
            ),
        )
    return error


def _explained(refusal: Refusal, root: object, registry: Registry, shared: bool) -> EncodeError:
    steps = refusal.steps[::-1]
    path = [step for step, _ in steps]
    if refusal.reason is None:
        found = {_kind_of(refusal.culprit): (refusal.culprit, show_path(path))}
        for value, where in _unregistered(root, registry):
            found.setdefault(_kind_of(value), (value, where))
        return unregistered_error(list(found.values()), registry)
    first_seen: dict[int, int] = {}
    for position, container in enumerate([*(container for _, container in steps), refusal.culprit]):
        first = first_seen.setdefault(id(container), position)
        if first != position:
            way_out = "give each decomposer in it create() and fill()"
            way_out = way_out if shared else f"pass shared=True (and {way_out})"
            return EncodeError(
                f"cannot encode {show_path(path[:position])}: it is {show_path(path[:first])} "
                f"again; break the cycle, or {way_out}"
            )
    return EncodeError(f"cannot encode {show_path(path)}: {refusal.reason}")


def _kind_of(value: object) -> tuple[bool, int]:
    """The same for all values that one registration would let travel."""
    if type(value) is Constructor:
        return True, id(value.function)
    if is_bound_method(value):
        return True, id(function_of(value))
    return (True, id(value)) if is_named(value) else (False, id(type(value)))


class _Search(Walk):
    """Goes on into unregistered values, as if they had been registered."""

    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self.unregistered: dict[int, object] = {}  # by the id of the node
        self.objects: list[TypedNode] = []

    def other(self, value: object) -> Node:
        try:
            node = super().other(value)
            is_known = type(node) is not LiveNode or node.leaf is not None or as_shard(value)
        except Exception:  # the next attempt to encode reports it
            return LiveNode(value)
        if not (is_known or isinstance(value, (Lazy, Buffer, bytearray))):
            children = list(provisional_children(value))
            node = self.typed(value, NodeType("", 1), children[:-2], children[-2:])
            self.unregistered[id(node)] = value
        if type(node) is TypedNode and not isinstance(value, Mapping):
            self.objects.append(node)
        return node

    def name_attributes(self) -> None:
        """Make the paths through objects read `.name`."""
        for node in self.objects:
            items = node.children[0] if len(node.children) == 2 else None
            if type(items) is dict and all(type(name) is str for name in items):
                node.children[0] = {Attribute(name): item for name, item in items.items()}


def _unregistered(root: object, registry: Registry) -> list[tuple[object, str]]:
    search, kinds, found = _Search(registry), set(), []
    try:
        outline = search.outline(root)
    except RecursionError:  # the next attempt to encode reports it
        return []
    search.name_attributes()
    for path, node in nodes(outline):
        value = search.unregistered.get(id(node))
        if value is not None and _kind_of(value) not in kinds:
            kinds.add(_kind_of(value))
            found.append((value, show_path(path)))
    return found
