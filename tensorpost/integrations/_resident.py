"""Tensors that stay on the group's device, as NCCL can move them without the host.

They are taken out of dicts, lists and tuples, and follow the message in buckets, with no digests.
Tensors anywhere else go through the host, in the message.
"""

from __future__ import annotations

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch

import tensorpost as tp
from tensorpost.integrations._channel import BUCKET_SIZE, SMALL, Channel

Path = tuple[Any, ...]
Tied = list[tuple[Path, torch.Tensor]]  # one tensor, under each of its paths

_LARGEST_BUCKET = 64 << 20


def _map(node: Any, replace: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    if type(node) not in (dict, OrderedDict, list, tuple):
        return replace(path, node)
    twin = list(node) if isinstance(node, tuple) else copy.copy(node)
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        twin[key] = _map(item, replace, (*path, key))
    return tuple(twin) if isinstance(node, tuple) else twin


def _is_resident(value: Any, device: torch.device | None) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.device == device
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.is_conj() or value.is_neg())
        and value.is_contiguous()
        and value.numel() > 1
    )


def _tie(tensor: torch.Tensor) -> Any:
    return tensor.data_ptr(), tensor.dtype, tensor.shape


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(-1).view(torch.uint8)


def take_resident(obj: Any, device: torch.device | None) -> tuple[Any, list[Tied]]:
    """`obj` with None in place of its resident tensors, and those tensors."""
    ties: dict[Any, Tied] = {}

    def take(path: Path, value: Any) -> Any:
        if not _is_resident(value, device) or not all(type(step) in (str, int) for step in path):
            return value
        ties.setdefault(_tie(value), []).append((path, value))
        return None

    return _map(obj, take), list(ties.values())


def describe(tensors: list[Tied]) -> list[Any]:
    return [
        (
            tied[0][1].dtype,
            tied[0][1].shape,
            [(p, type(t) is not torch.Tensor, t.requires_grad) for p, t in tied],
        )
        for tied in tensors
    ]


def _buckets(sizes: list[int]) -> Iterator[list[tuple[int, int, int]]]:
    """Each bucket, as ranges of bytes of the tensors at these positions."""
    shared: list[tuple[int, int, int]] = []
    room = BUCKET_SIZE
    for position, size in enumerate(sizes):
        if size >= SMALL:
            starts = range(0, size, _LARGEST_BUCKET)
            yield from ([(position, start, min(size, start + _LARGEST_BUCKET))] for start in starts)
            continue
        if size > room:
            yield shared
            shared, room = [], BUCKET_SIZE
        shared.append((position, 0, size))
        room -= size
    if shared:
        yield shared


def send_resident(tensors: list[Tied], channel: Channel) -> None:
    data = [_bytes_of(tied[0][1]) for tied in tensors]
    for bucket in _buckets([len(item) for item in data]):
        pieces = [data[position][start:stop] for position, start, stop in bucket]
        channel.put(pieces[0] if len(pieces) == 1 else torch.cat(pieces))


