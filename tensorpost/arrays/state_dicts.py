"""Torch modules as their state dicts, for the calls that take a module in place of its weights."""

from __future__ import annotations

import sys
from typing import Any

from tensorpost.arrays.libraries import is_module
from tensorpost.arrays.matching import COMPILED
from tensorpost.registry.registry import Registry
from tensorpost.registry.walk import Walk
from tensorpost.wire.outline import LiveNode


class _ModuleWalk(Walk):
    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self.modules: list[LiveNode] = []

    def other(self, value: Any) -> Any:
        if is_module(value):
            self.modules.append(LiveNode(value))
            return self.modules[-1]
        try:
            return super().other(value)
        except Exception:  # the encoder meets the same fault, and gives its path
            return LiveNode(value)


def with_state_dicts(value: Any, registry: Registry) -> Any:
    """`value` with a dict in place of each module. If it holds none, it is returned itself."""
    if "torch" not in sys.modules:
        return value
    walk = _ModuleWalk(registry)
    try:
        root = walk.outline(value)
    except RecursionError:
        return value
    if not walk.modules:
        return value
    states = {id(node): _state_dict(node.value) for node in walk.modules}
    return walk.rebuilder(root, states).build(root)


def _state_dict(module: Any) -> dict[str, Any]:
    """Without the prefix that `torch.compile` adds, which `into=` passes over too."""
    state: dict[str, Any] = module.state_dict()
    for key in list(state):  # in place, so that its `_metadata` stays
        state[COMPILED.sub("", key)] = state.pop(key)
    return state
