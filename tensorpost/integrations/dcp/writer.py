"""`Writer`: from torch's save plans to a folder of ranks."""

from __future__ import annotations

import inspect
import io
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import reduce

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import planner as planning
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult

import tensorpost as tp
from tensorpost.checkpoint.ranks import (
    FlatState,
    RankCommit,
    RankFile,
    RankIndex,
    StoredTensor,
    refuse_meta,
)
from tensorpost.integrations.dcp.layouts import layout_of, merge_templates, template_of, text_tree
from tensorpost.integrations.dcp.planners import SavePlanner
from tensorpost.integrations.dcp.storage import Storage, finished
from tensorpost.integrations.dcp.tensors import is_dense, memory_of
from tensorpost.integrations.dcp.values import Types

_SMALL = 64 << 10  # bytes


@dataclass(frozen=True)
class _Report:
    """What a rank tells the coordinator about its part of a save."""

    file: RankFile
    template: bytes | None
    values: dict[str, bytes]
    boxes: list[tuple[str, tuple[int, ...]]]  # a tensor's name, and a box's offset and size


class Writer(Storage, StorageWriter):
    """Writes one safetensors file for each rank. The old checkpoint stays until all are complete.

    It also works with torch's `DefaultSavePlanner` and its subclasses, and then encodes the values
    that are no tensors itself, with the global registry. Of two saves to one folder that overlap
    in time, one is committed whole and the other raises.

    Args:
        path: A folder that all ranks share, or an fsspec URL. `checkpoint_id=` overrides it.
        storage_options: Options for fsspec's file system, such as credentials.
        key: A secret of at least 16 bytes with which to sign. Readers then need it too.

    Example:
        `dcp.save(state, storage_writer=Writer("ckpt"), planner=SavePlanner())`
    """

    _commit: RankCommit | None = None
    _global_types = Types()

    def __getstate__(self) -> dict[str, object]:
        """For a save in another process, take along the types that are registered in this one."""
        return {**vars(self), "_commit": None, "_global_types": Types()}

    def set_up_storage_writer(self, is_coordinator: bool, *args: object, **kwargs: object) -> None:
        """Refuse a save in which no rank learns that all others have finished."""
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        if not (is_alone or kwargs.get("use_collectives", True)):
            raise tp.UsageError("the ranks commit together; leave out use_collectives=")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """Return the plan as it is."""
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Begin the commit, and tell each rank its number. A planner may cache these plans."""
        self._commit = self._folder().begin()
        return [replace(plan, storage_data=(rank, len(plans))) for rank, plan in enumerate(plans)]

    def write_data(
        self, plan: SavePlan, planner: planning.SavePlanner
    ) -> torch.futures.Future[list[WriteResult]]:
        """Save this rank's tensors. Its other values go to the coordinator, as messages."""
        types = planner._types if isinstance(planner, SavePlanner) else self._global_types
        self._types = types  # for `finish`, which is not given the planner
        state = _nested_state(planner)
        refuse_meta(state, types.registry)
        template = None if state is None else types.encode(template_of(dict(state), types))
        values = {
            item.index.fqn: _message_of(item, planner, types)
            for item in plan.items
            if item.tensor_data is None
        }
        rank, count = plan.storage_data
        content, boxes = _tensors_of(plan, planner)
        for name in _small_replicas(content) if count > 1 else ():
            values[name] = types.encode(content.pop(name), name)
        file = self._folder().write(rank, count, content, types.registry, types.allow_pickle)
        report = _Report(file, template, values, boxes)
        return finished([WriteResult(MetadataIndex(file.name), file.size or 0, report)])

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Commit the checkpoint, and remove the files of earlier saves."""
        assert self._commit is not None, "torch calls prepare_global_plan first"
        reports: list[_Report] = [written[0].storage_data for written in results]
        values = {name: value for report in reports for name, value in report.values.items()}
        rows: dict[str, list[tuple[int, ...]]] = {}
        for rank, report in enumerate(reports):
            for name, box in report.boxes:
                rows.setdefault(name, []).append((rank, *box))
        tensors = {
            name: StoredTensor.of(
                str(found.properties.dtype).removeprefix("torch."), found.size, rows[name]
            )
            for name, found in metadata.state_dict_metadata.items()
            if isinstance(found, TensorStorageMetadata)
        }
        tree, layout = text_tree(metadata), None
        if templates := dict.fromkeys(report.template for report in reports if report.template):
            template = reduce(merge_templates, map(self._types.decode, templates))
            layout = self._types.encode(layout_of(tree, template, values))
        flat = FlatState(tree, layout, tensors, values)
        self._commit.finish(RankIndex([report.file for report in reports], flat))


def _nested_state(planner: planning.SavePlanner) -> dict[str, object] | None:
    """Find the state as it was before the planner flattened it.

    torch's own planners do not keep it, and torch never shows it to a writer. Without it, integer
    keys would be saved as text, so it is taken from the call of torch's that is running this save.
    """
    if isinstance(planner, SavePlanner):
        return planner._nested_state
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_save_state_dict":
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("state_dict")


def _message_of(item: WriteItem, planner: planning.SavePlanner, types: Types) -> bytes:
    if isinstance(planner, SavePlanner):
        data = planner.resolve_data(item)
        assert isinstance(data, io.BytesIO)
        return data.getvalue()
    if not isinstance(planner, DefaultSavePlanner):
        raise TypeError(
            f"this planner may pickle {item.index.fqn!r}; derive it from {__package__}.SavePlanner"
        )
    return types.encode(planner.lookup_object(item.index), item.index.fqn)


def _tensors_of(
    plan: SavePlan, planner: planning.SavePlanner
) -> tuple[dict[Hashable, object], list[tuple[str, tuple[int, ...]]]]:
    """Return the value of a rank's file, and the boxes in it."""
    content: dict[Hashable, object] = {}
    detached: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    boxes = []
    for item in plan.items:
        if item.tensor_data is None:
            continue
        name, shape, offset = item.index.fqn, item.tensor_data.size, item.tensor_data.chunk.offsets
        tensor = _resolved(item, planner)
        _, local = detached.setdefault(id(tensor), (tensor, tensor.detach()))  # one stays one
        key = (name, *offset) if name in content else name
        # Only a dense tensor can be a `Shard`. For any other, the index alone has its box.
        is_shard = local.shape != shape and is_dense(local)
        content[key] = tp.Shard(local, shape, offset) if is_shard else local
        boxes.append((name, (*offset, *local.shape)))
    return content, boxes