class Resident:
    """The receiver's side."""

    def __init__(self, described: list[Any], device: torch.device) -> None:
        self._described, self._device = described, device
        self._sizes = [math.prod(shape) * dtype.itemsize for dtype, shape, _ in described]
        self._landings: list[torch.Tensor] = []
        self._targets: dict[Path, Any] = {}
        self._open: set[Path] = set()  # where the target has `...`

    def prepare(self, options: dict[str, Any]) -> dict[str, Any]:
        """Choose where each tensor lands. Return the options for the rest of the value."""
        if not self._described:
            return options
        if options.get("key") is not None:
            raise tp.DecodeError("key= was given and some tensors are unsigned; send with key=")
        limits = options.get("limits") or tp.Limits()
        for name, needed in (("max_bytes", sum(self._sizes)), ("max_arrays", len(self._sizes))):
            if needed > getattr(limits, name):
                raise tp.LimitError(
                    f"the value needs {name}={needed:,}; raise that limit if you trust the sender"
                )
        if options.get("into") is not None:
            options = {**options, "into": self._take_targets(options["into"])}
            if problems := [*self._mismatches(), *self._overlaps()]:
                raise tp.DecodeError(
                    "into= does not match, and nothing was written:\n  " + "\n  ".join(problems)
                )
        for dtype, shape, uses in self._described:
            targets = (self._targets.get(path) for path, _, _ in uses)
            landing = next((t for t in targets if _is_resident(t, self._device)), None)
            self._landings.append(
                torch.empty(shape, dtype=dtype, device=self._device) if landing is None else landing
            )
        return options

    def _take_targets(self, into: Any) -> Any:
        paths = {path for *_, uses in self._described for path, _, _ in uses}

        def take(path: Path, value: Any) -> Any:
            if isinstance(value, torch.nn.Module):
                return _map(value.state_dict(), take, path)
            if value is ...:
                self._open.add(path)
            if path not in paths or not isinstance(value, (torch.Tensor, np.ndarray)):
                return value
            self._targets[path] = value
            return None

        return _map(into, take)

    def _mismatches(self) -> Iterator[str]:
        for dtype, shape, uses in self._described:
            wanted = _dtype_name(dtype), tuple(shape)
            for path, _, _ in uses:
                target = self._targets.get(path)
                found = target is not None and (_dtype_name(target.dtype), tuple(target.shape))
                is_open = any(path[:n] in self._open for n in range(len(path) + 1))
                if found != wanted and not is_open:
                    yield f"{path!a}: the target has no {dtype}{list(shape)}"

    def _overlaps(self) -> Iterator[str]:
        """Among the targets that are written directly. `decode` fills, and checks, the others."""
        spans = {
            (target.data_ptr(), target.data_ptr() + target.nbytes, position): path
            for position, (_, _, uses) in enumerate(self._described)
            for path, _, _ in uses
            if (target := self._targets.get(path)) is not None
            and _is_resident(target, self._device)
        }
        for first, second in pairwise(sorted(spans)):
            if second[0] < first[1]:
                yield f"{spans[second]!a}: shares memory with {spans[first]!a} in the target only"

    def receive(self, channel: Channel, discard: bool = False) -> None:
        data = [] if discard else [_bytes_of(tensor) for tensor in self._landings]
        for bucket in _buckets(self._sizes):
            pieces = [data[position][start:stop] for position, start, stop in bucket if data]
            if len(pieces) == 1:
                channel.get(pieces[0])
                continue
            sizes = [stop - start for _, start, stop in bucket]
            landing = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
            channel.get(landing)
            for piece, part in zip(pieces, landing.split(sizes), strict=False):  # type: ignore[no-untyped-call]
                piece.copy_(part)

    def restore(self, value: Any, options: dict[str, Any]) -> Any:
        """Put the tensors back, where `into=`, `device=` and `arrays=` want them."""
        placed, through_host = dict(self._targets), {}
        for landing, (_, _, uses) in zip(self._landings, self._described, strict=True):
            roles = {(a, b) for path, a, b in uses if path not in self._targets}
            moved = _moved(landing, options) if roles else None
            fresh = {role: _with_role(moved, *role) for role in roles}
            for path, *role in uses:
                if path not in self._targets:
                    placed[path] = fresh[tuple(role)]
                elif not _is_resident(placed[path], self._device):
                    through_host[path] = landing
                elif placed[path].data_ptr() != landing.data_ptr():
                    placed[path].detach().copy_(landing)
        if through_host:
            tp.decode(tp.encode_frames(through_host), into={p: placed[p] for p in through_host})
        return _map(value, lambda path, old: placed.get(path, old)) if placed else value


def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _with_role(array: Any, is_parameter: bool, requires_grad: bool) -> Any:
    if not isinstance(array, torch.Tensor):
        return array
    if is_parameter:
        return torch.nn.Parameter(array, requires_grad)
    return array.detach().requires_grad_() if requires_grad else array


def _moved(tensor: torch.Tensor, options: dict[str, Any]) -> Any:
    if options.get("arrays") == "numpy":
        return tp.decode(tp.encode_frames(tensor), arrays="numpy")
    return tensor.to(options.get("device") or "cpu")
