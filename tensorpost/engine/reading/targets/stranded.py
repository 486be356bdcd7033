"""The meta tensors of a module that no state dict holds: plain attributes, and some buffers.

A module that computes with one of those gives garbage, and often no error. So each is computed by
the module's own initializer if it can be, and is otherwise reported.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator

import torch
from torch import Tensor, nn

from tensorpost.engine.reading.targets.meta import become, is_plain_meta, on_meta
from tensorpost.errors import printable

_DEPTH = 4  # of the containers and objects in an attribute that are searched
_TORCHS_OWN = frozenset(vars(nn.Module()))


class Stranded:
    """Those tensors of one module. `has_meta` says whether it has any meta parameter or buffer."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device = module, device
        self._computed: list[tuple[nn.Module, str, Tensor, Tensor]] = []
        self.has_meta = any(
            tensor is not None and tensor.is_meta
            for part in module.modules()
            for group in (part._parameters, part._buffers)
            for tensor in group.values()
        )

    def compute(self) -> list[str]:
        """Compute what can be, without changing the module. Return the names of the rest."""
        settled = {id(tensor) for _, tensor in _state(self._module)}
        initializers: dict[str, nn.Module | None] = {}
        for path, part in self._module.named_modules():
            # transformers initializes each part with a method of the nearest model around it.
            around = initializers.get(path.rpartition(".")[0])
            initializers[path] = part if hasattr(type(part), "_init_weights") else around
            own = _loose(part).items()
            metas = {
                name: meta for name, meta in own if is_plain_meta(meta) and id(meta) not in settled
            }
            for name, real in (
                self._initialized(part, metas, initializers[path]) if metas else {}
            ).items():
                self._computed.append((part, name, metas[name], real))
                settled.add(id(metas[name]))
        return list(self._search(settled))

    def _initialized(
        self, part: nn.Module, metas: dict[str, Tensor], model: nn.Module | None
    ) -> dict[str, Tensor]:
        """Run the part's initializer while only these tensors are real, and return those it set."""
        with contextlib.suppress(Exception), torch.inference_mode(False), on_meta(part):
            blanks = {name: torch.empty_like(m, device=self._device) for name, m in metas.items()}
            for name, blank in blanks.items():
                setattr(part, name, blank)
            with torch.no_grad(), self._device:
                getattr(part, "reset_parameters", lambda: None)()
                if model is not None:
                    model._init_weights(part)  # type: ignore[operator]
            found = {name: getattr(part, name) for name in metas}
            return {
                name: tensor
                for name, tensor in found.items()
                if not tensor.is_meta and (tensor is not blanks[name] or tensor._version)
            }
        return {}

    def install(self) -> None:
        """Give the module what `compute` found."""
        for part, name, meta, real in self._computed:
            setattr(part, name, become(meta, real))

    def remaining(self, with_state: bool) -> list[str]:
        """Return the names of the tensors that are on the meta device now."""
        state = dict(_state(self._module))
        names = [name for name, tensor in state.items() if tensor.is_meta and tensor.numel()]
        return (names if with_state else []) + list(self._search(set(map(id, state.values()))))

    def _search(self, settled: Container[int]) -> Iterator[str]:
        seen = {id(part) for part in self._module.modules()}
        for path, part in self._module.named_modules():
            for name, value in _loose(part).items():
                if any(id(meta) not in settled for meta in _metas_in(value, seen, _DEPTH)):
                    yield f"{path}.{name}".lstrip(".")

    @staticmethod
    def advice(names: list[str]) -> str:
        return (
            "the message has no data for these tensors, which would stay on the meta device: "
            f"{printable(', '.join(sorted(names)))}; give them values first, set them in their "
            "module's reset_parameters(), or make the module on a real device"
        )


def _state(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, part in module.named_modules():
        for name, tensor in [*part._parameters.items(), *part._buffers.items()]:
            is_lazy = nn.parameter.is_lazy(tensor)
            if tensor is not None and not is_lazy and name not in part._non_persistent_buffers_set:
                yield f"{path}.{name}".lstrip("."), tensor


def _loose(part: nn.Module) -> dict[str, object]:
    """Return the part's attributes, and those of its buffers that no state dict holds."""
    # Pruning and the older norms compute an attribute before each call.
    hooks = (h for h in part._forward_pre_hooks.values() if "torch.nn.utils" in type(h).__module__)
    renewed = {getattr(hook, "_tensor_name", getattr(hook, "name", None)) for hook in hooks}
    found = {n: v for n, v in vars(part).items() if n not in _TORCHS_OWN and n not in renewed}
    return found | {name: part._buffers.get(name) for name in part._non_persistent_buffers_set}


def _metas_in(value: object, seen: set[int], depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_meta and not nn.parameter.is_lazy(value) and value.numel():
            yield value
    elif depth and id(value) not in seen and not isinstance(value, (type, type(torch))):
        seen.add(id(value))
        items = (
            value if isinstance(value, (list, tuple, set, dict)) else getattr(value, "__dict__", ())
        )
        for item in items.values() if isinstance(items, dict) else items:
            yield from _metas_in(item, seen, depth - 1)
