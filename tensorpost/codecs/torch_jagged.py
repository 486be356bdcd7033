"""Nested tensors of the jagged layout. Offsets are validated, as torch's kernels trust them."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nested._internal.nested_tensor import (
    NestedTensor,
    nested_view_from_values_offsets_lengths,
)

from tensorpost.codecs.simple import check, checked_by_sender, exactly, fallback
from tensorpost.codecs.torch_nested import dense
from tensorpost.wire.scans import once

_INVALID = "its offsets are not valid for its values"


def _decompose(tensor: Any) -> Any:
    data = {
        "values": tensor._values.detach(),
        "offsets": tensor.offsets(),
        "lengths": tensor.lengths(),
        "jagged_dim": tensor._ragged_idx,
        "requires_grad": tensor.requires_grad,
        "parameter": isinstance(tensor, torch.nn.Parameter),
    }
    with checked_by_sender("send list(tensor.unbind())"):
        _check(data)
    return data


def _recompose(data: Any) -> Any:
    _check(data)
    requires_grad = exactly(bool, data["requires_grad"])
    with torch.inference_mode(False):
        tensor = nested_view_from_values_offsets_lengths(  # type: ignore[no-untyped-call]
            data["values"], data["offsets"], data["lengths"], data["jagged_dim"]
        ).detach()
        if exactly(bool, data["parameter"]):
            return torch.nn.Parameter(tensor, requires_grad)
        return tensor.requires_grad_(requires_grad)


def _check(data: Any) -> None:
    values, axis = dense(data["values"]), exactly(int, data["jagged_dim"]) - 1
    indices = [dense(data["offsets"])]
    if data["lengths"] is not None:
        indices.append(dense(data["lengths"]))
    check(0 <= axis < values.ndim, "its jagged dimension is out of range")
    check(once("jagged", indices, partial(_reach, *indices)) <= values.shape[axis], _INVALID)


def _reach(offsets: torch.Tensor, lengths: torch.Tensor | None = None) -> int:
    """How many rows of values the components need."""
    for part in (offsets,) if lengths is None else (offsets, lengths):
        check(part.ndim == 1 and part.dtype in (torch.int32, torch.int64), _INVALID)
        check(((part >= 0) & (part.long() < 1 << 62)).all(), _INVALID)
    check(len(offsets), _INVALID)
    if lengths is None:
        check((offsets[1:] >= offsets[:-1]).all(), _INVALID)
        return int(offsets[-1])
    check(len(lengths) == len(offsets) - 1, _INVALID)
    return int(torch.cat([offsets[:-1].long() + lengths, offsets[-1:].long()]).max())


DECOMPOSERS = [fallback("jagged", NestedTensor, _decompose, _recompose)]
