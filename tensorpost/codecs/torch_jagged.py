"""Nested tensors of the jagged layout. Offsets are validated, as torch's kernels trust them."""

from __future__ import annotations

from functools import partial

import torch
from torch.nested._internal.nested_tensor import (
    NestedTensor,
    nested_view_from_values_offsets_lengths,
)

from tensorpost.arrays.attributes import attributes_of, set_attributes
from tensorpost.codecs.codec import Codec, check
from tensorpost.codecs.torch_parts import check_plain, outside_inference
from tensorpost.registry.shapes import ANY, DictOf, Maybe, OneOf
from tensorpost.wire.budget import once

_INVALID = "its offsets are not valid for its values"
# What torch itself keeps on an instance. Any other attribute is the user's.
_OWN = frozenset(
    [
        "_values",
        "_offsets",
        "_lengths",
        "_ragged_idx",
        "_size",
        "_strides",
        "_metadata_cache",
        "_is_param",
    ]
)


def _decompose(tensor: NestedTensor) -> object:
    offsets, lengths = tensor._offsets, tensor._lengths
    data = {
        "values": _without_holes(tensor._values.detach(), tensor._ragged_idx - 1, offsets, lengths),
        "offsets": offsets,
        "lengths": lengths,
        "jagged_dim": tensor._ragged_idx,
        "requires_grad": tensor.requires_grad,
        "parameter": isinstance(tensor, torch.nn.Parameter),
    }
    attributes = attributes_of(tensor, _OWN)
    return data | {"attributes": attributes} if attributes else data


def _without_holes(
    values: torch.Tensor, axis: int, offsets: torch.Tensor, lengths: torch.Tensor | None
) -> torch.Tensor:
    """Zero the rows that belong to no component, such as those that `narrow` left out."""
    size = values.shape[axis]
    if lengths is None and offsets[0] == 0 and offsets[-1] == size:
        return values
    starts = offsets[:-1].long()
    stops = offsets[1:].long() if lengths is None else starts + lengths
    # A row is inside as many components as have started and not yet stopped.
    begun, ended = (torch.bincount(at.clamp(0, size), minlength=size + 1) for at in (starts, stops))
    holes = ((begun - ended).cumsum(0)[:size] <= 0).nonzero()[:, 0]
    return values.index_fill(axis, holes, 0) if len(holes) else values


def _check(
    values: torch.Tensor,
    offsets: torch.Tensor,
    lengths: torch.Tensor | None,
    jagged_dim: int,
    **_: object,
) -> None:
    check_plain(values, offsets, lengths)
    check(1 <= jagged_dim <= values.ndim, "its jagged dimension is out of range")
    indices = [offsets] if lengths is None else [offsets, lengths]
    reach = once("jagged", indices, partial(_reach, *indices))
    check(reach <= values.shape[jagged_dim - 1], _INVALID)


def _reach(offsets: torch.Tensor, lengths: torch.Tensor | None = None) -> int:
    """Return how many rows of values the components need."""
    for part in (offsets,) if lengths is None else (offsets, lengths):
        check(part.ndim == 1 and part.dtype in (torch.int32, torch.int64), _INVALID)
        check(((part >= 0) & (part.long() < 1 << 62)).all(), _INVALID)
    check(len(offsets), _INVALID)
    if lengths is None:
        check((offsets[1:] >= offsets[:-1]).all(), _INVALID)
        return int(offsets[-1])
    check(len(lengths) == len(offsets) - 1, _INVALID)
    return int(torch.cat([offsets[:-1].long() + lengths, offsets[-1:].long()]).max())


def _recompose(
    values: torch.Tensor,
    offsets: torch.Tensor,
    lengths: torch.Tensor | None,
    jagged_dim: int,
    requires_grad: bool,
    parameter: bool,
    attributes: dict[str, object] | None = None,
) -> NestedTensor:
    with outside_inference():
        tensor = nested_view_from_values_offsets_lengths(  # type: ignore[no-untyped-call]
            values, offsets, lengths, jagged_dim
        ).detach()
        tensor = torch.nn.Parameter(tensor, requires_grad) if parameter else tensor
        tensor.requires_grad_(requires_grad)
    if attributes:
        check(_OWN.isdisjoint(attributes), "an attribute would hide one of its parts")
        set_attributes(tensor, attributes)
    assert isinstance(tensor, NestedTensor)  # as a parameter too, it keeps its class
    return tensor


_SHAPE = {
    "values": torch.Tensor,
    "offsets": torch.Tensor,
    "lengths": OneOf(None, torch.Tensor),
    "jagged_dim": int,
    "requires_grad": bool,
    "parameter": bool,
    "attributes": Maybe(DictOf(str, ANY)),
}
DECOMPOSERS = [
    Codec(
        "tensorpost.jagged",
        NestedTensor,
        _SHAPE,
        _decompose,
        _recompose,
        check=_check,
        advice="send list(tensor.unbind())",
        array_kind="torch",
    )
]
