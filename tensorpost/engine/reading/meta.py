"""Modules on torch's meta device: giving them real tensors, and trying code out on meta ones."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from tensorpost.arrays.torch_backend import BACKEND
from tensorpost.errors import printable, warn
from tensorpost.wire.specs import make_spec


class Successors:
    """Real tensors for meta ones. They share memory wherever the meta ones share a storage."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._storages: dict[int, tuple[Any, Any]] = {}  # by id: a meta storage, and the real one
        self._tensors: dict[Hashable, torch.Tensor] = {}

    def of(self, meta: torch.Tensor) -> torch.Tensor:
        """The same tensor for all that are tied. It is not filled yet."""
        key, storage = _place(meta), meta.untyped_storage()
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

    def install(self, module: Any, filled: set[int]) -> bool:
        """Give the module the successors whose ids are in `filled`. Return whether it took any."""
        replaced: dict[int, tuple[Any, Any]] = {}
        for part in module.modules():
            for name, meta in [*part._parameters.items(), *part._buffers.items()]:
                real = self._tensors.get(_place(meta)) if is_plain_meta(meta) else None
                if real is not None and id(real) in filled:
                    if id(meta) not in replaced:
                        replaced[id(meta)] = meta, _become(meta, real)
                    setattr(part, name, replaced[id(meta)][1])
        return bool(replaced)

    def move_lazy(self, lazy: torch.Tensor) -> None:
        """Take an uninitialized tensor off the meta device, so that it can be materialized."""
        _become(lazy, torch.empty(0, dtype=lazy.dtype, device=self.device or "cpu"))

    def compute_buffers(self, module: Any) -> None:
        """No state dict holds a buffer that is not persistent, so its initializer must set it."""
        left = []
        initializers: dict[str, Any] = {}
        for path, part in module.named_modules():
            # transformers initializes each part with a method of the nearest model around it.
            around = initializers.get(path.rpartition(".")[0])
            initializers[path] = part if hasattr(type(part), "_init_weights") else around
            buffers = {name: part._buffers.get(name) for name in part._non_persistent_buffers_set}
            metas = {name: meta for name, meta in buffers.items() if is_plain_meta(meta)}
            computed = self._computed(part, metas, initializers[path]) if metas else {}
            for name, buffer in computed.items():
                setattr(part, name, buffer)
            left += [f"{path}.{name}".lstrip(".") for name in metas if name not in computed]
        if left:
            warn(
                UserWarning(
                    "no state dict holds these buffers, so they are still on the meta device: "
                    f"{printable(', '.join(sorted(left)))}; "
                    "set them now, or in their module's reset_parameters()"
                )
            )

    def _computed(self, part: Any, metas: dict[str, Any], model: Any) -> dict[str, Any]:
        device = self.device or torch.device("cpu")
        with contextlib.suppress(Exception), torch.inference_mode(False), on_meta(part):
            blanks = {name: torch.empty_like(meta, device=device) for name, meta in metas.items()}
            part._buffers.update(blanks)
            with torch.no_grad(), torch.device(device):
                if hasattr(part, "reset_parameters"):
                    part.reset_parameters()
                if model is not None:
                    model._init_weights(part)
            found = {name: part._buffers[name] for name in metas}
            return {
                name: buffer
                for name, buffer in found.items()
                if not buffer.is_meta and (buffer is not blanks[name] or buffer._version)
            }
        return {}


def is_plain_meta(value: Any) -> bool:
    """A meta tensor or parameter that wraps no other tensor, as a DTensor does."""
    return (
        isinstance(value, torch.Tensor)
        and not torch.nn.parameter.is_lazy(value)
        and value.is_meta
        and value.layout is torch.strided
        and not hasattr(value, "__tensor_flatten__")
    )


def _place(meta: torch.Tensor) -> Hashable:
    return id(meta.untyped_storage()), meta.storage_offset(), meta.shape, meta.stride(), meta.dtype


def _become(meta: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """`meta` itself with the memory of `real`, so that an optimizer that holds it stays right."""
    with torch.inference_mode(False):
        successor = torch.Tensor._make_subclass(type(meta), real, meta.requires_grad)
    vars(successor).update(vars(meta))
    try:
        torch.utils.swap_tensors(meta, successor)  # type: ignore[no-untyped-call]
    except RuntimeError:  # a view or a weak reference holds it, as in an RNN
        return successor
    return meta


@contextlib.contextmanager
def on_meta(module: Any) -> Iterator[None]:
    """In this context the module has meta tensors. What is assigned to it meanwhile is undone."""
    saved = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        for attributes, _ in saved:
            for group in ("_parameters", "_buffers"):
                attributes[group] = {name: as_meta(t) for name, t in attributes[group].items()}
        yield
    finally:
        for attributes, original in saved:
            attributes.clear()
            attributes.update(original)


def as_meta(value: Any) -> Any:
    """A meta tensor in place of a tensor. Anything else is left as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    meta = torch.empty(value.shape, dtype=value.dtype, device="meta")
    return torch.nn.Parameter(meta, False) if isinstance(value, torch.nn.Parameter) else meta
