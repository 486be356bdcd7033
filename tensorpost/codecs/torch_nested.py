"""Nested tensors of the strided layout: one flat buffer, and a row of sizes for each component."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from tensorpost.codecs.codec import Codec, check
from tensorpost.codecs.torch_parts import alone, check_plain, outside_inference
from tensorpost.registry.shapes import OneOf
from tensorpost.wire.budget import once, spend


class Nested:
    """The data of such a tensor, whose own type is `torch.Tensor`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def _decompose(nested: Nested) -> object:
    tensor = nested.tensor.detach().contiguous()
    sizes = tensor._nested_tensor_size() if tensor.size(0) else None
    return {
        "values": tensor.values()[: tensor.numel()],  # a chunk has its parent's whole buffer
        "sizes": sizes,
        "requires_grad": nested.tensor.requires_grad,
    }


def _check(values: torch.Tensor, sizes: torch.Tensor | None, requires_grad: bool) -> None:
    check_plain(values, sizes)
    check(values.ndim == 1, "its buffer is not flat")
    if sizes is not None:
        check(sizes.dtype is torch.int64 and sizes.ndim == 2, "its sizes are not valid")
        # With no bytes behind them, the rows of scalar components could be any number.
        check(0 < len(sizes) <= (sizes.numel() or len(values)), "its sizes are not valid")
        spend(64 * len(sizes) * (1 + sizes.shape[1]))  # torch checks them for each tensor
        check(_layout(sizes)[1] <= len(values), "its sizes do not fit its buffer")


def _layout(sizes: torch.Tensor) -> tuple[list[torch.Tensor], int]:
    """Return the sizes, strides and offsets of contiguous components, and their total size."""

    def work() -> tuple[list[torch.Tensor], int]:
        check(sizes.shape[1] < 64 and bool((sizes >= 0).all()), "its sizes are not valid")
        strides, offsets, total = [], [], 0
        for row in sizes.tolist():
            strides.append([math.prod(row[axis + 1 :]) for axis in range(len(row))])
            offsets.append(total)
            total += math.prod(row)
        as_tensor = partial(torch.tensor, dtype=torch.int64, device="cpu")
        return [sizes.cpu().contiguous(), as_tensor(strides), as_tensor(offsets)], total

    return once("nested", [sizes], work)


def _recompose(
    values: torch.Tensor, sizes: torch.Tensor | None, requires_grad: bool
) -> torch.Tensor:
    with outside_inference():
        if sizes is None:
            tensor = torch.nested.nested_tensor([], dtype=values.dtype, device=values.device)
        else:
            tensor = torch._nested_view_from_buffer(alone(values), *_layout(sizes)[0]).detach()
        return tensor.requires_grad_(requires_grad)


DECOMPOSERS = [
    Codec[Any](  # what arrives is the tensor itself
        "tensorpost.nested",
        Nested,
        {"values": torch.Tensor, "sizes": OneOf(torch.Tensor, None), "requires_grad": bool},
        _decompose,
        _recompose,
        check=_check,
        advice="send list(tensor.unbind())",
        array_kind="torch",
    )
]
