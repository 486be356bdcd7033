"""Wording the encoder's errors: where a value lies, and what to do about it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorpost.arrays.lazy import Lazy
from tensorpost.arrays.shards import as_shard
from tensorpost.buffers.buffer import Buffer
from tensorpost.errors import Aside, Attribute, EncodeError, show_path
from tensorpost.registry.advice import provisional_children, unregistered_error
from tensorpost.registry.functions import is_function
from tensorpost.registry.registry import Registry
from tensorpost.registry.walk import Walk
from tensorpost.wire.outline import LiveNode, TypedNode
from tensorpost.wire.paths import nodes
from tensorpost.wire.tree_reader import NodeType


class Refusal(Exception):  # noqa: N818 - `explain` turns it into the error that users see
    """A value cannot travel, for this `reason`, or with None because it is not registered."""

    def __init__(self, reason: str | None) -> None:
        self.reason = reason
        self.steps: list[tuple[Any, Any]] = []  # each step and its container, innermost first
        self.culprit: Any = None

    def at(self, step: Any, container: Any) -> Refusal:
        """Note a container on the way out. The first may be the culprit itself, with no step."""
        if step is None and not self.steps and self.culprit is None:
            self.culprit = container
        else:
            self.steps.append((step, container))
        return self

    def inside(self, value: Any, step: Aside | None, is_container: bool) -> None:
        """Note a typed value on the way out. Its items are steps of its own."""
        if step is not None or not is_container:
            self.steps.append((step or Aside(type(value).__name__), value))
        elif self.steps:
            item = self.steps[-1][0]
            is_attribute = type(item) is str and not isinstance(value, Mapping)
            self.steps[-1] = Attribute(item) if is_attribute else item, value


def explain(refusal: Refusal, root: Any, registry: Registry, shared: bool) -> EncodeError:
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


def _kind_of(value: Any) -> int:
    return id(value if isinstance(value, type) or is_function(value) else type(value))


class _Search(Walk):
    """Goes on into unregistered values, as if they had been registered."""

    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self.unregistered: dict[int, Any] = {}  # by the id of the node

    def other(self, value: Any) -> Any:
        try:
            node = super().other(value)
            is_known = type(node) is not LiveNode or node.leaf is not None or as_shard(value)
        except Exception:  # the next attempt to encode reports it
            return LiveNode(value)
        if not (is_known or isinstance(value, (Lazy, Buffer, bytearray))):
            children = list(provisional_children(value))
            node = self.typed(value, NodeType("", 1), children[:-2], children[-2:])
            self.unregistered[id(node)] = value
        if type(node) is TypedNode and len(node.children) == 2 and not isinstance(value, Mapping):
            items = node.children[0]
            if type(items) is dict and all(type(name) is str for name in items):
                node.children[0] = {Attribute(name): item for name, item in items.items()}
        return node


def _unregistered(root: Any, registry: Registry) -> list[tuple[Any, str]]:
    search, kinds, found = _Search(registry), set(), []
    try:
        outline = search.outline(root)
    except RecursionError:  # the next attempt to encode reports it
        return []
    for path, node in nodes(outline):
        value = search.unregistered.get(id(node))
        if value is not None and _kind_of(value) not in kinds:
            kinds.add(_kind_of(value))
            found.append((value, show_path(path)))
    return found
