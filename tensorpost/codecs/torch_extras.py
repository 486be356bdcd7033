"""torch's version, result tuples, packed sequences, uninitialized parameters and storages."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter
from torch.nn.utils.rnn import PackedSequence
from torch.torch_version import TorchVersion

from tensorpost.codecs.simple import (
    Simple,
    check,
    checked_by_sender,
    exactly,
    fallback,
    one_of,
    small_fallback,
)
from tensorpost.codecs.torch_nested import dense
from tensorpost.wire.scans import charge, once


def _result_tuple(cls: Any) -> Simple:
    def recompose(data: Any) -> Any:
        return cls(exactly(list, data[0]))

    name = f"tensorpost.torch.return_types.{cls.__name__}"
    return Simple(cls, name, lambda value: (list(value), None), recompose, container=True)


def _packed_data(value: PackedSequence) -> Any:
    data = value._asdict()
    with checked_by_sender("send tuple(value)"):
        _packed(data)
    return data


def _packed(data: Any) -> PackedSequence:
    steps, sizes, *orders = (exactly(dict, data)[name] for name in PackedSequence._fields)
    check(isinstance(steps, (torch.Tensor, np.ndarray)), "its data is not an array")
    total, batch = once("batch sizes", [_integers(sizes)], partial(_total_and_batch, sizes))
    check(total == len(steps), "its batch sizes do not fit its data")
    for order in orders:
        if order is not None:
            once(("order", batch), [_integers(order)], partial(_check_order, order, batch))
    sizes = sizes.cpu() if isinstance(sizes, torch.Tensor) else sizes  # whatever `device=` says
    return tuple.__new__(PackedSequence, (steps, sizes, *orders))


def _integers(part: Any) -> Any:
    one_of((torch.Tensor, np.ndarray), part)
    check(part.ndim == 1 and str(part.dtype).endswith("int64"), "an index is not valid")
    return part if type(part) is np.ndarray else dense(part)


def _total_and_batch(sizes: Any) -> tuple[int, int]:
    counts = sizes.tolist()
    is_sorted = counts == sorted(counts, reverse=True)
    check(counts and is_sorted and counts[-1] > 0, "its batch sizes are not valid")
    return sum(counts), counts[0]


def _check_order(order: Any, batch: int) -> None:
    is_valid = len(order) == batch and sorted(order.tolist()) == list(range(batch))
    check(is_valid, "its order is not a permutation of its batch")


def _uninitialized(cls: Any) -> Simple:
    def decompose(value: Any) -> Any:
        persistent = getattr(value, "persistent", None)  # a buffer's
        return [value.requires_grad, value.dtype, value.device.type == "meta", persistent]

    def recompose(data: Any) -> Any:
        requires_grad, dtype, is_meta, persistent = exactly(list, data)
        device = "meta" if exactly(bool, is_meta) else "cpu"
        with torch.inference_mode(False):
            value = cls(exactly(bool, requires_grad), device, exactly(torch.dtype, dtype))
        if persistent is not None:
            value.persistent = exactly(bool, persistent)
        return value

    return fallback("torch", cls, decompose, recompose)


def _storage_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    with checked_by_sender("send its nbytes()"):
        check(storage.device.type != "meta", "a meta storage holds no data")
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _storage(data: Any) -> torch.UntypedStorage:
    tensor = dense(data)
    check(tensor.dtype is torch.uint8 and tensor.ndim == 1, "its data is not a run of bytes")
    if tensor.untyped_storage().nbytes() != len(tensor):  # a view of a file or a message
        charge(tensor)
        tensor = tensor.clone()
    return tensor.untyped_storage()


def _typed_storage(data: Any) -> Any:
    storage, dtype = exactly(list, data)
    typed: Any = torch.TypedStorage
    return typed(
        wrap_storage=exactly(torch.UntypedStorage, storage),
        dtype=exactly(torch.dtype, dtype),
        _internal=True,  # or it warns that the class is deprecated
    )


_RESULT_TUPLES = {
    cls: None
    for cls in vars(torch.return_types).values()
    if isinstance(cls, type) and issubclass(cls, tuple) and cls.__module__ == "torch.return_types"
}

DECOMPOSERS = [
    small_fallback("torch", TorchVersion, str, lambda text: TorchVersion(exactly(str, text))),
    fallback("torch", PackedSequence, _packed_data, _packed),
    *map(_uninitialized, (UninitializedParameter, UninitializedBuffer)),
    fallback("torch", torch.UntypedStorage, _storage_bytes, _storage),
    fallback("torch", torch.TypedStorage, lambda s: [s._untyped_storage, s.dtype], _typed_storage),
    *map(_result_tuple, _RESULT_TUPLES),
]
