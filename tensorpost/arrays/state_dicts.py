"""Torch modules and their state dicts, for the calls that store a model's weights."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tensorpost.arrays.libraries import is_module, is_tensor
from tensorpost.arrays.matching import COMPILED
from tensorpost.errors import EncodeError, Path, show_path
from tensorpost.registry.registry import Registry, default_registry
from tensorpost.registry.walk import Walk
from tensorpost.wire.nodes import LiveNode, Node
from tensorpost.wire.paths import nodes, step_of
from tensorpost.wire.table import PICKLE, TENSORS

if TYPE_CHECKING:
    import torch


def as_state_dict(cls: type) -> Callable[[Any], object] | None:
    """As `flatten`'s `substitute`, this writes each torch module as its state dict."""
    torch = sys.modules.get("torch")
    return _state_dict if torch is not None and issubclass(cls, torch.nn.Module) else None


def _state_dict(module: torch.nn.Module) -> dict[str, object]:
    """The state dict without the prefix that `torch.compile` adds, which `into=` ignores too."""
    state: dict[str, object] = module.state_dict()
    for key in list(state):  # in place, so that its `_metadata` stays
        state[COMPILED.sub("", key)] = state.pop(key)
    return state


class _MetaWalk(Walk):
    """Finds the modules and mappings from which weights are missing."""

    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self.missing: dict[int, list[object]] = {}  # by the id of a node: its meta tensors' keys

    def outline(self, value: object) -> Node:
        if is_tensor(value):
            return None
        node = super().outline(value)
        if isinstance(value, Mapping) and (keys := _missing_keys(value)):
            self.missing[id(node)] = keys
        return node

    def other(self, value: object) -> Node:
        if is_module(value):
            node = LiveNode(value)
            # Under FSDP, `state_dict()` would wait for ranks that have no reason to call it.
            tensors = dict([*node.value.named_parameters(), *node.value.named_buffers()])
            if keys := _meta_keys(tensors):
                self.missing[id(node)] = keys
            return node
        try:
            return super().other(value)
        except Exception:  # the encoder meets the same fault, and gives its path
            return LiveNode(value)


def _is_meta(tensor: torch.Tensor) -> bool:
    if hasattr(tensor, "local_shards"):  # FSDP1's ShardedTensor answers only if it has one shard
        return any(shard.tensor.is_meta for shard in tensor.local_shards())
    return tensor.is_meta


def _meta_keys(mapping: Mapping[object, object]) -> list[object]:
    return [key for key, item in mapping.items() if is_tensor(item) and _is_meta(item)]  # type: ignore[arg-type]


def _missing_keys(mapping: Mapping[object, object]) -> list[object]:
    """A dict of nothing but meta tensors may be a template. A module's state dict never is."""
    keys = _meta_keys(mapping)
    if keys and (
        hasattr(mapping, "_metadata") or sum(map(is_tensor, mapping.values())) > len(keys)
    ):
        return keys
    return []


def may_hold_meta(types: Iterable[tuple[str, int]]) -> bool:
    """Tell from a flattened value's types whether `refuse_meta` is worth its walk."""
    return any(name in TENSORS or name == PICKLE for name, _ in types)


def refuse_meta(value: object, registry: Registry | None = None) -> None:
    """Raise `EncodeError` if storing `value` would leave out some of a model's weights.

    An offloaded model shows meta tensors, which have no data, while its hooks hold the real ones.
    So meta tensors are refused in a module, in its state dict, and in a dict beside real tensors.
    """
    if "torch" not in sys.modules:
        return
    walk = _MetaWalk(default_registry if registry is None else registry)
    try:
        root = walk.outline(value)
    except RecursionError:
        root = None  # the part that was walked has been checked, but its paths are unknown
    if not walk.missing:
        return
    found = ((tuple(path), id(node)) for path, node in nodes(root) if id(node) in walk.missing)
    holder: Path
    holder, number = next(found, ((), next(iter(walk.missing))))
    first, *others = walk.missing[number]
    more = f", as are {len(others):,} more beside it" if others else ""
    raise EncodeError(
        f"cannot store {show_path([*holder, step_of(first)])}: it is a meta tensor{more}, so the "
        "weights would be missing. If the model is offloaded, gather them first, as with "
        "accelerate.utils.modeling.get_state_dict_offloaded_model(model). If it was built on the "
        "meta device, load or initialize its weights first"
    )
