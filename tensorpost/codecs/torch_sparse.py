"""Sparse tensors. Their indices are validated, because torch's kernels trust them."""

from __future__ import annotations

from typing import Any

import torch

from tensorpost.codecs.simple import check, exactly
from tensorpost.errors import DecodeError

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
    parts: dict[str, Any] = {"layout": str(tensor.layout).removeprefix("torch.")}
    if tensor.layout is torch.sparse_coo:
        dense = {"indices": tensor._indices(), "values": tensor._values()}
        return parts | dense | {"coalesced": tensor.is_coalesced()}
    return parts | {name: getattr(tensor, name)() for name in SPARSE_PARTS[tensor.layout]}


def sparse_tensor(data: dict[str, Any], shape: list[int]) -> torch.Tensor:
    layout = _LAYOUTS[data["layout"]]
    *indices, values = (exactly(torch.Tensor, data[name]) for name in SPARSE_PARTS[layout])
    for part in (*indices, values):
        check(part.layout is torch.strided and not part.is_quantized, "a part of it is not dense")
        check(not part.is_meta and not part.requires_grad, "a part of it is not plain data")
    check(
        all(part.dtype in (torch.int32, torch.int64) for part in indices),
        "its indices are not ints",
    )
    options: Any = {"check_invariants": True, "device": values.device}
    try:
        if layout is torch.sparse_coo:
            check(indices[0].dtype is torch.int64, "its indices are not int64")
            check(indices[0].numel() or values.numel() or indices[0].shape[-1] == 0, "it is hollow")
            coalesced = exactly(bool, data["coalesced"])
            return torch.sparse_coo_tensor(
                indices[0], values, shape, is_coalesced=coalesced, **options
            )
        compressed, plain = (part.contiguous() for part in indices)
        # torch's own check walks the rows by these offsets before it has checked them all.
        in_range = (compressed >= 0) & (compressed <= plain.shape[-1])
        check(in_range.all(), "its indices are not valid for its shape")
        return torch.sparse_compressed_tensor(
            compressed, plain, values, shape, layout=layout, **options
        )
    except (RuntimeError, IndexError):
        raise DecodeError("its indices are not valid for its shape") from None
