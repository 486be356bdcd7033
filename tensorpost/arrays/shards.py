"""`Shard`: a box of a larger array. A DTensor's local part is one too."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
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
        ValueError: The box does not lie inside `shape`.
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
    """Return a Shard as it is, a DTensor as a Shard over its own memory, and None for anything
    else.
    """
    if isinstance(value, Shard):
        return value
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed is None or not isinstance(value, distributed.DTensor):
        return None
    if any(placement.is_partial() for placement in value.placements):
        raise EncodeError(
            "a DTensor with a Partial placement holds terms of a sum, not a part of the tensor; "
            "redistribute() it first"
        )
    with sys.modules["torch"].no_grad():
        local = value.to_local()
    local = (local.wait() if hasattr(local, "wait") else local).detach()  # a collective's result
    shape, held = tuple(value.shape), _held_indices(value)
    size = tuple(map(len, held or ()))
    if shape and not local.numel() and (held is None or 0 in size):
        size = size or (0,) * len(shape)
        return Shard(local.reshape(size), shape, (0,) * len(shape))
    if held is None:
        raise EncodeError("a DTensor with no axes has no part outside its mesh; leave it out here")
    if size != tuple(local.shape) or any(axis[-1] - axis[0] >= len(axis) for axis in held):
        raise EncodeError(
            f"the local part of a DTensor, of the shape {tuple(local.shape)}, is not the one box "
            f"of {shape} that {value.placements} gives; redistribute() it, or pass a Shard"
        )
    return Shard(local, shape, tuple(axis[0] for axis in held))


def _held_indices(tensor: Any) -> list[Sequence[int]] | None:
    """On each axis, the indices that this rank holds of a DTensor. None outside its mesh.

    torch tells only the first index, also where a strided placement leaves holes after it.
    """
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return None
    held: list[Sequence[int]] = [range(size) for size in tensor.shape]
    for placement, count, rank in zip(
        tensor.placements, tensor.device_mesh.shape, coordinate, strict=True
    ):
        if not placement.is_replicate():
            axis, factor = held[placement.dim], getattr(placement, "split_factor", 1)
            parts = [_chunk(_chunk(axis, factor, i), count, rank) for i in range(factor)]
            held[placement.dim] = parts[0] if factor == 1 else list(chain(*parts))
    return held


def _chunk(indices: Sequence[int], count: int, position: int) -> Sequence[int]:
    step = -(-len(indices) // count)
    return indices[position * step : (position + 1) * step]
