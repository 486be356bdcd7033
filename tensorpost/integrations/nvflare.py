"""NVFlare's decomposers in our registry, and our messages in NVFlare's jobs."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorpost as tp

try:
    from nvflare.fuel.utils import fobs
except ImportError as error:
    raise ImportError('this module needs NVFlare: pip install "tensorpost[nvflare]"') from error

__all__ = ["FobsAdapter", "Parcel", "ParcelDecomposer", "enable"]


def enable(recipe: Any, *, compress: bool = False, quantize: int | None = None) -> None:
    """Make a recipe's job move its tasks and results with tensorpost, over NVFlare's own channel.

    The training script, the workflow and the filters stay as they are. The server and every site
    need tensorpost installed. `Shareable`, `DXO` and `FLModel` are registered there and here.

    Args:
        recipe: An NVFlare `Recipe`, after any call of its `set_per_site_config`.
        compress: Compress the sites' results, without loss.
        quantize: Send the floats of the sites' results in 8 or 4 bits each. This loses precision.

    Raises:
        TypeError: `recipe` is not a `Recipe`.
        ValueError: An option is wrong, or the recipe is enabled already.

    Example:
        `enable(recipe); recipe.execute(SimEnv(num_clients=2))`
    """
    # Not at the top: importing NVFlare's recipes takes their flags out of `sys.argv`.
    from nvflare.recipe.spec import Recipe

    from tensorpost.integrations._nvflare_job import Transport

    if not isinstance(recipe, Recipe):
        raise TypeError("enable takes an NVFlare Recipe, such as FedAvgRecipe(...)")
    if recipe in _enabled:
        raise ValueError("this recipe is enabled already; call enable once, with all its options")
    # A recipe has no public call that adds a component, but these let an object add itself.
    recipe.add_client_output_filter(
        Transport(on_server=False, compress=compress, quantize=quantize)
    )
    recipe.add_server_output_filter(Transport(on_server=True))
    _enabled.add(recipe)


_enabled: weakref.WeakSet[Any] = weakref.WeakSet()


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
    """The FOBS decomposer of `Parcel`. Register it with `fobs.register` on every side.

    Args:
        encode_options: The options of `encode`, such as a provider.
        decode_options: The options of `decode`, such as a source.
    """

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
