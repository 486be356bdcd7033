"""Quantized tensors, rebuilt over the memory that arrived."""

from __future__ import annotations

import math

import torch

from tensorpost.codecs.codec import check
from tensorpost.codecs.torch_parts import check_plain
from tensorpost.errors import DecodeError, EncodeError
from tensorpost.wire.budget import spend

# The dtype of the stored integers, and how many elements share one.
_STORAGE = {
    torch.quint8: (torch.uint8, 1),
    torch.qint8: (torch.int8, 1),
    torch.qint32: (torch.int32, 1),
    torch.quint4x2: (torch.uint8, 2),
    torch.quint2x4: (torch.uint8, 4),
}


def quantized_parts(tensor: torch.Tensor) -> dict[str, object]:
    """Return the integers of a quantized tensor, and what turns them into numbers."""
    stored_as, packed = _STORAGE[tensor.dtype]
    if packed > 1 and (tensor.storage_offset() or not tensor.is_contiguous()):
        raise EncodeError("a view of a packed quantized tensor cannot travel; send its parent")
    # The integers are a view, as `int_repr` would copy them and so lose ties.
    shape, strides = (
        ([-(-tensor.numel() // packed)], [1]) if packed > 1 else (tensor.shape, tensor.stride())
    )
    ints = torch.empty(0, dtype=stored_as, device=tensor.device)
    ints.set_(tensor.untyped_storage(), tensor.storage_offset(), shape, strides)
    parts: dict[str, object] = {"layout": "quantized", "dtype": tensor.dtype, "ints": ints}
    if tensor.qscheme() is torch.per_tensor_affine:
        return parts | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return parts | {
        "scale": tensor.q_per_channel_scales(),
        "zero_point": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def quantized_tensor(
    shape: list[int],
    dtype: torch.dtype,
    ints: torch.Tensor,
    scale: float | torch.Tensor,
    zero_point: int | torch.Tensor,
    axis: int | None = None,
) -> torch.Tensor:
    """Return the tensor over the storage of `ints`, so that naming them often takes no memory."""
    check_plain(ints)
    stored_as, packed = _STORAGE[dtype]
    stored_shape = shape if packed == 1 else [-(-math.prod(shape) // packed)]
    check(ints.dtype is stored_as and list(ints.shape) == stored_shape, "its data does not fit it")
    if packed > 1:
        check(ints.is_contiguous() and not ints.storage_offset(), "its data is a view")
    if isinstance(scale, torch.Tensor) and isinstance(zero_point, torch.Tensor):
        check_plain(scale, zero_point)
        if axis is None or not 0 <= axis < len(shape):
            raise DecodeError("its axis is out of range")
        check(scale.shape == zero_point.shape == (shape[axis],), "it lacks a scale per channel")
        pairs = (torch.float64, torch.int64), (torch.float32, torch.float32)
        check((scale.dtype, zero_point.dtype) in pairs, "its scales have the wrong dtype")
        spend(scale.nbytes)
        tensor = torch._empty_per_channel_affine_quantized(
            shape, scales=scale, zero_points=zero_point, axis=axis, dtype=dtype, device=ints.device
        )
    elif isinstance(scale, float) and isinstance(zero_point, int):
        tensor = torch._empty_affine_quantized(
            shape, scale=scale, zero_point=zero_point, dtype=dtype, device=ints.device
        )
    else:
        raise DecodeError("its scale and its zero point do not go together")
    strides = ints.stride() if packed == 1 else tensor.stride()
    return tensor.set_(ints.untyped_storage(), ints.storage_offset(), shape, strides)
