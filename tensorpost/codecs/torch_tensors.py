"""Tensors and parameters. Dense ones go to the table, and the others are made of dense ones."""

from __future__ import annotations

from typing import Any

import torch

from tensorpost.arrays.attributes import attributes_of, set_attributes
from tensorpost.arrays.torch_backend import TensorLeaf
from tensorpost.codecs.codec import Codec, check
from tensorpost.codecs.parts import SIZES
from tensorpost.codecs.torch_nested import Nested
from tensorpost.codecs.torch_parts import is_dense, outside_inference
from tensorpost.codecs.torch_quantized import quantized_parts, quantized_tensor
from tensorpost.codecs.torch_sparse import INDEX_NAMES, SPARSE_LAYOUTS, sparse_parts, sparse_tensor
from tensorpost.errors import DecodeError, EncodeError
from tensorpost.registry.shapes import ANY, Choice, DictOf, Maybe, OneOf
from tensorpost.wire.specs import is_shape

_NESTED = OneOf(torch.Tensor, Nested)  # the writer has a `Nested`, and the reader its tensor
_ATTRIBUTES = DictOf(str, ANY)
# Which of these a tensor has depends on its layout.
_PARTS = {
    "dtype": torch.dtype,
    "strides": SIZES,
    "ints": torch.Tensor,
    "scale": OneOf(float, torch.Tensor),
    "zero_point": OneOf(int, torch.Tensor),
    "axis": int,
    "values": torch.Tensor,
    "coalesced": bool,
    **dict.fromkeys(INDEX_NAMES, torch.Tensor),
}
_SHAPE = OneOf(
    {
        "layout": Choice("meta", "quantized", *SPARSE_LAYOUTS),
        "shape": SIZES,
        "requires_grad": bool,
        "attributes": Maybe(_ATTRIBUTES),
        **{name: Maybe(part) for name, part in _PARTS.items()},
    },
    [_NESTED, _ATTRIBUTES],
    _NESTED,
)


def _data(tensor: torch.Tensor) -> object:
    attributes = attributes_of(tensor)
    if tensor.is_nested:
        return [Nested(tensor), attributes] if attributes else Nested(tensor)
    layout = str(tensor.layout).removeprefix("torch.")
    data: dict[str, object]
    if tensor.is_quantized:
        data = quantized_parts(tensor)
    elif tensor.is_meta and layout == "strided":
        data = {"layout": "meta", "dtype": tensor.dtype, "strides": list(tensor.stride())}
    elif layout in SPARSE_LAYOUTS and not tensor.is_meta:
        data = {"layout": layout, **sparse_parts(tensor.detach(), layout)}
    else:
        raise EncodeError(f"this {tensor.layout} tensor cannot travel; send tensor.to_dense()")
    data |= {"shape": list(tensor.shape), "requires_grad": tensor.requires_grad}
    return data | {"attributes": attributes} if attributes else data


def _meta_tensor(shape: list[int], dtype: torch.dtype, strides: list[int]) -> torch.Tensor:
    check("qint" not in str(dtype) and "quint" not in str(dtype), "it is quantized")
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _of_parts(
    layout: str, shape: list[int], requires_grad: bool, attributes: object = None, **parts: Any
) -> torch.Tensor:
    check(is_shape(shape), "its shape is impossible")
    with outside_inference():
        if layout == "meta":
            tensor = _meta_tensor(shape, **parts)
        elif layout == "quantized":
            tensor = quantized_tensor(shape, **parts)
        else:
            tensor = sparse_tensor(layout, shape, **parts)
        return tensor.requires_grad_() if requires_grad else tensor


class TensorDecomposer(Codec[torch.Tensor]):
    """A dense tensor is a leaf. Any other is a dict of its parts, or a `Nested`."""

    _is_array = True

    def __init__(self, prefix: str, cls: type[torch.Tensor]) -> None:
        advice = "send tensor.to_dense()"
        build = self._build
        super().__init__(prefix, cls, _SHAPE, _data, build, check=build, advice=advice)

    def decompose(self, value: torch.Tensor) -> object:
        return TensorLeaf(value) if is_dense(value) else Codec.decompose(self, value)

    def _build(self, data: Any) -> torch.Tensor:
        if type(data) is dict:
            tensor, attributes = _of_parts(**data), data.get("attributes")
        else:
            tensor, attributes = data if type(data) is list else (data, None)
            if type(tensor) is Nested:  # on the writer; its own codec will check it
                return tensor.tensor
            if not tensor.is_nested:
                raise DecodeError("its data is not a nested tensor")
        if self._cls is torch.nn.Parameter:
            tensor = torch.nn.Parameter(tensor, tensor.requires_grad)
        if attributes:
            set_attributes(tensor, attributes)
        return tensor


DECOMPOSERS = [
    TensorDecomposer("torch", torch.Tensor),
    TensorDecomposer("torch.nn", torch.nn.Parameter),
]
