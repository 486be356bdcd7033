"""Sparse tensors. Their indices are validated, because torch's kernels trust them."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tensorpost.codecs.simple import check, checked_by_sender, exactly
from tensorpost.errors import DecodeError
from tensorpost.wire.scans import once

_INVALID = "its indices are not valid for its shape"
_ROWS = ("crow_indices", "col_indices", "values")
_COLUMNS = ("ccol_indices", "row_indices", "values")
SPARSE_PARTS = {
    torch.sparse_coo: ("indices", "values"),
    torch.sparse_csr: _ROWS,
    torch.sparse_bsr: _ROWS,
    torch.sparse_csc: _COLUMNS,
    torch.sparse_bsc: _COLUMNS,
}
_LAYOUTS = {str(layout).removeprefix("torch."): layout for layout in SPARSE_PARTS}


def sparse_parts(tensor: torch.Tensor) -> dict[str, Any]:
    """The layout's name, and the dense tensors that `tensor` is made of."""
    parts: dict[str, Any] = {"layout": str(tensor.layout).removeprefix("torch.")}
    if tensor.layout is torch.sparse_coo:
        parts |= {"indices": tensor._indices(), "values": tensor._values()}
        parts["coalesced"] = tensor.is_coalesced()
    else:
        parts |= {name: getattr(tensor, name)() for name in SPARSE_PARTS[tensor.layout]}
    with checked_by_sender("send tensor.to_dense()"):
        sparse_tensor(parts, list(tensor.shape))
    return parts


def sparse_tensor(data: dict[str, Any], shape: list[int]) -> torch.Tensor:
    """A tensor over the parts themselves. Indices that are named again are not read again."""
    layout = _LAYOUTS[data["layout"]]
    *indices, values = (exactly(torch.Tensor, data[name]) for name in SPARSE_PARTS[layout])
    for part in (*indices, values):
        check(part.layout is torch.strided and not part.is_quantized, "a part of it is not dense")
        check(not part.is_meta and not part.requires_grad, "a part of it is not plain data")
    check(all(part.dtype in (torch.int32, torch.int64) for part in indices), _INVALID)
    facts = layout, tuple(shape), values.shape, values.device
    options: dict[str, Any] = {"check_invariants": False, "device": values.device}
    try:
        if layout is torch.sparse_coo:
            coalesced = exactly(bool, data["coalesced"])
            once(
                (facts, coalesced),
                indices,
                partial(_check_coordinates, indices[0], values, shape, coalesced),
            )
            return torch.sparse_coo_tensor(
                indices[0], values, shape, is_coalesced=coalesced, **options
            )
        offsets, plain = once(
            facts,
            indices,
            partial(_checked_compressed, indices[0], indices[1], values, shape, layout),
        )
        return torch.sparse_compressed_tensor(
            offsets, plain, values, shape, layout=layout, **options
        )
    except (RuntimeError, IndexError, ZeroDivisionError):
        raise DecodeError(_INVALID) from None


def _check_coordinates(
    indices: torch.Tensor, values: torch.Tensor, shape: list[int], coalesced: bool
) -> None:
    check(indices.dtype is torch.int64, _INVALID)
    # With no bytes behind it, a count of elements could be anything.
    check(indices.numel() or values.numel() or indices.shape[-1] <= 1, _INVALID)
    torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=coalesced, check_invariants=True, device=values.device
    )


def _checked_compressed(
    offsets: torch.Tensor,
    plain: torch.Tensor,
    values: torch.Tensor,
    shape: list[int],
    layout: torch.layout,
) -> tuple[torch.Tensor, torch.Tensor]:
    offsets, plain = offsets.contiguous(), plain.contiguous()
    axis = offsets.ndim - 1 + (SPARSE_PARTS[layout] is _ROWS)
    is_blocked = layout in (torch.sparse_bsr, torch.sparse_bsc)
    extent = shape[axis] // (values.shape[axis + 1] if is_blocked else 1)
    check((offsets[..., 0] == 0).all() and (offsets[..., -1] == plain.shape[-1]).all(), _INVALID)
    check((offsets[..., 1:] >= offsets[..., :-1]).all(), _INVALID)
    check(not plain.numel() or (int(plain.min()) >= 0 and int(plain.max()) < extent), _INVALID)
    try:
        torch.sparse_compressed_tensor(
            offsets,
            plain,
            values,
            shape,
            layout=layout,
            device=values.device,
            check_invariants=True,
        )
    except RuntimeError as error:
        # torch checks this last, and its own matmul breaks it. All the bounds are known to hold.
        if "sorted and distinct" not in str(error):
            raise
    return offsets, plain
