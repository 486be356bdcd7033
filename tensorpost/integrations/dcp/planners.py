"""torch's default planners, changed to pickle nothing and to keep the state's layout."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    create_default_local_load_plan,
)
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    ReadItem,
    SavePlan,
    WriteItem,
    WriteItemType,
)

import tensorpost as tp
from tensorpost.checkpoint.ranks import FlatState, checked_tree
from tensorpost.integrations.dcp.layouts import Path, text_tree
from tensorpost.integrations.dcp.targets import TargetShaper
from tensorpost.integrations.dcp.tensors import memory_of
from tensorpost.integrations.dcp.values import Types


@dataclass(frozen=True)
class _PlanWithTies(SavePlan):
    tied: frozenset[str] = frozenset()


class SavePlanner(DefaultSavePlanner):
    """torch's planner, but it encodes where that pickles, and has tied tensors stored once.

    Args:
        registry: The types that may be saved beside tensors. By default, the global registry.
        allow_pickle: Use pickle for what is not registered. `LoadPlanner` must then allow it too.
        **options: The options of `DefaultSavePlanner`.

    Example:
        `dcp.async_save(state, storage_writer=Writer("ckpt"), planner=SavePlanner())`
    """

    def __init__(
        self, *, registry: tp.Registry | None = None, allow_pickle: bool = False, **options: bool
    ) -> None:
        super().__init__(**options)
        self._types = Types(registry, allow_pickle)

    def set_up_planner(
        self,
        state_dict: dict[str, object],
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        """Flatten the state as torch does, and keep the nested one for the writer."""
        super().set_up_planner(state_dict, storage_meta, is_coordinator)
        self._nested_state = state_dict
        if self.flatten_sharded_tensors and not self.flatten_state_dict:
            # Each item is saved as one value, and torch has rebuilt its dicts with text for keys.
            for key, item in state_dict.items():
                if not isinstance(item, torch.Tensor):
                    self.state_dict[str(key)] = item

    def create_local_plan(self) -> SavePlan:
        """Return torch's plan, with the names of its tied tensors."""
        plan = super().create_local_plan()
        tensors = (item.index for item in plan.items if item.tensor_data is not None)
        memory = {index: memory_of(self.lookup_object(index)) for index in tensors}
        uses = Counter(filter(None, memory.values()))
        tied = frozenset(index.fqn for index, place in memory.items() if uses[place] > 1)
        return _PlanWithTies(**vars(plan), tied=tied)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """Give all names of a tied tensor to its first replica. torch would deal them out."""
        tied = {name for plan in all_plans for name in getattr(plan, "tied", ())}
        taken: set[MetadataIndex] = set()
        plans = []
        for plan in all_plans:
            plans.append(replace(plan, items=[i for i in plan.items if i.index not in taken]))
            taken.update(item.index for item in plan.items if item.index.fqn in tied)
        return super().create_global_plan(plans)

    def transform_object(self, write_item: WriteItem, object: object) -> object:
        """Return a tensor as it is, and any other value as a message."""
        if write_item.type != WriteItemType.BYTE_IO:
            return object
        return io.BytesIO(self._types.encode(object, write_item.index.fqn))


class LoadPlanner(DefaultLoadPlanner):
    """torch's planner, but it decodes where that unpickles, and loads all that was saved.

    Below the state's outermost keys, it adds the saved items that the state lacks, such as a new
    optimizer's moments. A dict that names only some of the saved tensors is loaded as it is.

    Args:
        registry: The types that may be loaded beside tensors. By default, the global registry.
        allow_pickle: Load what `SavePlanner(allow_pickle=True)` pickled, which can run code.
        **options: The options of `DefaultLoadPlanner`, such as `allow_partial_load=`.

    Example:
        `dcp.load(state, storage_reader=Reader("ckpt"), planner=LoadPlanner())`
    """

    def __init__(
        self, *, registry: tp.Registry | None = None, allow_pickle: bool = False, **options: bool
    ) -> None:
        super().__init__(**options)
        self._types = Types(registry, allow_pickle)

    def set_up_planner(
        self,
        state_dict: dict[Any, object],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        """Give the state the layout that was saved, and then flatten it as torch does."""
        self._keys: dict[int, dict[str, Hashable]] = {}  # by a mapping's id: its keys, by text
        hidden = self._shape(state_dict, metadata) if metadata and self.flatten_state_dict else []
        super().set_up_planner(state_dict, metadata, is_coordinator)
        # torch flattens in another order for a load than for a save, which turns an empty dict in
        # a list into an item that was never saved.
        as_saved = SavePlanner(
            flatten_state_dict=self.flatten_state_dict,
            flatten_sharded_tensors=self.flatten_sharded_tensors,
        )
        as_saved.set_up_planner(state_dict)
        self.state_dict, self.mappings = as_saved.state_dict, as_saved.mappings
        for path, value in hidden:
            self._put(path, value)

    def create_local_plan(self) -> LoadPlan:
        """Return torch's plan, without its guess at an older layout, which is not needed."""
        assert self.metadata is not None
        strict = not self.allow_partial_load
        return create_default_local_load_plan(self.state_dict, self.metadata, strict)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        """Decode a value, and put it in its place in the state dict."""
        name = read_item.dest_index.fqn
        path = self.mappings[name] if self.flatten_state_dict else (name,)
        self._put(path, self._types.decode(value.read(), name))

    def _shape(self, state: dict[object, object], metadata: Metadata) -> list[tuple[Path, object]]:
        saved = metadata.storage_data
        values = saved.values if isinstance(saved, FlatState) else {}
        layout = saved.layout if isinstance(saved, FlatState) else None
        shaper = TargetShaper(
            metadata,
            lambda name: self._types.decode(values.get(name, b""), name),
            has_real_keys=layout is not None,
            allow_partial_load=self.allow_partial_load,
        )
        if layout is None:
            shaper.shape(state, text_tree(metadata))
        else:
            shaper.shape(state, checked_tree(self._types.decode(layout), has_real_keys=True))
        return shaper.hidden

    def _put(self, path: Path, value: object) -> None:
        holder: Any = self.original_state_dict
        for step in path[:-1]:
            holder = holder[self._key(holder, step)]
        holder[self._key(holder, path[-1])] = value

    def _key(self, holder: object, step: object) -> object:
        """Find the real key for a step of torch's paths, which have each key as text."""
        if not isinstance(holder, Mapping) or step in holder:
            return step
        if id(holder) not in self._keys:
            self._keys[id(holder)] = {str(key): key for key in holder}
        return self._keys[id(holder)].get(str(step), step)
