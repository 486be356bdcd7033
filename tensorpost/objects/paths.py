"""The arrays of a live value, under the paths that they would have in a message."""

from __future__ import annotations

from typing import Any

from tensorpost.arrays.leaves import Leaf
from tensorpost.codecs.libraries import is_module
from tensorpost.errors import EncodeError, Path, UsageError
from tensorpost.objects.flatten import Flattener
from tensorpost.objects.lazy import LazyLeaf
from tensorpost.registry.registry import Registry
from tensorpost.wire.outline import Outline
from tensorpost.wire.specs import ARRAY_KINDS


class _Surveyor(Flattener):
    """Only arrays matter: a module stands for its state dict, and other strangers for nothing."""

    __slots__ = ("has_extra_state",)

    def __init__(self, registry: Registry, allow_pickle: bool = True) -> None:
        super().__init__(registry, allow_pickle)
        self.has_extra_state = False

    def unknown(self, value: Any, depth: int) -> Any:
        if not is_module(value):
            return None
        state = value.state_dict()
        self.has_extra_state |= any(key.endswith("_extra_state") for key in state)
        return self._node(state, depth)


def survey(value: Any, registry: Registry, argument: str) -> tuple[dict[Path, Leaf], Outline]:
    surveyor = _Surveyor(registry)
    try:
        surveyor.run(value)
    except EncodeError as error:
        raise UsageError(f"{argument}= cannot be used: {error}") from error
    if any(isinstance(leaf, LazyLeaf) for leaf in surveyor.leaves):
        raise UsageError(f"{argument}= holds Lazy values; call tensorpost.fetch on it first")
    if surveyor.has_extra_state and argument == "into":
        raise UsageError(
            "into= cannot set a module's extra state; "
            "write module.load_state_dict(decode(message, into=module.state_dict()))"
        )
    outline = surveyor.outline()
    leaves = {path: surveyor.leaves[node.index] for path, node in outline.entries()}
    return {path: leaf for path, leaf in leaves.items() if leaf.spec.kind in ARRAY_KINDS}, outline


def first_paths(outline: Outline) -> dict[int, Path]:
    """By entry. A tied array goes by the first of its paths."""
    return {node.index: path for path, node in reversed(outline.entries())}
