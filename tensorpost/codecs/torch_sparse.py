"""Sparse tensors. Their indices are validated, because torch's kernels trust them.

The validation always runs on the host. On a GPU, torch reports a broken invariant with a device
assert, after which the process can no longer use the device.
"""

from __future__ import annotations

from functools import partial

import torch

from tensorpost.codecs.codec import check
from tensorpost.codecs.torch_parts import check_plain
from tensorpost.errors import DecodeError
from tensorpost.wire.budget import once

_INVALID = "its indices are not valid for its shape"
_ROWS = ("crow_indices", "col_indices")
_COLUMNS = ("ccol_indices", "row_indices")
_COMPRESSED = {
    "sparse_csr": (torch.sparse_csr, _ROWS),
    "sparse_bsr": (torch.sparse_bsr, _ROWS),
    "sparse_csc": (torch.sparse_csc, _COLUMNS),
    "sparse_bsc": (torch.sparse_bsc, _COLUMNS),
}
SPARSE_LAYOUTS = ("sparse_coo", *_COMPRESSED)
INDEX_NAMES = ("indices", *_ROWS, *_COLUMNS)


def sparse_parts(tensor: torch.Tensor, layout: str) -> dict[str, object]:
    """Return the dense tensors that a sparse one is made of."""
    if layout == "sparse_coo":
        coalesced = tensor.is_coalesced()
        return {"indices": tensor._indices(), "values": tensor._values(), "coalesced": coalesced}
    return {name: getattr(tensor, name)() for name in (*_COMPRESSED[layout][1], "values")}


def sparse_tensor(
    layout: str,
    shape: list[int],
    values: torch.Tensor,
    coalesced: bool = False,
    **indices: torch.Tensor,
) -> torch.Tensor:
    """Return a tensor over the parts themselves. Indices that are repeated are read once."""
    check_plain(values, *indices.values())
    check(all(part.dtype in (torch.int32, torch.int64) for part in indices.values()), _INVALID)
    facts, device = (layout, tuple(shape), values.shape, coalesced), values.device
    try:
        if layout == "sparse_coo":
            at = indices["indices"]
            once(facts, [at], partial(_check_coordinates, at, values, shape, coalesced))
            return torch.sparse_coo_tensor(
                at, values, shape, is_coalesced=coalesced, check_invariants=False, device=device
            )
        kind, names = _COMPRESSED[layout]
        parts = [indices[name] for name in names]
        offsets, plain = once(
            facts, parts, partial(_checked_compressed, parts, values, shape, layout)
        )
        return torch.sparse_compressed_tensor(
            offsets, plain, values, shape, layout=kind, check_invariants=False, device=device
        )
    except (RuntimeError, LookupError, ZeroDivisionError):
        raise DecodeError(_INVALID) from None


def _host_stand_in(values: torch.Tensor) -> torch.Tensor:
    """The checks need only the shape of the values. These pages are never touched."""
    return values if values.is_cpu else torch.empty(values.shape, dtype=torch.uint8, device="cpu")


def _check_coordinates(
    indices: torch.Tensor, values: torch.Tensor, shape: list[int], coalesced: bool
) -> None:
    check(indices.dtype is torch.int64, _INVALID)
    # With no bytes behind it, a count of elements could be anything.
    check(indices.numel() or values.numel() or indices.shape[-1] <= 1, _INVALID)
    torch.sparse_coo_tensor(
        indices.cpu(),
        _host_stand_in(values),
        shape,
        is_coalesced=coalesced,
        check_invariants=True,
        device="cpu",
    )


def _checked_compressed(
    parts: list[torch.Tensor], values: torch.Tensor, shape: list[int], layout: str
) -> list[torch.Tensor]:
    """Return the offsets and the plain indices, contiguous as torch needs them."""
    parts = [part.contiguous() for part in parts]
    (kind, names), (offsets, plain) = _COMPRESSED[layout], (part.cpu() for part in parts)
    axis = offsets.ndim - 1 + (names is _ROWS)
    is_blocked = kind in (torch.sparse_bsr, torch.sparse_bsc)
    extent = shape[axis] // (values.shape[axis + 1] if is_blocked else 1)
    check((offsets[..., 0] == 0).all() and (offsets[..., -1] == plain.shape[-1]).all(), _INVALID)
    check((offsets[..., 1:] >= offsets[..., :-1]).all(), _INVALID)
    check(not plain.numel() or (int(plain.min()) >= 0 and int(plain.max()) < extent), _INVALID)
    try:
        stand_in = _host_stand_in(values)
        torch.sparse_compressed_tensor(
            offsets, plain, stand_in, shape, layout=kind, device="cpu", check_invariants=True
        )
    except RuntimeError as error:
        # torch checks this last, and its own matmul breaks it. All the bounds are known to hold.
        if "sorted and distinct" not in str(error):
            raise
    return parts
