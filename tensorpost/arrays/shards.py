"""`Shard`: a box of a larger array. A DTensor's local part is one too."""

from __future__ import annotations

import operator
import sys
from dataclasses import dataclass
from typing import Any

from tensorpost.errors import EncodeError, UsageError, printable
from tensorpost.wire.boxes import box_at, contains, whole
from tensorpost.wire.specs import is_shape


@dataclass(frozen=True, slots=True, eq=False)
class Shard:
    """The part of a larger array that one process holds. It needs no process group.

    As a value, it says where its array belongs, and `decode_shards` puts such parts together.
    In `into=`, it is filled with its own box of what was sent. A DTensor does both as it is, and
    comes back as a `Shard`.

    Example: `Shard(rows, shape=(4096, 4096), offset=(1024, 0))`

    Raises:
        UsageError: the box does not lie inside `shape`.
    """

    local: Any
    """The part itself: an array of any backend, which may be a view."""

    shape: tuple[int, ...]
    """The shape of the whole array."""

    offset: tuple[int, ...]
    """The index, in the whole array, of the first element of `local`."""

    def __post_init__(self) -> None:
        given = self.shape, self.offset, getattr(self.local, "shape", None)
        try:
            shape, offset, size = (tuple(map(operator.index, part)) for part in given)  # type: ignore[arg-type]
            fits = is_shape(shape) and contains(whole(shape), box_at(offset, size))
        except (TypeError, ValueError):
            fits = False
        if not fits:
            shown = [printable(str(part), 80) for part in given]
            raise UsageError(
                f"a Shard's array, of the shape {shown[2]}, must lie inside shape={shown[0]} "
                f"when it starts at offset={shown[1]}; give one int for each of its axes in both"
            )
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "offset", offset)


def as_shard(value: Any) -> Shard | None:
    """A Shard as it is, a DTensor as a Shard over its own memory, and None for anything else."""
    if isinstance(value, Shard):
        return value
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed is None or not isinstance(value, distributed.DTensor):
        return None
    if any(placement.is_partial() for placement in value.placements):
        raise EncodeError("a DTensor with a Partial placement is no box; redistribute() it first")
    with sys.modules["torch"].no_grad():
        local = value.to_local()
    local = local.wait() if hasattr(local, "wait") else local  # the result of a collective
    if not local.numel():  # where a rank has no part, torch's offsets may lie outside
        empty = [0] * max(1, value.ndim)
        return Shard(local.detach().reshape(empty), tuple(value.shape) or (1,), tuple(empty))
    (chunk,) = value.__create_chunk_list__()
    return Shard(local.detach(), tuple(value.shape), tuple(chunk.offsets))
