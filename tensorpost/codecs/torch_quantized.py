"""Quantized tensors, rebuilt over the memory that arrived."""

from __future__ import annotations

import math
from typing import Any

import torch

from tensorpost.codecs.simple import check, exactly
from tensorpost.errors import EncodeError

# The dtype of the stored integers, and how many elements share one
_STORAGE = {
    torch.quint8: (torch.uint8, 1),
    torch.qint8: (torch.int8, 1),
    torch.qint32: (torch.int32, 1),
    torch.quint4x2: (torch.uint8, 2),
    torch.quint2x4: (torch.uint8, 4),
}


def quantized_parts(tensor: torch.Tensor) -> dict[str, Any]:
    stored_as, packed = _STORAGE[tensor.dtype]
    if packed > 1 and (tensor.storage_offset() or not tensor.is_contiguous()):
        raise EncodeError("a view of a packed quantized tensor cannot travel; send its parent")
    # A view, where `int_repr` would copy and so lose ties.
    shape, strides = (
        ([-(-tensor.numel() // packed)], [1]) if packed > 1 else (tensor.shape, tensor.stride())
    )
    ints = torch.empty(0, dtype=stored_as, device=tensor.device)
    ints.set_(tensor.untyped_storage(), tensor.storage_offset(), shape, strides)
    parts = {"layout": "quantized", "dtype": tensor.dtype, "ints": ints}
    if tensor.qscheme() is torch.per_tensor_affine:
        return parts | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return parts | {
        "scale": tensor.q_per_channel_scales(),
        "zero_point": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def quantized_tensor(data: dict[str, Any], shape: list[int]) -> torch.Tensor:
    dtype, ints = data["dtype"], _dense(data["ints"])
    stored_as, packed = _STORAGE[dtype]
    stored_shape = shape if packed == 1 else [-(-math.prod(shape) // packed)]
    check(ints.dtype is stored_as and list(ints.shape) == stored_shape, "its data does not fit it")
    if "axis" in data:
        scale, zero_point = _dense(data["scale"]), _dense(data["zero_point"])
        axis = exactly(int, data["axis"])
        check(0 <= axis < len(shape), "its axis is out of range")
        check(scale.shape == zero_point.shape == (shape[axis],), "it lacks a scale per channel")
        pairs = (torch.float64, torch.int64), (torch.float32, torch.float32)
        check((scale.dtype, zero_point.dtype) in pairs, "its scales have the wrong dtype")
        tensor = torch._empty_per_channel_affine_quantized(
            shape, scales=scale, zero_points=zero_point, axis=axis, dtype=dtype, device=ints.device
        )
    else:
        tensor = torch._empty_affine_quantized(
            shape,
            scale=exactly(float, data["scale"]),
            zero_point=exactly(int, data["zero_point"]),
            dtype=dtype,
            device=ints.device,
        )
    # Sharing the storage, so that naming one array many times cannot multiply memory.
    strides = ints.stride() if packed == 1 else tensor.stride()
    return tensor.set_(ints.untyped_storage(), 0, shape, strides)


def _dense(data: Any) -> torch.Tensor:
    tensor = exactly(torch.Tensor, data)
    check(tensor.layout is torch.strided and not tensor.is_meta, "a part of it is not dense")
    return tensor
