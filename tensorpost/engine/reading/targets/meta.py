"""Modules on torch's meta device: giving them real tensors, and trying code out on meta ones."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Hashable, Iterator
from typing import TypeGuard

import torch
from torch import nn

from tensorpost.arrays.torch_backend import BACKEND
from tensorpost.wire.specs import make_spec


class Successors:
    """Real tensors for meta ones. They share memory wherever the meta ones share a storage."""

    def __init__(self, device: object) -> None:
        self.device = device if isinstance(device, torch.device) else torch.device("cpu")
        self._storages: dict[
            int, tuple[torch.UntypedStorage, torch.UntypedStorage]
        ] = {}  # meta, real
        self._tensors: dict[Hashable, torch.Tensor] = {}
        self._replaced: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by a meta tensor's id
        self._given: set[int] = set()

    def of(self, meta: torch.Tensor) -> torch.Tensor:
        """Return the same tensor for all that are tied. It is not filled yet."""
        key, storage = place_of(meta), meta.untyped_storage()
        if id(storage) not in self._storages:
            spec = make_spec("torch", "uint8", (storage.nbytes(),))
            real = BACKEND._allocate(spec, self.device).value.untyped_storage()
            self._storages[id(storage)] = storage, real
        if key not in self._tensors:
            real = self._storages[id(storage)][1]
            with torch.inference_mode(False):
                tensor = torch.empty(0, dtype=meta.dtype, device=real.device)
                tensor.set_(real, meta.storage_offset(), meta.shape, meta.stride())
            self._tensors[key] = tensor
        return self._tensors[key]

    def install(self, module: nn.Module, filled: Container[int]) -> None:
        """Give the module the successors whose ids are in `filled`, and those that `give` gave."""
        for part in module.modules():
            for name, meta in [*part._parameters.items(), *part._buffers.items()]:
                if is_plain_meta(meta):
                    real = self._tensors.get(place_of(meta))
                    if real is not None and (id(real) in filled or id(real) in self._given):
                        self.give(part, name)

    def give(self, part: nn.Module, name: str) -> None:
        """Replace one meta tensor of a part by its successor."""
        meta = getattr(part, name)
        if id(meta) not in self._replaced:
            real = self.of(meta)
            self._given.add(id(real))
            self._replaced[id(meta)] = meta, become(meta, real)
        setattr(part, name, self._replaced[id(meta)][1])

    def move_lazy(self, lazy: torch.Tensor) -> None:
        """Take an uninitialized tensor off the meta device, so that it can be materialized."""
        become(lazy, torch.empty(0, dtype=lazy.dtype, device=self.device))


def is_plain_meta(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a meta tensor that wraps no other tensor, as a DTensor does."""
    return (
        isinstance(value, torch.Tensor)
        and not torch.nn.parameter.is_lazy(value)
        and value.is_meta
        and value.layout is torch.strided
        and not hasattr(value, "__tensor_flatten__")
    )


def place_of(tensor: torch.Tensor) -> Hashable:
    """Return what is equal for tensors that are tied."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return tensor.untyped_storage()._cdata, layout


def become(meta: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """Return `meta` itself with the memory of `real`, so that an optimizer that holds it stays
    right.
    """
    with torch.inference_mode(False):
        successor = torch.Tensor._make_subclass(type(meta), real, meta.requires_grad)
    vars(successor).update(vars(meta))
    try:
        torch.utils.swap_tensors(meta, successor)  # type: ignore[no-untyped-call]
    except RuntimeError:  # a view or a weak reference holds it, as in an RNN
        return successor
    return meta


@contextlib.contextmanager
def on_meta(module: nn.Module) -> Iterator[None]:
    """In this context the module has meta tensors. What is assigned to it meanwhile is undone."""
    saved = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        for attributes, _ in saved:
            for group in ("_parameters", "_buffers"):
                attributes[group] = {name: _as_meta(t) for name, t in attributes[group].items()}
        yield
    finally:
        for attributes, original in saved:
            attributes.clear()
            attributes.update(original)


def _as_meta(value: object) -> object:
    """Return a meta tensor in place of a tensor. Anything else is left as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    meta = torch.empty(value.shape, dtype=value.dtype, device="meta")
    return torch.nn.Parameter(meta, False) if isinstance(value, torch.nn.Parameter) else meta
