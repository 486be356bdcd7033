"""Copying saved tensors into the targets that a load planner resolves."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadPlanner, ReadItem

import tensorpost as tp
from tensorpost.integrations.dcp.tensors import is_dense, overlapping

Batch = dict[int, object]  # by an item's position: the saved tensor, which is usually a `Lazy`
_Copy = tuple[ReadItem, object, torch.Tensor]  # an item, its saved tensor and its target


def fill(items: list[ReadItem], batches: Iterable[Batch], planner: LoadPlanner) -> None:
    """Fill the target of each item from its saved tensor."""
    if getattr(type(planner), "commit_tensor", None) is DefaultLoadPlanner.commit_tensor:
        _fill_together(items, batches, [planner.resolve_tensor(item) for item in items])
        return
    # torch promises to resolve and commit in pairs, so such a planner may reuse one buffer.
    for batch in batches:
        for position, saved in batch.items():
            target = planner.resolve_tensor(items[position]).detach()
            _copy([(items[position], saved, target)])
            planner.commit_tensor(items[position], target)


def _fill_together(
    items: list[ReadItem], batches: Iterable[Batch], targets: list[torch.Tensor]
) -> None:
    """Fill a batch in one download. Targets that may share memory are filled one by one.

    Each of those must still hold its own values at the end. If it does not, the target ties
    tensors that were saved with different values.
    """
    names = [item.dest_index.fqn for item in items]
    shared = set(overlapping(list(zip(names, targets, strict=True))))
    digests = {}
    for batch in batches:
        _copy([(items[at], saved, targets[at]) for at, saved in batch.items() if at not in shared])
        for at in shared.intersection(batch):
            _copy([(items[at], batch[at], targets[at])])
            digests[at] = tp.digest(targets[at].detach())
    for at, digest in digests.items():
        if tp.digest(targets[at].detach()) != digest:
            raise tp.DecodeError(
                f"the state's {names[at]!r} shares its memory with another tensor, and the two "
                "were saved with different values; untie them, or leave one out of the state"
            )


def _copy(copies: list[_Copy]) -> None:
    lazies, boxes = [], []
    for item, saved, target in copies:
        if isinstance(saved, tp.Lazy) and saved.shape is not None and _is_fillable(target, saved):
            lazies.append(saved)
            is_all = saved.shape == target.shape
            boxes.append(target if is_all else tp.Shard(target, saved.shape, item.storage_offsets))
        else:
            target.copy_(_narrowed(tp.fetch(saved), item))
    if lazies:
        tp.fetch(lazies, into=boxes, cast=True)


def _is_fillable(target: torch.Tensor, saved: tp.Lazy) -> bool:
    """Whether the bytes can be read straight into the target. Otherwise `copy_` converts them."""
    is_float_cast = target.is_floating_point() and saved.dtype.is_floating_point
    is_plain = is_dense(target) and not (target.is_conj() or target.is_neg())
    return is_plain and (target.dtype == saved.dtype or is_float_cast)


def _narrowed(tensor: torch.Tensor, item: ReadItem) -> torch.Tensor:
    for axis, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
        tensor = tensor if length == tensor.shape[axis] else tensor.narrow(axis, start, length)
    return tensor
