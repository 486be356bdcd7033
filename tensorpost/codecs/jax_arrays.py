"""JAX's arrays, which go to the table through their backend."""

from __future__ import annotations

from tensorpost.arrays.backend import ArrayDecomposer
from tensorpost.arrays.jax_backend import BACKEND

DECOMPOSERS = [ArrayDecomposer(BACKEND, "tensorpost.jaxlib.Array")]
