"""Nested tensors of the strided layout: one flat buffer, and a row of sizes for each component."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from tensorpost.codecs.simple import check, exactly, small_fallback
from tensorpost.wire.scans import once


class Nested:
    """The data of such a tensor, whose own type is `torch.Tensor`.

    A name of its own lets a receiver that predates it say "not registered".
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def dense(data: Any) -> torch.Tensor:
    """A part that must be a plain tensor with its data in memory."""
    check(type(data) is torch.Tensor, "a part of it is no tensor; leave out arrays=")
    is_special = data.is_meta or data.is_nested or data.is_quantized or data.requires_grad
    check(data.layout is torch.strided and not is_special, "a part of it is not plain data")
    return exactly(torch.Tensor, data)


def _decompose(nested: Nested) -> Any:
    tensor: Any = nested.tensor.detach().contiguous()
    return {
        "values": tensor.values(),
        "sizes": tensor._nested_tensor_size() if tensor.size(0) else None,
        "requires_grad": nested.tensor.requires_grad,
    }


def _recompose(data: Any) -> torch.Tensor:
    values = dense(data["values"])
    check(values.ndim == 1, "its buffer is not flat")
    with torch.inference_mode(False):
        if data["sizes"] is None:
            tensor = torch.nested.nested_tensor([], dtype=values.dtype, device=values.device)
        else:
            sizes = dense(data["sizes"])
            *layout, total = once("nested", [sizes], partial(_layout, sizes))
            check(total <= len(values), "its sizes do not fit its buffer")
            tensor = torch._nested_view_from_buffer(values, *layout).detach()
        return tensor.requires_grad_(exactly(bool, data["requires_grad"]))


def _layout(sizes: torch.Tensor) -> tuple[Any, ...]:
    """The sizes, strides and offsets of contiguous components, and how many elements they hold."""
    is_table = sizes.dtype is torch.int64 and sizes.ndim == 2 and len(sizes)
    # With no bytes behind them, the rows of scalar components could be any number.
    is_modest = is_table and sizes.shape[1] < 64 and (sizes.numel() or len(sizes) <= 1 << 16)
    check(is_modest and bool((sizes >= 0).all()), "its sizes are not valid")
    strides, offsets, total = [], [], 0
    for row in sizes.tolist():
        strides.append([math.prod(row[axis + 1 :]) for axis in range(len(row))])
        offsets.append(total)
        total += math.prod(row)
    as_tensor = partial(torch.tensor, dtype=torch.int64, device="cpu")
    return sizes.cpu().contiguous(), as_tensor(strides), as_tensor(offsets), total


DECOMPOSERS = [small_fallback("nested", Nested, _decompose, _recompose)]
