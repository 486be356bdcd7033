"""JAX as an array backend. It uses public names only, as a user's backend would."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tensorpost import ArrayBackend, DecodeError, EncodeError


class JaxBackend(ArrayBackend[jax.Array]):
    """Arrays come back on JAX's default device, unless `device=` names another, or a sharding."""

    name = "jax"
    writable = False

    def supported_type(self) -> type[jax.Array]:
        with jax.ensure_compile_time_eval():  # `jax.Array` would take tracers too
            return type(jax.device_put(np.empty(0, bool)))

    def to_numpy(self, array: jax.Array) -> NDArray[np.generic]:
        if not array.is_fully_addressable:
            raise EncodeError(
                "parts of it are in other processes; send each of its addressable_shards as a Shard"
            )
        return np.asarray(array)

    def from_numpy(self, array: NDArray[np.generic], device: Any) -> jax.Array:
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise DecodeError(
                f"JAX would narrow its {array.dtype}; "
                'call jax.config.update("jax_enable_x64", True), or pass arrays="numpy"'
            )
        if isinstance(device, str):
            platform, _, number = device.partition(":")
            device = jax.local_devices(backend=platform)[int(number or 0)]
        result: jax.Array = jax.device_put(array, device).block_until_ready()
        return result

    def flags(self, array: jax.Array) -> int:
        """Whether it is weakly typed, as what is made from a Python number is."""
        return int(jax.typeof(array).weak_type)

    def with_flags(self, array: jax.Array, flags: int) -> jax.Array:
        weak = jax.numpy.asarray(np.zeros((), array.dtype).item())
        if flags != 1 or weak.dtype != array.dtype:
            return array
        # No public call sets the flag, but `full_like` passes it on, a scalar at a time.
        flat = jax.vmap(lambda element: jax.lax.full_like(weak, element))(array.ravel())
        result: jax.Array = flat.reshape(array.shape)
        return jax.device_put(result, array.sharding) if array.committed else result


BACKEND = JaxBackend()
