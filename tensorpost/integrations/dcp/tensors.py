"""What the adapter needs to know about a tensor's memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import torch


def is_dense(tensor: object) -> bool:
    """Whether this is an ordinary strided tensor, and not a sparse, quantized or wrapped one."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)
    )


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Return what tied tensors have in common, or None for all but dense ones with elements."""
    if not is_dense(tensor) or not tensor.numel():
        return None
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def overlapping(named: Sequence[tuple[str, torch.Tensor]]) -> Iterator[int]:
    """Yield the positions of the tensors whose address ranges meet one of another name."""
    spans = sorted(
        (str(tensor.device), tensor.data_ptr(), position)
        for position, (_, tensor) in enumerate(named)
        if memory_of(tensor)
    )
    groups: list[list[int]] = []
    end = "", 0
    for device, start, position in spans:
        tensor = named[position][1]
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        if (device, start) >= end:
            groups.append([])
        groups[-1].append(position)
        end = max(end, (device, start + (last + 1) * tensor.element_size()))
    for group in groups:
        if len({named[position][0] for position in group}) > 1:
            yield from group
