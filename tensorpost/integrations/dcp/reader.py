"""`Reader`: from a folder of ranks to the tensors and values that torch's load plans ask for."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.distributed.checkpoint import planner as planning
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem
from torch.distributed.checkpoint.storage import StorageReader

import tensorpost as tp
from tensorpost.checkpoint.ranks import StoredTensor, paths_in
from tensorpost.integrations.dcp.filling import Batch, fill
from tensorpost.integrations.dcp.planners import LoadPlanner
from tensorpost.integrations.dcp.storage import Storage, finished
from tensorpost.integrations.dcp.values import Types

_OPEN_FILES = 16  # at a time: a job may have more ranks than a process has descriptors
_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if type(dtype) is torch.dtype
}


class Reader(Storage, StorageReader):
    """Reads what `Writer` wrote, for any sharding, and checks each byte against its digest.

    A rank opens only the files that hold its boxes. The reader also works with torch's
    `DefaultLoadPlanner`, and then decodes the values that are no tensors with the global registry.

    Args:
        path: The checkpoint's folder, or an fsspec URL. `checkpoint_id=` overrides it.
        storage_options: Options for fsspec's file system, such as credentials.
        key: The secret with which it was signed.

    Example:
        `dcp.load(state, storage_reader=Reader("ckpt"), planner=LoadPlanner())`
    """

    def read_metadata(self, *args: object, **_: object) -> Metadata:
        """Return the checkpoint's names, shapes and boxes. Raises FileNotFoundError for none."""
        try:
            self._index = self._folder().read_index()
        except FileNotFoundError as error:
            advice = "If torch's own writer saved it, load it without Reader and LoadPlanner"
            error.args = (f"{error}. {advice}",)
            raise
        if self._index.flat is None:
            raise tp.DecodeError("tensorpost.Checkpoints saved this; read it with tensorpost.load")
        self._flat = self._index.flat
        paths = dict(paths_in(self._flat.tree))
        tensors = self._flat.tensors
        found = {
            name: _described(tensors[name]) if name in tensors else BytesStorageMetadata()
            for name in paths
        }
        return Metadata(found, paths, self._flat)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: object, **kwargs: object
    ) -> None:
        """Do nothing: `read_metadata` has kept the index."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """Tell the coordinator which save this rank has found."""
        return replace(plan, storage_data=self._index.files[0].name)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Refuse to go on unless all ranks have found the same save."""
        if len({plan.storage_data for plan in plans}) > 1:
            raise tp.TransferError(
                "the ranks have found different saves; give all one folder, and load again"
            )
        return plans

    @torch.no_grad()
    def read_data(
        self, plan: LoadPlan, planner: planning.LoadPlanner
    ) -> torch.futures.Future[None]:
        """Fill this rank's tensors in place, and hand its other values to the planner."""
        items = plan.items
        if isinstance(planner, DefaultLoadPlanner) and _plans_as_torch_does(planner):
            items = [item for item in items if item.type != LoadItemType.BYTE_IO]
            ours, taken = _replacement_for(planner), {item.dest_index.fqn for item in items}
            rest = ours.create_local_plan().items
            self._read([item for item in rest if item.dest_index.fqn not in taken], ours)
        self._read(items, planner)
        return finished(None)

    def _read(self, items: list[ReadItem], planner: planning.LoadPlanner) -> None:
        types = planner._types if isinstance(planner, LoadPlanner) else Types()
        tensors = []
        for item in items:
            if item.type == LoadItemType.BYTE_IO:
                _give_value(item, self._flat.values[item.storage_index.fqn], planner)
            elif item.lengths.numel():
                tensors.append(item)
        fill(tensors, self._batches(tensors, types), planner)

    def _batches(self, items: list[ReadItem], types: Types) -> Iterator[Batch]:
        """Yield the items' positions with their saved tensors, from a few files at a time."""
        values, in_index = self._flat.values, {}
        by_rank: dict[int, list[int]] = {}
        holders: dict[str, dict[tuple[int, ...], int]] = {}
        for position, item in enumerate(items):
            name = item.storage_index.fqn
            if name in values:
                in_index[position] = types.decode(values[name], name)
                continue
            if name not in holders:
                boxes = self._flat.tensors[
                    name
                ].boxes()  # an empty one may start where another does
                holders[name] = {box.offset: box.rank for box in boxes if 0 not in box.size}
            by_rank.setdefault(holders[name][_offset_of(item)], []).append(position)
        yield in_index
        folder, ranks = self._folder(), list(by_rank)
        for start in range(0, len(ranks), _OPEN_FILES):
            batch: Batch = {}
            for rank in ranks[start : start + _OPEN_FILES]:
                file = self._index.files[rank]
                content = folder.lazy_content(file, types.registry, types.allow_pickle)
                batch |= {at: _saved_tensor(content, items[at]) for at in by_rank[rank]}
            yield batch


def _described(tensor: StoredTensor) -> TensorStorageMetadata:
    if tensor.dtype not in _DTYPES:
        raise tp.DecodeError(f"this torch lacks the dtype {tensor.dtype[:40]!r}; upgrade torch")
    chunks = [
        ChunkStorageMetadata(torch.Size(b.offset), torch.Size(b.size)) for b in tensor.boxes()
    ]
    properties = TensorProperties(_DTYPES[tensor.dtype])
    return TensorStorageMetadata(properties, torch.Size(tensor.shape), chunks)


def _offset_of(item: ReadItem) -> tuple[int, ...]:
    return tuple(item.storage_index.offset or ())


def _saved_tensor(content: dict[object, object], item: ReadItem) -> object:
    name = item.storage_index.fqn
    if name not in content:
        raise tp.CorruptError(f"a rank's file lacks {name!r}; get all files again")
    value = content.get((name, *_offset_of(item)), content[name])
    return value.local if isinstance(value, tp.Shard) else value


def _plans_as_torch_does(planner: DefaultLoadPlanner) -> bool:
    """Whether it changes at most how tensors are filled, so that ours can load all the rest.

    torch's planner would leave out saved items, and add a text key beside each integer one.
    """
    methods = (
        "set_up_planner",
        "create_local_plan",
        "create_global_plan",
        "finish_plan",
        "load_bytes",
    )
    return all(getattr(type(planner), m) is getattr(DefaultLoadPlanner, m) for m in methods)


def _replacement_for(stock: DefaultLoadPlanner) -> LoadPlanner:
    planner = LoadPlanner(
        flatten_state_dict=stock.flatten_state_dict,
        flatten_sharded_tensors=stock.flatten_sharded_tensors,
        allow_partial_load=stock.allow_partial_load,
    )
    planner.set_up_planner(stock.original_state_dict, stock.metadata, stock.is_coordinator)
    return planner


def _give_value(item: ReadItem, message: bytes, planner: planning.LoadPlanner) -> None:
    stream = io.BytesIO(message)
    if not isinstance(planner, LoadPlanner):  # it expects a pickle, and gets one that we have made
        torch.save(Types().decode(message, item.dest_index.fqn), stream := io.BytesIO())
        stream.seek(0)
    planner.load_bytes(item, stream)
