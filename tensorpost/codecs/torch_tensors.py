"""Tensors and parameters. Dense ones go to the table; the others are made of dense ones."""

from __future__ import annotations

from typing import Any

import torch

from tensorpost.arrays.torch_backend import TensorLeaf
from tensorpost.codecs.simple import check, exactly, list_of
from tensorpost.codecs.torch_nested import Nested
from tensorpost.codecs.torch_quantized import quantized_parts, quantized_tensor
from tensorpost.codecs.torch_sparse import SPARSE_PARTS, sparse_parts, sparse_tensor
from tensorpost.errors import EncodeError
from tensorpost.registry.decomposer import Decomposer
from tensorpost.wire.specs import is_shape

_STRIDED = torch.strided


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is _STRIDED and not (
        tensor.is_meta or tensor.is_quantized or tensor.is_nested
    )


class TensorDecomposer(Decomposer[torch.Tensor]):
    """A dense tensor is a leaf. Any other is a dict of its parts, or a `Nested`."""

    name = "torch.Tensor"
    exact = True

    def decompose(self, value: torch.Tensor) -> Any:
        if _is_dense(value):
            return TensorLeaf(value)
        if value.is_nested:
            return Nested(value)
        parts: dict[str, Any]
        if value.is_meta and value.layout is _STRIDED and not value.is_quantized:
            parts = {"layout": "meta", "dtype": value.dtype, "strides": list(value.stride())}
        elif value.is_quantized:
            parts = quantized_parts(value)
        elif value.layout in SPARSE_PARTS and not value.is_meta:
            parts = sparse_parts(value.detach())
        else:
            raise EncodeError(f"this {value.layout} tensor cannot travel; send tensor.to_dense()")
        return {**parts, "shape": list(value.shape), "requires_grad": value.requires_grad}

    def recompose(self, data: Any) -> torch.Tensor:
        if type(data) is torch.Tensor and data.is_nested:
            return data
        shape = list_of(int, exactly(dict, data)["shape"])
        check(is_shape(shape), "its shape is impossible")
        with torch.inference_mode(False):
            if data["layout"] == "meta":
                strides, dtype = list_of(int, data["strides"]), exactly(torch.dtype, data["dtype"])
                check("qint" not in str(dtype) and "quint" not in str(dtype), "it is quantized")
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            elif data["layout"] == "quantized":
                tensor = quantized_tensor(data, shape)
            else:
                tensor = sparse_tensor(data, shape)
            return tensor.requires_grad_() if exactly(bool, data["requires_grad"]) else tensor


class ParameterDecomposer(Decomposer[torch.nn.Parameter]):
    """A parameter's data is that of its tensor."""

    name = "torch.nn.Parameter"
    exact = True

    def decompose(self, value: torch.nn.Parameter) -> Any:
        if _is_dense(value):
            return TensorLeaf(value)
        return TensorDecomposer().decompose(value)

    def recompose(self, data: Any) -> torch.nn.Parameter:
        tensor = TensorDecomposer().recompose(data)
        return torch.nn.Parameter(tensor, tensor.requires_grad)


DECOMPOSERS: list[Decomposer[Any]] = [TensorDecomposer(), ParameterDecomposer()]
