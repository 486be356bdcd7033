"""Finding the arrays and placeholders in another framework's payload, and replacing them."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorpost.arrays.backend import ArrayDecomposer
from tensorpost.arrays.libraries import is_tensor
from tensorpost.errors import EncodeError, Path, TensorpostError, restate, show_path
from tensorpost.registry.registry import Registry
from tensorpost.registry.walk import Walk
from tensorpost.wire.node_type import NodeType
from tensorpost.wire.nodes import LiveNode, Node
from tensorpost.wire.paths import nodes

PLACEHOLDER = "tensorpost:detached:"

_POSITION = re.compile(r'\bobj\[(\d{1,9})\](?:\["(?:[^"\\]|\\.)*"\])?')  # with `dtype=`, a name too


def is_placeholder(value: object) -> bool:
    return type(value) is str and value.startswith(PLACEHOLDER)


class Payload:
    """A payload's `parts`, each once: its arrays, and text that looks like a placeholder."""

    def __init__(self, value: object, registry: Registry) -> None:
        self._walk = _PayloadWalk(registry)
        try:
            self._root = self._walk.outline(value)
        except RecursionError:
            raise EncodeError("the payload nests too deeply; flatten it") from None
        found = [
            (tuple(path), n)
            for path, n in nodes(self._root)
            if type(n) is LiveNode and id(n) in self._walk.parts
        ]
        self._nodes = [node for _, node in found]
        self.paths: list[Path] = [path for path, _ in found]
        self.parts: list[Any] = [node.value for node in self._nodes]

    def replaced(self, parts: Sequence[object]) -> object:
        """Return the payload with other parts. Only the containers that hold one are copied."""
        changes = {id(node): part for node, part in zip(self._nodes, parts, strict=True)}
        return self._walk.rebuilder(self._root, changes).build(self._root)


@contextlib.contextmanager
def naming(paths: dict[str, Path]) -> Iterator[None]:
    """Make errors name a part's path in the payload, not its position in the list that travels."""

    def path(position: re.Match[str]) -> str:
        return show_path(paths[position[1]]) if position[1] in paths else position[0]

    try:
        yield
    except TensorpostError as error:
        restate(error, _POSITION.sub(path, str(error)))
        raise


class _PayloadWalk(Walk):
    """Opens containers only. The framework carries all else, whether it is registered or not."""

    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self.parts: set[int] = set()  # the ids of their nodes

    def outline(self, value: object) -> Node:
        return self._part(value) if is_placeholder(value) else super().outline(value)

    def other(self, value: object) -> Node:
        if isinstance(value, np.ndarray):
            is_numbers = value.dtype.kind in "biufcV" and not value.dtype.names
            return (
                self._part(value) if type(value) is np.ndarray and is_numbers else LiveNode(value)
            )
        if isinstance(value, (dict, list, tuple)):
            items = dict(value.items()) if isinstance(value, dict) else list(value)
            return self.typed(value, _Subclass(value), (), [items])
        binding = self.registry._for_type(type(value))
        if is_tensor(value) or (binding and isinstance(binding.decomposer, ArrayDecomposer)):
            return self._part(value)
        if binding is None or not binding.holds_lazies:  # then it can hold no placeholder either
            return LiveNode(value)
        return self.decomposed(value, binding)

    def _part(self, value: object) -> Node:
        node = self.remember(value, LiveNode(value))
        self.parts.add(id(node))
        return node


class _Subclass(NodeType):
    """A framework's own dict, list or tuple is copied, so it needs no decomposer."""

    __slots__ = ("_original",)

    def __init__(self, original: Any) -> None:
        super().__init__(type(original).__name__, 1)
        self._original, self.two_phase = original, not isinstance(original, tuple)

    def make(self, children: list[Any], position: int) -> object:
        if not self.two_phase:
            cls = type(self._original)
            return getattr(cls, "_make", cls)(children[0])
        twin = self.create([], position)
        self.fill(twin, children, position)
        return twin

    def create(self, arguments: list[object], position: int) -> object:
        return copy.copy(self._original)

    def fill(self, value: Any, children: list[Any], position: int) -> None:
        (items,) = children
        if isinstance(value, dict) and value.keys() != items.keys():  # some keys are tensors
            value.clear()
        for key, item in items.items() if isinstance(value, dict) else enumerate(items):
            value[key] = item
