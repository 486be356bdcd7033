"""Giving the target of `dcp.load` the layout that was saved, before torch flattens it.

torch loads only the items that the target already has, so a new optimizer would get no moments.
This module adds a placeholder for each item that is missing. It leaves two kinds of dict as they
are, because they choose what to load: the outermost one, and one that leaves out some of the saved
tensors, as a pipeline stage does. It never drops a tensor from the target, or a key from a dict
that was saved with items. torch reports those as missing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

import tensorpost as tp
from tensorpost.checkpoint.ranks import Tree
from tensorpost.integrations.dcp.layouts import Path, emptied, holds_tensors, leaves


@dataclass
class TargetShaper:
    """Reshapes one target in place.

    torch's set-up replaces with None every object in the target that it does not know. Parts that
    it must not touch are therefore hidden from it, and listed in `hidden` to be put back.
    """

    metadata: Metadata
    whole_mapping: Callable[[str], object]  # decodes a mapping that was stored under one name
    has_real_keys: bool  # False if the checkpoint has its keys only as text
    allow_partial_load: bool
    hidden: list[tuple[Path, object]] = field(default_factory=list)
    _is_sharded: bool = False

    def shape(self, state: dict[object, object], layout: Tree) -> None:
        """Give each of the state's own items its saved layout."""
        self._is_sharded = any(map(_is_sharded, leaves(state)))
        if isinstance(layout, dict):
            self._shape_items(state, layout, (), False)

    def _shaped(self, target: object, saved: Tree, path: Path, in_optimizer: bool) -> object:
        if isinstance(saved, dict) and isinstance(target, Mapping):
            return self._shaped_mapping(target, saved, path, in_optimizer)
        if isinstance(saved, list) and isinstance(target, list):
            return self._shaped_list(target, saved, path, in_optimizer)
        if holds_tensors(target) or hasattr(target, "__create_chunk_list__"):
            return target
        if not isinstance(saved, str):
            empty = emptied(saved) if isinstance(saved, dict) else []
            return self._shaped(empty, saved, path, in_optimizer)
        if saved not in self.metadata.state_dict_metadata:
            return self._hide(path, self.whole_mapping(saved))
        if stored := self._tensor(saved):
            if not self._may_add(path, saved, in_optimizer):
                return self._hide(path, target)
            return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")
        return None if isinstance(target, Mapping | list) else target

    def _shaped_mapping(
        self, given: Mapping[object, object], saved: dict[object, Tree], path: Path, whole: bool
    ) -> dict[object, object]:
        target = given if isinstance(given, dict) else dict(given)
        if not saved and not self.allow_partial_load and not holds_tensors(given):
            target.clear()
        if not target:
            if type(saved) not in (dict, type(target)):
                target = emptied(saved)
        elif target is not given:  # torch fills its tensors through the copy
            self.hidden.append((path, given))
        whole = whole or _is_optimizer_state(saved)
        present = set(map(str, target))
        missing = {key: child for key, child in saved.items() if str(key) not in present}
        if whole or not target or not any(map(self._tensor, leaves(missing))):
            for key, child in missing.items():
                if self._may_add((*path, key), child, whole):
                    target[key] = None
        self._shape_items(target, saved, path, whole)
        return target

    def _shape_items(
        self, target: dict[object, object], saved: dict[object, Tree], path: Path, whole: bool
    ) -> None:
        by_text = {str(key): child for key, child in saved.items()}
        for key, item in target.items():
            if str(key) in by_text:
                target[key] = self._shaped(item, by_text[str(key)], (*path, key), whole)
            elif self.allow_partial_load and not holds_tensors(item):
                target[key] = self._hide((*path, key), item)

    def _shaped_list(
        self, target: list[object], saved: list[Tree], path: Path, whole: bool
    ) -> list[object]:
        items = [*target, *[None] * (len(saved) - len(target))]
        # A text tree lacks the empty dicts at the end of a list, so its length proves nothing.
        if self.has_real_keys and not holds_tensors(items[len(saved) :]):
            del items[len(saved) :]
        for position, child in enumerate(saved):
            items[position] = self._shaped(items[position], child, (*path, position), whole)
        return items

    def _hide(self, path: Path, value: object) -> dict[object, object]:
        """Return an empty dict, in which torch finds nothing to load."""
        self.hidden.append((path, value))
        return {}

    def _tensor(self, name: object) -> TensorStorageMetadata | None:
        stored = self.metadata.state_dict_metadata.get(str(name))
        return stored if isinstance(stored, TensorStorageMetadata) else None

    def _may_add(self, path: Path, saved: Tree, in_optimizer: bool) -> bool:
        """Refuse an item that cannot be added faithfully, or in a partial load leave it out."""
        tensors = [found for found in map(self._tensor, leaves(saved)) if found and found.size]
        has_peers = dist.is_initialized() and dist.get_world_size() > 1
        if not self.has_real_keys and isinstance(path[-1], str) and path[-1].isdigit():
            problem = "this checkpoint does not record whether that key is a number or text"
        elif (tensors and in_optimizer and self._is_sharded) or (
            has_peers and any(len(tensor.chunks) > 1 for tensor in tensors)
        ):
            problem = "only the state can say which part of it belongs on this rank"
        else:
            return True
        if self.allow_partial_load:
            return False
        raise tp.DecodeError(
            f"the state lacks {'.'.join(map(str, path))!r}, which was saved, and {problem}. "
            "Put it in the state (for a new optimizer, take the state from get_state_dict), "
            "or leave it out with LoadPlanner(allow_partial_load=True)"
        )


def _is_sharded(leaf: object) -> bool:
    return hasattr(leaf, "__create_chunk_list__") or hasattr(leaf, "local_shards")


def _is_optimizer_state(saved: dict[object, Tree]) -> bool:
    """Whether this is an optimizer's own `state_dict()`, whose entries appear as it takes steps."""
    state = saved.get("state") if "param_groups" in saved else None
    return isinstance(state, dict) and all(str(key).isdigit() for key in state)
