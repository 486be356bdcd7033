"""Verified safetensors files, with no pickle, for torch.distributed.checkpoint.

Each rank saves its tensors under a file name that no save has had before. When all have, the
coordinator replaces the index, which is the commit, and removes the files of earlier saves. The
index says which file has which box, so a rank opens only the files that it needs. It also holds
each value that is no tensor, as a message of its own, so a value that nobody asks for needs no
registered type. docs/format.md has the details.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import tensorpost as tp

try:
    import torch
    import torch.distributed as dist
    from torch.distributed.checkpoint import planner as planning
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
    from torch.distributed.checkpoint.metadata import (
        BytesStorageMetadata,
        ChunkStorageMetadata,
        Metadata,
        MetadataIndex,
        TensorProperties,
        TensorStorageMetadata,
    )
    from torch.distributed.checkpoint.planner import (
        LoadItemType,
        LoadPlan,
        ReadItem,
        SavePlan,
        WriteItem,
        WriteItemType,
    )
    from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
except ImportError as error:
    raise ImportError('this module needs torch: pip install "tensorpost[torch]"') from error

__all__ = ["LoadPlanner", "Reader", "SavePlanner", "Writer"]

Location = str | os.PathLike[str]

_INDEX = "ranks.index"
_OWN_NAME = "__file__"  # the key under which a rank's file has its name
_RANK_FILE = re.compile(r"rank-\d{5,}-of-\d{5,}-[0-9a-f]{16}\.safetensors")
_SHARD = "tensorpost.shard"
_WEB = "http://", "https://"
_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if type(dtype) is torch.dtype
}


class _Storage:
    """The folder of a checkpoint."""

    def __init__(
        self,
        path: Location | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        key: bytes | None = None,
    ) -> None:
        tp.encode(None, key=key)  # refuses a wrong key now, not at the first save
        self.checkpoint_id = path
        self._options: dict[str, Any] = {"storage_options": storage_options, "key": key}

    def reset(self, checkpoint_id: Location | None = None) -> None:
        """Use this folder from now on."""
        self.checkpoint_id = checkpoint_id or self.checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        """Whether this can name a folder."""
        return isinstance(checkpoint_id, str | os.PathLike) and bool(os.fspath(checkpoint_id))

    def _path(self, name: str = "") -> str:
        if not self.checkpoint_id:
            raise ValueError(f"name a folder, in {type(self).__name__}(path) or as checkpoint_id=")
        folder = os.fspath(self.checkpoint_id)
        folder, mark, query = folder.partition("?") if folder.startswith(_WEB) else (folder, "", "")
        return f"{folder.rstrip('/')}/{name}{mark}{query}"


class Writer(_Storage, StorageWriter):
    """Writes one safetensors file for each rank. The old checkpoint stays until all are complete.

    It also works with torch's `DefaultSavePlanner` and its subclasses, and then encodes the values
    that are no tensors itself, with the global registry.

    Args:
        path: A folder that all ranks share, or an fsspec URL. `checkpoint_id=` overrides it.
        storage_options: Options for fsspec's file system, such as credentials.
        key: A secret of at least 16 bytes with which to sign. Readers then need it too.

    Example:
        `dcp.save(state, storage_writer=Writer("ckpt"), planner=SavePlanner())`
    """

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Refuse a save in which no rank learns that all others have finished."""
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        if not (is_alone or kwargs.get("use_collectives", True)):
            raise ValueError("the ranks commit a checkpoint together; leave out use_collectives=")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """The plan as it is."""
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Tell each rank how its file's name starts. A planner may reuse that in later saves."""
        self._older = self._rank_files()
        return [
            replace(plan, storage_data=f"rank-{rank:05}-of-{len(plans):05}")
            for rank, plan in enumerate(plans)
        ]

    def write_data(
        self, plan: SavePlan, planner: planning.SavePlanner
    ) -> torch.futures.Future[list[WriteResult]]:
        """Save this rank's tensors. Its other values go to the coordinator, as messages."""
        file = f"{plan.storage_data}-{os.urandom(8).hex()}.safetensors"
        content: dict[Hashable, Any] = {_OWN_NAME: file}
        results = [WriteResult(MetadataIndex(_OWN_NAME), 0, file)]  # `finish` expects it first
        for item in plan.items:
            name, data = item.index.fqn, item.tensor_data
            if data is None:
                message = _message_of(item, planner)
                results.append(WriteResult(item.index, len(message), message))
                continue
            tensor: Any = planner.resolve_data(item)
            local = tensor.detach()
            is_whole = local.shape == data.size
            value = local if is_whole else tp.Shard(local, data.size, data.chunk.offsets)
            content[(name, *data.chunk.offsets) if name in content else name] = value
            size = local.numel() * local.element_size()
            results.append(WriteResult(item.index, size, [*data.chunk.offsets, *local.shape]))
        tp.save(content, self._path(file), **self._options)
        return _finished(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Commit the checkpoint, and remove the files of earlier saves."""
        files = [written[0].storage_data for written in results]
        if missing := sorted(set(files) - self._rank_files()):
            raise tp.TransferError(
                f"the coordinator does not see {missing[0]}, so nothing was committed; all ranks "
                "must save to one shared folder, and one save to a folder may run at a time"
            )
        values: dict[str, bytes] = {}
        boxes: dict[str, list[int]] = {}
        for rank, result in ((rank, r) for rank, own in enumerate(results) for r in own[1:]):
            if isinstance(result.storage_data, bytes):
                values[result.index.fqn] = result.storage_data
            else:
                boxes.setdefault(result.index.fqn, []).extend((rank, *result.storage_data))
        tensors = {
            name: [
                str(found.properties.dtype).removeprefix("torch."),
                list(found.size),
                np.array(boxes[name], "<i8").tobytes(),
            ]
            for name, found in metadata.state_dict_metadata.items()
            if isinstance(found, TensorStorageMetadata)
        }
        index = {"files": files, "tensors": tensors, "values": values}
        tp.save(
            {"version": 1, "tree": _tree(metadata), **index}, self._path(_INDEX), **self._options
        )
        system, folder = self._file_system()
        for name in self._older:
            with contextlib.suppress(Exception):  # the next save tries again
                system.rm_file(f"{folder}/{name}")

    def _file_system(self) -> tuple[Any, str]:
        import fsspec  # torch depends on it

        path, options = self._path(), self._options["storage_options"] or {}
        if "://" not in path or path.startswith("file://"):
            return fsspec.filesystem("file"), path.rstrip("/")  # in which `::` means nothing
        system, folder = fsspec.core.url_to_fs(path, **options)
        return system, folder.rstrip("/")

    def _rank_files(self) -> set[str]:
        system, folder = self._file_system()
        system.invalidate_cache(folder)
        try:
            names = (path.rpartition("/")[2] for path in system.ls(folder, detail=False))
        except FileNotFoundError:
            return set()
        return set(filter(_RANK_FILE.fullmatch, names))


class Reader(_Storage, StorageReader):
    """Reads what `Writer` wrote, for any sharding, and checks each byte against its digest.

    It also works with torch's `DefaultLoadPlanner`, and then decodes the values that are no tensors
    itself, with the global registry.

    Args:
        path: The checkpoint's folder, or an fsspec URL. `checkpoint_id=` overrides it.
        storage_options: Options for fsspec's file system, such as credentials.
        key: The secret with which it was signed.

    Example:
        `dcp.load(state, storage_reader=Reader("ckpt"), planner=LoadPlanner())`
    """

    def read_metadata(self, *args: Any, **_: Any) -> Metadata:
        """The names, shapes and boxes in the checkpoint. Raises FileNotFoundError for none."""
        try:
            index = tp.load(self._path(_INDEX), **self._options)
        except FileNotFoundError as error:
            advice = "If torch's own writer saved it, load it without Reader and LoadPlanner"
            error.args = (f"{error}. {advice}",)
            raise
        if index["version"] != 1:
            raise tp.DecodeError("this checkpoint is of a newer version; upgrade tensorpost")
        if not all(map(_RANK_FILE.fullmatch, index["files"])):
            raise tp.CorruptError(f"{_INDEX} names a file that is no rank's; it is not followed")
        found: dict[str, Any] = {name: BytesStorageMetadata() for name in index["values"]}
        places = {MetadataIndex(name): message for name, message in index["values"].items()}
        for name, (dtype, shape, boxes) in index["tensors"].items():
            chunks, axes = [], len(shape)
            for rank, *box in np.frombuffer(boxes, "<i8").reshape(-1, 1 + 2 * axes).tolist():
                offset, size = torch.Size(box[:axes]), torch.Size(box[axes:])
                chunks.append(ChunkStorageMetadata(offset, size))
                if size.numel() or not axes:  # an empty box may start where another does
                    places[MetadataIndex(name, offset)] = index["files"][rank]
            properties = TensorProperties(_DTYPES[dtype])
            found[name] = TensorStorageMetadata(properties, torch.Size(shape), chunks)
        self._save = index["files"][0]
        return Metadata(found, dict(_paths(index["tree"], ())), places)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """Remember where everything lies."""
        self._places = metadata.storage_data

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """Tell the coordinator which save this rank has found."""
        return replace(plan, storage_data=self._save)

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
        """Fill this rank's tensors in place, all in one download."""
        files: dict[str, Any] = {}
        wanted: dict[Hashable, tuple[tp.Lazy, Any]] = {}
        filled = []
        for item in plan.items:
            if item.type == LoadItemType.BYTE_IO:
                _give_value(item, self._places[MetadataIndex(item.storage_index.fqn)], planner)
            elif item.lengths.numel():
                source, target = self._source(item, files), planner.resolve_tensor(item)
                filled.append((item, target))
                if source.shape is not None and (memory := _memory_of(target)):
                    is_all, at = source.shape == target.shape, item.storage_offsets
                    box = target if is_all else tp.Shard(target, source.shape, at)
                    wanted[memory] = source, box  # tied tensors are filled once
                else:  # such as a sparse or a quantized tensor
                    target.copy_(_narrowed(tp.fetch(source), item))
        if wanted:
            lazies, boxes = zip(*wanted.values(), strict=True)
            tp.fetch(lazies, into=boxes)
        for item, target in filled:
            planner.commit_tensor(item, target)
        return _finished(None)

    def _source(self, item: ReadItem, files: dict[str, Any]) -> Any:
        """The lazy tensor that a rank saved for this item."""
        index, name = item.storage_index, self._places[item.storage_index]
        if name not in files:
            files[name] = tp.load(self._path(name), lazy=True, cast=True, **self._options)
            if files[name].get(_OWN_NAME) != name:
                raise tp.CorruptError(f"{name} is of another rank or save; get all files again")
        value = files[name].get((index.fqn, *(index.offset or ())), files[name][index.fqn])
        return value.local if isinstance(value, tp.Shard) else value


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
        self, *, registry: tp.Registry | None = None, allow_pickle: bool = False, **options: Any
    ) -> None:
        super().__init__(**options)
        self._options: dict[str, Any] = {"registry": registry, "allow_pickle": allow_pickle}

    def create_local_plan(self) -> SavePlan:
        """torch's plan, and which of its tensors are tied."""
        plan = super().create_local_plan()
        tensors = (item.index for item in plan.items if item.tensor_data is not None)
        memory = {index: _memory_of(self.lookup_object(index)) for index in tensors}
        uses = Counter(filter(None, memory.values()))
        tied = frozenset(index.fqn for index, place in memory.items() if uses[place] > 1)
        return _PlanWithTies(**vars(plan), tied=tied)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """The first replica saves all names of a tied tensor. torch would deal them out."""
        tied = {name for plan in all_plans for name in getattr(plan, "tied", ())}
        taken: set[MetadataIndex] = set()
        plans = []
        for plan in all_plans:
            plans.append(replace(plan, items=[i for i in plan.items if i.index not in taken]))
            taken.update(item.index for item in plan.items if item.index.fqn in tied)
        return super().create_global_plan(plans)

    def transform_object(self, write_item: WriteItem, object: Any) -> Any:
        """A tensor as it is, and any other value as a message."""
        if write_item.type != WriteItemType.BYTE_IO:
            return object
        return io.BytesIO(_encoded(write_item.index.fqn, object, **self._options))