def _resolved(item: WriteItem, planner: planning.SavePlanner) -> torch.Tensor:
    """Return an item's tensor. One that the planner made is copied, as it may reuse a buffer."""
    tensor = planner.resolve_data(item)
    assert isinstance(tensor, torch.Tensor)
    own = planner.lookup_object(item.index) if isinstance(planner, DefaultSavePlanner) else None
    is_own = own is not None and memory_of(own) == memory_of(tensor)
    return tensor if is_own else tensor.detach().clone()


def _small_replicas(content: dict[Hashable, object]) -> list[str]:
    """Choose the tensors that go in the index, which every rank reads anyway.

    torch deals whole tensors, such as Adam's steps, out over the ranks, and every rank loads all
    of them. Each would cost it a whole chunk of another rank's file.
    """
    parts = (value.local if isinstance(value, tp.Shard) else value for value in content.values())
    dense = [part for part in parts if isinstance(part, torch.Tensor) and is_dense(part)]
    uses = Counter(map(memory_of, dense))
    small = {
        name: value.nbytes
        for name, value in content.items()
        if isinstance(name, str) and isinstance(value, torch.Tensor) and is_dense(value)
        if value.nbytes < _SMALL and uses[memory_of(value)] == 1  # tied ones must stay together
    }
    rest = sum(part.nbytes for part in dense) - sum(small.values())
    return list(small) if rest > _SMALL else []
