"""Leaving out of a rank's file the arrays that another rank saves.

A plain array is a replica only if it has the same digest as the one that rank 0 has under the same
keys. One that differs, such as a random state, stays in the rank's file, and that rank gets it
back. Only arrays in nested dicts are considered. Any other is saved by each rank that has it,
which takes more room and is just as right.
"""

from __future__ import annotations

import copy
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping

import numpy as np

from tensorpost.engine import digest

KeyPath = tuple[str | int, ...]

_LEAST = 16 << 10  # bytes. To read a smaller one from another rank's file would cost a whole chunk


def digests_of_arrays(state: object) -> dict[KeyPath, str]:
    """Return the digests of the arrays that may be replicas."""
    return {path: digest(value) for path, value in _items(state, (), set()) if _is_large(value)}


def _is_large(value: object) -> bool:
    """Whether this is a large, dense array of numpy's or torch's own class."""
    import torch

    if type(value) is np.ndarray:
        return not value.dtype.hasobject and value.nbytes >= _LEAST
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_dense = value.layout == torch.strided and not (value.is_meta or value.is_nested)
    return is_dense and value.nbytes >= _LEAST


def without_replicas(
    state: object, own: Mapping[KeyPath, str], first: Mapping[KeyPath, str]
) -> object:
    """Return a state without what lower ranks save, given its own digests and those of rank 0."""
    copies: dict[KeyPath, dict[str | int, object]] = {}

    def copy_at(path: KeyPath) -> dict[str | int, object]:
        if path not in copies:
            original = copy_at(path[:-1])[path[-1]] if path else state
            assert isinstance(original, dict)
            copies[path] = copy.copy(original)
            if path:
                copies[path[:-1]][path[-1]] = copies[path]
        return copies[path]

    for path, value in _items(state, (), set()):
        if (path in own and own[path] == first.get(path)) or _is_later_replica(value):
            del copy_at(path[:-1])[path[-1]]
    return copies.get((), state)


def _items(node: object, path: KeyPath, seen: set[int]) -> Iterator[tuple[KeyPath, object]]:
    if not isinstance(node, dict) or type(node) not in (dict, OrderedDict):
        yield from [(path, node)] if path else ()
    elif id(node) not in seen:
        seen.add(id(node))
        for key, value in node.items():
            if type(key) in (str, int):
                yield from _items(value, (*path, key), seen)


def _is_later_replica(value: object) -> bool:
    """Whether this is a DTensor whose local part an earlier rank of its mesh holds too."""
    tensors = sys.modules.get("torch.distributed.tensor")
    if tensors is None or not isinstance(value, tensors.DTensor):
        return False
    coordinate = value.device_mesh.get_coordinate()
    return coordinate is None or any(
        position and placement.is_replicate()
        for position, placement in zip(coordinate, value.placements, strict=True)
    )
