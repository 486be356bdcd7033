"""JAX's typed random keys: the name of their algorithm, and their words."""

from __future__ import annotations

import jax
import numpy as np

from tensorpost.codecs.codec import Codec, check
from tensorpost.codecs.parts import ARRAY, Part, as_numpy
from tensorpost.wire.budget import charge


def _decompose(key: jax.Array) -> object:
    return {"impl": jax.random.key_impl(key), "data": np.asarray(jax.random.key_data(key))}


def _check(impl: str, data: Part) -> None:
    check(as_numpy(data).dtype == np.uint32, "its words are not uint32")
    charge(data)


def _recompose(impl: str, data: Part) -> jax.Array:
    # The words are copied, as JAX may keep their memory and takes it never to change.
    return jax.random.wrap_key_data(jax.device_put(as_numpy(data).copy()), impl=impl)


with jax.ensure_compile_time_eval():  # the class has no public name
    _KEY = type(jax.random.key(0))

DECOMPOSERS = [
    Codec(
        "tensorpost.jax",
        _KEY,
        {"impl": str, "data": ARRAY},
        _decompose,
        _recompose,
        check=_check,
        advice="only JAX's own algorithms travel, so send jax.random.key_data(key)",
    )
]
