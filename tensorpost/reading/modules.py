"""A torch module as a target: it takes whatever its `load_state_dict` takes.

Its dense tensors are filled in place. Those on the meta device are replaced by real ones first.
The rest is *deferred*: it comes as new values, which `load_state_dict` is given at the end.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any

from tensorpost.arrays.matching import key_in, path_of
from tensorpost.errors import DecodeError, Path, printable, show_error
from tensorpost.registry.walk import Builder
from tensorpost.wire.outline import ArrayNode
from tensorpost.wire.paths import steps


class ModuleTargets:
    """The modules in one target."""

    def __init__(self, device: Any) -> None:
        self._device = device or "cpu"
        self._states: dict[tuple[int, int], dict[Any, Any]] = {}
        self._deferred: list[tuple[Any, dict[str, Any]]] = []  # a module, and nodes by its keys
        self._materialized: dict[int, tuple[Any, Any]] = {}  # by id: a meta tensor, its successor
        self.missing: list[tuple[Path, str]] = []

    def open(self, module: Any, sent: Any, trail: Any) -> dict[Any, Any]:
        """What stands for `module` when it is paired with the node `sent`."""
        if (id(module), id(sent)) not in self._states:
            self._states[id(module), id(sent)] = self._state(module, steps(sent), trail)
        return self._states[id(module), id(sent)]

    def _state(self, module: Any, sent: dict[Any, Any], trail: Any) -> dict[Any, Any]:
        state, again = module.state_dict(), module.state_dict()
        buffers = dict(module.named_buffers(remove_duplicate=False))
        tensors = dict(module.named_parameters(remove_duplicate=False)) | buffers
        target, deferred = {}, {}
        for own_key, value in state.items():
            key = key_in(sent, own_key)
            if key != key.removesuffix("_extra_state") or "_packed_params" in key:
                waits = True
            elif not isinstance(value, sys.modules["torch"].Tensor):
                waits = False
            elif sys.modules["torch"].nn.parameter.is_lazy(value):
                waits = True
            elif (
                value.is_meta
                and own_key in tensors
                and type(value.data) is sys.modules["torch"].Tensor
            ):
                value, waits = self._successor(tensors[own_key]), False
            else:
                waits = _cannot_be_filled(value, again.get(own_key))
                waits |= own_key in buffers and _may_resize(module, own_key, value, sent.get(key))
            if waits and key in sent:
                deferred[own_key] = sent[key]
            elif waits:
                what = "the module's extra state" if key.endswith("_extra_state") else "it"
                self.missing.append(((*path_of(trail), key), what))
            target[key] = ... if waits else value
        self._deferred.append((module, deferred))
        return target

    def _successor(self, meta: Any) -> Any:
        if id(meta) not in self._materialized:
            with sys.modules["torch"].inference_mode(False):
                real = sys.modules["torch"].empty_like(meta.detach(), device=self._device)
            self._materialized[id(meta)] = meta, real
        return self._materialized[id(meta)][1]

    def finish(self, builder: Builder, filled: set[int]) -> None:
        """Put the `filled` successors in place, and load what was deferred."""
        successors = {
            key: _like(meta, real)
            for key, (meta, real) in self._materialized.items()
            if id(real) in filled
        }
        for module, deferred in self._deferred:
            if successors:
                _replace_tensors(module, successors)
            if deferred:
                state = module.state_dict()
                state.update({key: builder.build(node) for key, node in deferred.items()})
                try:
                    module.load_state_dict(state, strict=False)
                except Exception as error:
                    raise DecodeError(f"load_state_dict failed: {show_error(error)}") from error


def _cannot_be_filled(tensor: Any, again: Any) -> bool:
    """True for a tensor that is not dense, or that `state_dict` makes anew each time."""
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_quantized:
        return True
    return type(tensor) is torch.Tensor and tensor.data_ptr() != again.data_ptr()


def _may_resize(module: Any, key: str, buffer: Any, sent: Any) -> bool:
    """Only a module with a loader of its own can take a buffer of another shape."""
    if type(sent) is not ArrayNode or sent.shape == tuple(buffer.shape):
        return False
    owner = module.get_submodule(key.rpartition(".")[0])
    loader = type(owner)._load_from_state_dict
    return not loader.__module__.startswith("torch.nn.") or bool(owner._load_state_dict_pre_hooks)


def _like(meta: Any, real: Any) -> Any:
    parameter = sys.modules["torch"].nn.Parameter
    successor = parameter(real, meta.requires_grad) if isinstance(meta, parameter) else real
    vars(successor).update(vars(meta))
    return successor


def _replace_tensors(module: Any, successors: dict[int, Any]) -> None:
    for part in module.modules():
        for tensors in (part._parameters, part._buffers):
            for name, tensor in list(tensors.items()):
                if id(tensor) in successors:
                    setattr(part, name, successors[id(tensor)])
    saved = module.state_dict().keys()
    if left := [
        key for key, buffer in module.named_buffers() if buffer.is_meta and key not in saved
    ]:
        warnings.warn(
            f"no state dict holds these buffers, so they are still on the meta device: "
            f"{printable(', '.join(left))}; set them as the module's __init__ does",
            stacklevel=2,
        )