class LoadPlanner(DefaultLoadPlanner):
    """torch's planner, but it decodes where that unpickles.

    Args:
        registry: The types that may be loaded beside tensors. By default, the global registry.
        allow_pickle: Load what `SavePlanner(allow_pickle=True)` pickled, which can run code.
        **options: The options of `DefaultLoadPlanner`, such as `allow_partial_load=`.

    Example:
        `dcp.load(state, storage_reader=Reader("ckpt"), planner=LoadPlanner())`
    """

    def __init__(
        self, *, registry: tp.Registry | None = None, allow_pickle: bool = False, **options: Any
    ) -> None:
        super().__init__(**options)
        self._options: dict[str, Any] = {"registry": registry, "allow_pickle": allow_pickle}

    def create_local_plan(self) -> LoadPlan:
        """torch's plan, with a warning if an empty dict hides saved values from it."""
        plan = super().create_local_plan()
        paths = getattr(self.metadata, "planner_data", None)
        if self.flatten_state_dict and not self.allow_partial_load and isinstance(paths, dict):
            empty = set(_empty_dicts(self.original_state_dict, ()))
            depths = {len(path) for path in empty}
            left = [
                name
                for name, path in paths.items()
                if name not in self.state_dict and any(path[:n] in empty for n in depths)
            ]
            if left:
                text = (
                    f"{len(left)} saved values, such as {left[0]!r}, are not loaded: torch fills "
                    "only the keys that the state has, and it has an empty dict there. Take a new "
                    "optimizer's state from get_state_dict(model, optimizer), read other dicts "
                    "with tensorpost.load(path, select=...), or pass allow_partial_load=True"
                )
                warnings.warn(tp.MismatchWarning(text, unexpected=left), stacklevel=1)
        return plan

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        """The plan as it is."""
        self._keys: dict[int, dict[str, Any]] = {}  # by a mapping's id: its keys, by their text
        return new_plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        """Decode a value, and put it in its place in the state dict."""
        name = read_item.dest_index.fqn
        with _naming(name):
            decoded = tp.decode(value.read(), **self._options)
        *steps, last = self.mappings[name] if self.flatten_state_dict else [name]
        holder: Any = self.original_state_dict
        for step in steps:
            holder = holder[self._key(holder, step)]
        holder[self._key(holder, last)] = decoded

    def _key(self, holder: Any, step: Any) -> Any:
        """torch's paths have each key as text."""
        if not isinstance(holder, Mapping) or step in holder:
            return step
        if id(holder) not in self._keys:
            self._keys[id(holder)] = {str(key): key for key in holder}
        return self._keys[id(holder)].get(step, step)


