"""Keep the ranks of a job from replacing each other's parts of an array under one path."""

from __future__ import annotations

import contextlib
import sys

from tensorpost.checkpoint.locating import Found, find_by_name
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


class RankParts:
    """The boxes that a value holds of its Shards and DTensors."""

    def __init__(self, flat: Flattened) -> None:
        has_shards = any(name == SHARD for name, _ in flat.types)
        self._boxes = _boxes(flat.outline()) if has_shards else {}
        self._first = next((name for name, box in self._boxes.items() if box is not None), None)
        self._rank = _rank() if self.is_partial else None
        self.metadata = {} if self._rank is None else {RANK: self._rank}

    @property
    def is_partial(self) -> bool:
        return self._first is not None

    def check(self, folder: Folder, name: str) -> None:
        """Raise unless these parts may replace the checkpoint `name`."""
        found = find_by_name(folder, name)
        if found is not None:
            with contextlib.suppress(DecodeError, MissingFileError):  # a damaged one may go
                if not self._may_replace(found, is_index=found.name != name):
                    raise self.conflict(folder, name)

    def _may_replace(self, found: Found, is_index: bool) -> bool:
        folder, name, reader = found[:3]
        if is_index:
            index, shards = open_shards(folder, name, reader, DEFAULT_LIMITS)
            old = join_shards(folder, name, index, shards, DEFAULT_LIMITS, None)
        else:
            old = open_safetensors(folder, name, reader, DEFAULT_LIMITS, None)
        if self._rank and any(h.metadata.get(RANK) == self._rank for h in old.headers.values()):
            return True
        boxes = _boxes(old.outline())
        parts = {name: box for name, box in boxes.items() if box is not None}
        if parts:
            return parts.items() <= self._boxes.items()
        # A whole checkpoint would be lost for one rank's part of its successor.
        return self._rank is None and not any(self._boxes.get(name) for name in boxes)

    def conflict(self, folder: Folder, name: str) -> ConflictError:
        return ConflictError(
            f"this process holds only a part of {brief(self._first)}, and "
            f"{show_location(folder.path(name))} holds other parts or a whole checkpoint, which it "
            "would replace. Save each rank to a path of its own, or use torch.distributed."
            "checkpoint with tensorpost.integrations.dcp, or gather the tensors with full_tensor()"
        )
