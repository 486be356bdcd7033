"""NVFlare's decomposers in our registry, and our messages in NVFlare's jobs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorpost as tp

try:
    from nvflare.fuel.utils import fobs
except ImportError as error:
    raise ImportError('this module needs NVFlare: pip install "tensorpost[nvflare]"') from error

__all__ = ["FobsAdapter", "Parcel", "ParcelDecomposer"]


class FobsAdapter(tp.Decomposer[Any]):
    """A FOBS decomposer, class or instance, as one of ours. It gets no datum manager."""

    def __init__(self, decomposer: Any) -> None:
        self._decomposer = decomposer() if isinstance(decomposer, type) else decomposer

    def __eq__(self, other: object) -> bool:
        """Adapting one decomposer twice gives the same registration."""
        return isinstance(other, FobsAdapter) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[type, type]:
        return type(self._decomposer), self.supported_type()

    def supported_type(self) -> type:
        cls: type = self._decomposer.supported_type()
        return cls

    def decompose(self, value: Any) -> Any:
        data = self._decomposer.decompose(value, None)
        # FOBS packs a dict or list subclass that it is handed as it is; we would meet it again.
        if type(data) is type(value) and isinstance(data, (dict, list)):
            return dict(data) if isinstance(data, dict) else list(data)
        return data

    def recompose(self, data: Any) -> Any:
        return self._decomposer.recompose(data, None)


@dataclass
class Parcel:
    """A value that crosses FOBS as one tensorpost message."""

    value: Any


class ParcelDecomposer(fobs.Decomposer):  # type: ignore[misc]
    """Register it with `fobs.register` on every side."""

    def __init__(
        self,
        *,
        encode_options: Mapping[str, Any] | None = None,
        decode_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._encode_options, self._decode_options = encode_options or {}, decode_options or {}

    def supported_type(self) -> type:
        return Parcel

    def decompose(self, target: Parcel, manager: Any = None) -> bytes:
        return tp.encode(target.value, **self._encode_options)

    def recompose(self, data: Any, manager: Any = None) -> Parcel:
        return Parcel(tp.decode(data, **self._decode_options))
