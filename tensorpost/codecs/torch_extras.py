"""torch's version, result tuples, packed sequences, uninitialized parameters and storages."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter
from torch.nn.utils.rnn import PackedSequence
from torch.torch_version import TorchVersion

from tensorpost.arrays.attributes import attributes_of, set_attributes
from tensorpost.codecs.codec import Codec, check
from tensorpost.codecs.parts import ARRAY, Part
from tensorpost.codecs.torch_parts import alone, check_plain, outside_inference, size_of
from tensorpost.errors import EncodeError
from tensorpost.registry.shapes import ANY, DictOf, Instance, OneOf
from tensorpost.wire.budget import once

_TORCH = "tensorpost.torch"


def _result_tuple(cls: type[tuple[object, ...]]) -> Codec[tuple[object, ...]]:
    return Codec(
        f"{_TORCH}.return_types",
        cls,
        (list, None),
        lambda value: (list(value), None),
        lambda items, _: cls(items),
        container=True,
    )


def _check_packed(data: Part, batch_sizes: Part, **orders: Part | None) -> None:
    parts = [part for part in (batch_sizes, *orders.values()) if part is not None]
    for part in parts:
        if isinstance(part, torch.Tensor):
            check_plain(part)
        check(part.ndim == 1 and str(part.dtype).endswith("int64"), "an index is not valid")
    total, batch = once("batch sizes", [batch_sizes], partial(_total_and_batch, batch_sizes))
    # `len` would call a subclass's own `__len__`.
    rows = len(data) if isinstance(data, np.ndarray) else size_of(data)[0]
    check(total == rows, "its batch sizes do not fit its data")
    for order in parts[1:]:
        once(("order", batch), [order], partial(_check_order, order, batch))


def _total_and_batch(sizes: Part) -> tuple[int, int]:
    counts = sizes.tolist()
    is_sorted = counts == sorted(counts, reverse=True)
    check(counts and is_sorted and counts[-1] > 0, "its batch sizes are not valid")
    return sum(counts), counts[0]


def _check_order(order: Part, batch: int) -> None:
    is_valid = len(order) == batch and sorted(order.tolist()) == list(range(batch))
    check(is_valid, "its order is not a permutation of its batch")


def _packed(
    data: Part, batch_sizes: Part, sorted_indices: Part | None, unsorted_indices: Part | None
) -> PackedSequence:
    if isinstance(batch_sizes, torch.Tensor):
        batch_sizes = batch_sizes.cpu()  # torch needs them there, whatever `device=` says
    return tuple.__new__(PackedSequence, (data, batch_sizes, sorted_indices, unsorted_indices))


def _uninitialized(cls: Any) -> Codec[torch.Tensor]:
    def decompose(value: torch.Tensor) -> object:
        attributes = attributes_of(value, ("_is_buffer", "persistent"))
        persistent = vars(value).get("persistent")  # a buffer's
        data = [value.requires_grad, value.dtype, value.device.type == "meta", persistent]
        return [*data, attributes] if attributes else data

    def recompose(data: list[Any]) -> torch.Tensor:
        requires_grad, dtype, is_meta, persistent, *attributes = data
        with outside_inference():
            value: torch.Tensor = cls(requires_grad, "meta" if is_meta else "cpu", dtype)
        if persistent is not None:
            vars(value)["persistent"] = persistent
        if attributes:
            set_attributes(value, attributes[0])
        return value

    fields = [bool, torch.dtype, bool, OneOf(None, bool)]
    return Codec(_TORCH, cls, OneOf([*fields, DictOf(str, ANY)], fields), decompose, recompose)


def _storage_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    if storage.device.type == "meta":
        raise EncodeError("a meta storage holds no data; send its nbytes()")
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    check_plain(tensor)
    check(tensor.dtype is torch.uint8 and tensor.ndim == 1, "its data is not a run of bytes")
    return alone(tensor).untyped_storage()


def _typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    # Without `_internal`, it warns that the class is deprecated.
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]


_RESULT_TUPLES = {
    cls: None
    for cls in vars(torch.return_types).values()
    if isinstance(cls, type) and issubclass(cls, tuple) and cls.__module__ == "torch.return_types"
}

DECOMPOSERS = [
    Codec(_TORCH, TorchVersion, str, str, TorchVersion, by_value=True),
    Codec(
        _TORCH,
        PackedSequence,
        {
            "data": OneOf(ARRAY, Instance(torch.Tensor)),
            "batch_sizes": ARRAY,
            "sorted_indices": OneOf(None, ARRAY),
            "unsorted_indices": OneOf(None, ARRAY),
        },
        PackedSequence._asdict,
        _packed,
        check=_check_packed,
        advice="send tuple(value)",
    ),
    *map(_uninitialized, (UninitializedParameter, UninitializedBuffer)),
    Codec(_TORCH, torch.UntypedStorage, torch.Tensor, _storage_bytes, _storage, array_kind="torch"),
    Codec(
        _TORCH,
        torch.TypedStorage,
        [torch.UntypedStorage, torch.dtype],
        lambda storage: [storage._untyped_storage, storage.dtype],
        _typed_storage,
    ),
    *map(_result_tuple, _RESULT_TUPLES),
]
