"""Keep the ranks of a job from replacing each other's parts of a model under one path."""

from __future__ import annotations

import contextlib
import sys

from tensorpost.checkpoint.container import Checkpoint
from tensorpost.checkpoint.locating import find_by_name
from tensorpost.checkpoint.naming import dotted
from tensorpost.checkpoint.safetensors_files import join_shards, open_safetensors, open_shards
from tensorpost.checkpoint.safetensors_header import RANK
from tensorpost.engine import Flattened
from tensorpost.errors import ConflictError, DecodeError, MissingFileError, brief
from tensorpost.storage.folders import Folder, show_location
from tensorpost.wire.boxes import Box, whole
from tensorpost.wire.limits import DEFAULT_LIMITS
from tensorpost.wire.paths import arrays
from tensorpost.wire.table import SHARD


def _boxes(root: object) -> dict[str, Box | None]:
    """Map the name of each array to the box that is held of it, or to None if all of it is."""
    return {dotted(at): None if n.box == whole(n.shape) else n.box for at, n in arrays(root)}


def _rank() -> str | None:
    """Return this process's rank, if it is one of several."""
    group = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        return str(group.get_rank()) if group.get_world_size() > 1 else None
    return None


def _stored(folder: Folder, name: str) -> Checkpoint | None:
    found = find_by_name(folder, name)
    if found is None:
        return None
    if found.name == name:
        return open_safetensors(found.folder, name, found.reader, DEFAULT_LIMITS, None)
    index, shards = open_shards(found.folder, found.name, found.reader, DEFAULT_LIMITS)
    return join_shards(found.folder, found.name, index, shards, DEFAULT_LIMITS, None)


def _saver(checkpoint: Checkpoint) -> str | None:
    """Return the rank that saved a checkpoint, if it was one of several."""
    return next((header.metadata.get(RANK) for header in checkpoint.headers.values()), None)


class RankParts:
    """The boxes that a value holds of its Shards and DTensors."""

    def __init__(self, flat: Flattened) -> None:
        self._flat = flat
        has_shards = any(name == SHARD for name, _ in flat.types)
        self._boxes = _boxes(flat.outline()) if has_shards else {}
        self._first = next((name for name, box in self._boxes.items() if box is not None), None)
        self._rank = _rank()
        self.metadata = {} if self._rank is None else {RANK: self._rank}

    @property
    def is_partial(self) -> bool:
        return self._first is not None

    def check(self, folder: Folder, name: str) -> None:
        """Raise unless these parts may replace the checkpoint `name`."""
        if self.is_partial:
            with contextlib.suppress(DecodeError, MissingFileError):  # a damaged one may go
                if (old := _stored(folder, name)) and not self._may_replace(old):
                    raise self.conflict(folder, name)
        elif self._rank is not None:
            # A writer of whole arrays needs no right to read.
            with contextlib.suppress(DecodeError, MissingFileError, PermissionError):
                if (old := _stored(folder, name)) and _saver(old) not in (None, self._rank):
                    self._check_names(old, show_location(folder.path(name)))

    def _check_names(self, old: Checkpoint, shown: str) -> None:
        """Replicas of a model have the same names, and the stages of a pipeline do not."""
        if lost := _boxes(old.outline()).keys() - _boxes(self._flat.outline()).keys():
            raise ConflictError(
                f"rank {_saver(old)} saved {shown}, with {brief(min(lost))}, which rank "
                f"{self._rank} lacks. Save each rank to a path of its own, or use tensorpost."
                "Checkpoints; or remove that checkpoint first, if it is out of date"
            )

    def _may_replace(self, old: Checkpoint) -> bool:
        boxes = _boxes(old.outline())
        parts = {name: box for name, box in boxes.items() if box is not None}
        if parts:
            is_own = self._rank is not None and _saver(old) == self._rank
            return is_own or parts.items() <= self._boxes.items()
        # A whole checkpoint would be lost for one rank's part of its successor.
        return self._rank is None and not any(self._boxes.get(name) for name in boxes)

    def conflict(self, folder: Folder, name: str) -> ConflictError:
        return ConflictError(
            f"this process holds only a part of {brief(self._first)}, and "
            f"{show_location(folder.path(name))} holds other parts or a whole checkpoint, which it "
            "would replace. Save each rank to a path of its own, or use torch.distributed."
            "checkpoint with tensorpost.integrations.dcp, or gather the tensors with full_tensor()"
        )
