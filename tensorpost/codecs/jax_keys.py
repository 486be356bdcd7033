"""JAX's typed random keys: the name of their algorithm, and their words."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from tensorpost.codecs.parts import as_numpy
from tensorpost.codecs.simple import check, exactly, fallback
from tensorpost.errors import EncodeError
from tensorpost.wire.scans import charge


def _decompose(key: Any) -> Any:
    algorithm = jax.random.key_impl(key)
    if type(algorithm) is not str:
        raise EncodeError("its algorithm is not one of JAX's own; send jax.random.key_data(key)")
    return {"impl": algorithm, "data": np.asarray(jax.random.key_data(key))}


def _recompose(data: Any) -> Any:
    words = as_numpy(data["data"])
    check(words.dtype == np.uint32, "its words are not uint32")
    charge(words)
    # A copy, as JAX may keep the memory and takes it never to change.
    return jax.random.wrap_key_data(jax.numpy.array(words), impl=exactly(str, data["impl"]))


with jax.ensure_compile_time_eval():  # the class has no public name
    _KEY = type(jax.random.key(0))

DECOMPOSERS = [fallback("jax", _KEY, _decompose, _recompose)]