def _empty_dicts(node: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Their paths, as torch spells them."""
    if isinstance(node, Mapping):
        if not node:
            yield path
        for key, child in node.items():
            yield from _empty_dicts(child, (*path, str(key)))
    elif isinstance(node, list):
        for position, child in enumerate(node):
            yield from _empty_dicts(child, (*path, position))


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except tp.TensorpostError as error:
        error.args = (f"in the state dict's {name!r}: {error}",)
        raise


def _encoded(name: str, value: Any, **options: Any) -> bytes:
    with _naming(name):
        message = tp.encode(value, **options)
        if _SHARD.encode() in message and _SHARD in tp.inspect(message)["types"]:
            raise tp.EncodeError(
                "only one rank's part of its shards would be saved; "
                "use DTensors, and hold them in dicts and lists"
            )
    return message


def _message_of(item: WriteItem, planner: Any) -> bytes:
    if isinstance(planner, SavePlanner):
        data: Any = planner.resolve_data(item)
        return bytes(data.getvalue())
    if not isinstance(planner, DefaultSavePlanner):
        raise TypeError(
            f"this planner may pickle {item.index.fqn!r}; derive it from {__name__}.SavePlanner"
        )
    return _encoded(item.index.fqn, planner.lookup_object(item.index))


def _give_value(item: ReadItem, message: bytes, planner: planning.LoadPlanner) -> None:
    stream = io.BytesIO(message)
    if not isinstance(planner, LoadPlanner):  # it expects a pickle, and gets one that we have made
        with _naming(item.dest_index.fqn):
            torch.save(tp.decode(message), stream := io.BytesIO())
        stream.seek(0)
    planner.load_bytes(item, stream)


def _memory_of(tensor: Any) -> Hashable:
    """What tied tensors have in common. None for all but plain ones with elements."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
    if not is_plain or tensor.layout != torch.strided or not tensor.data_ptr():
        return None
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _narrowed(tensor: Any, item: ReadItem) -> Any:
    for axis, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
        tensor = tensor if length == tensor.shape[axis] else tensor.narrow(axis, start, length)
    return tensor


def _tree(metadata: Metadata) -> Any:
    """The state dict's dicts and lists, with a name in place of each value."""
    paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    root: dict[Any, Any] = {}
    for name in filter(
        metadata.state_dict_metadata.__contains__, paths | metadata.state_dict_metadata
    ):
        *steps, last = paths.get(name, [name])
        holder = root
        for step in steps:
            holder = holder.setdefault(step, {})
        holder[last] = name
    return {key: _with_lists(node) for key, node in root.items()}


def _with_lists(node: Any) -> Any:
    if isinstance(node, str):
        return node
    if node and all(type(step) is int for step in node):  # torch leaves out what is empty
        return [_with_lists(node.get(position, {})) for position in range(max(node) + 1)]
    return {key: _with_lists(child) for key, child in node.items()}


def _paths(node: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, tuple[Any, ...]]]:
    if isinstance(node, str):
        yield node, path
        return
    for step, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from _paths(child, (*path, step))


def _finished(result: Any) -> torch.futures.Future[Any]:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return future
