"""Precautions before `load_state_dict`: a way back, and a trial of tensors that share memory."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_GROUPS = ("_parameters", "_buffers", "_modules")


class Snapshot:
    """A module's tensors and attributes, to put back if it refuses a message halfway."""

    def __init__(self, module: nn.Module, tensors: list[Tensor]) -> None:
        parts = [vars(part) for part in module.modules()]
        groups = [part[name] for part in parts for name in _GROUPS if isinstance(part[name], dict)]
        self._dicts = [(live, dict(live)) for live in (*parts, *groups)]
        self._tensors = [(tensor, tensor.data, _copy(tensor.data)) for tensor in tensors]

    @staticmethod
    def of(module: nn.Module) -> Snapshot | None:
        """Return None if the module has a lazy tensor, which cannot be made lazy again."""
        tensors = [*module.parameters(), *module.buffers()]
        return None if any(map(nn.parameter.is_lazy, tensors)) else Snapshot(module, tensors)

    def restore(self) -> bool:
        """Put everything back, and return whether that worked."""
        for live, saved in self._dicts:
            live.clear()
            live.update(saved)
        try:
            for tensor, data, copy in self._tensors:
                tensor.data = data.copy_(copy)  # a loader may have resized or replaced it
        except RuntimeError:
            return False
        return True


def _copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True) if type(tensor) is Tensor else tensor.clone()


def unequal_overlap(pairs: Mapping[str, tuple[Tensor, object]]) -> str | None:
    """Return the name of a tensor whose new value a later one would overwrite, if there is one.

    Each pair is one of the tensors of one storage, and its new value. They are all written to a
    stand-in for that storage, and then read back.
    """
    size = next(iter(pairs.values()))[0].untyped_storage().nbytes()
    storage = torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()
    written = []
    for name, (own, value) in pairs.items():
        if type(value) is Tensor and value.shape == own.shape and value.layout is torch.strided:
            place = torch.empty(0, dtype=own.dtype, device="cpu")
            place.set_(storage, own.storage_offset(), own.shape, own.stride())
            written.append((name, place, value.to("cpu", own.dtype)))
            place.copy_(written[-1][2])
    unequal = (
        name for name, place, value in written if not torch.equal(_bits(place), _bits(value))
    )
    return next(unequal, None)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).contiguous().view(torch.uint8)
