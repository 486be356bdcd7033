"""Tensors as flat bytes on their own device, for a transport that carries device memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.staging import ring_for
from tensorpost.arrays.torch_backend import TensorLeaf
from tensorpost.buffers.memory import Bytes
from tensorpost.wire.specs import Order


def exact_device(device: Any) -> torch.device:
    """Return the device with its index, since a tensor is never on plain "cuda"."""
    return torch.empty(0, device=device).device


def flat_bytes(array: Any, order: Order, device: torch.device) -> torch.Tensor | None:
    """Return a uint8 view of a tensor on `device` whose memory lies in this order, or else None."""
    if not isinstance(array, torch.Tensor) or array.device != device or not array.numel():
        return None
    ordered = array.detach().permute(order) if order else array
    if array.is_conj() or array.is_neg() or not ordered.is_contiguous():
        return None
    # Made from the storage, it is free of autograd and of inference mode, whatever `array` is.
    start = int(array.storage_offset()) * array.element_size()
    flat = torch.empty(0, dtype=torch.uint8, device=device)
    return flat.set_(array.untyped_storage(), start, (array.nbytes,), (1,))


def leaf_bytes(leaf: Leaf, device: Any) -> torch.Tensor | None:
    """Return `flat_bytes` of a leaf.

    A kind of device that the leaf is not on is never initialized.
    """
    if type(leaf) is not TensorLeaf or leaf.value.device.type != torch.device(device).type:
        return None
    return flat_bytes(leaf.value, leaf.spec.order, exact_device(device))


def new_bytes(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def on_host(flat: torch.Tensor) -> Bytes:
    return TensorLeaf(flat).view(0, len(flat))


@contextmanager
def finished(device: torch.device) -> Iterator[None]:
    """On the way out, wait for what was queued on the device's current stream."""
    timeline = ring_for(device).timeline
    try:
        yield
    finally:
        timeline.wait(timeline.mark())
