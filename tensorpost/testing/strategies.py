"""Hypothesis strategies. Elements are random bits, so NaNs with payloads occur."""

from __future__ import annotations

import importlib.util
import math
from collections import OrderedDict, deque
from collections.abc import Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorpost.arrays.numpy_memory import Array
from tensorpost.errors import require
from tensorpost.wire.dtypes import NUMPY_SIZES

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

_FLOAT8 = "float8_e4m3fn", "float8_e5m2"
_RECORDS = [("a", "u1"), ("b", "<f8")], [("id", ">i2"), ("at", [("x", "f4", (2,)), ("on", "?")])]


def _st() -> Any:
    return require("hypothesis.strategies", "testing", "a strategy")


def _numpy_dtypes() -> list[object]:
    import ml_dtypes

    return [
        *NUMPY_SIZES,
        *(getattr(ml_dtypes, name) for name in ("bfloat16", *_FLOAT8)),
        *(">i2", ">f8", "M8[ms]", "m8[us]", "S3", "U2", "V5", "longdouble"),
        *(np.dtype(fields, align=align) for fields in _RECORDS for align in (False, True)),
    ]


def _layout(
    draw: DrawFn, max_dims: int, max_side: int
) -> tuple[list[int], list[int], tuple[slice | EllipsisType, ...]]:
    """A parent's shape, a permutation of its axes, and slices of the result."""
    st = _st()
    shape = draw(st.lists(st.integers(0, max_side) | st.just(2), max_size=max_dims))
    steps = draw(st.just([1] * len(shape)) | st.tuples(*[st.integers(1, 2)] * len(shape)))
    axes = draw(st.permutations(range(len(shape))))
    parent = [size * step for size, step in zip(shape, steps, strict=True)]
    return parent, axes, (*(slice(None, None, steps[axis]) for axis in axes), ...)


def _bits(draw: DrawFn, count: int, high: int = 256) -> Array:
    seed = draw(_st().integers(0, 2**32))
    return np.random.default_rng(seed).integers(0, high, count, np.uint8)


def arrays(
    dtypes: Sequence[object] | None = None, *, max_dims: int = 4, max_side: int = 5
) -> SearchStrategy[Any]:
    """numpy arrays: 0-d, empty, permuted, strided, reversed and broadcast."""
    st = _st()

    def build(draw: DrawFn) -> object:
        dtype = np.dtype(draw(st.sampled_from(dtypes or _numpy_dtypes())))
        shape, axes, slices = _layout(draw, max_dims, max_side)
        count = math.prod(shape)
        if dtype.kind in "UOT" or dtype.char in "gG":  # not every pattern of bits is one of these
            parent = _bits(draw, count).astype(dtype)
        else:
            parent = np.ndarray(
                count, dtype, _bits(draw, count * dtype.itemsize, 2 if dtype.kind == "b" else 256)
            )
        array = parent.reshape(shape).transpose(axes)[slices]
        twist = (
            draw(st.sampled_from(["none", "none", "reverse", "broadcast"]))
            if array.ndim
            else "none"
        )
        if twist == "broadcast" and array.size:
            return np.broadcast_to(array[:1], array.shape)
        return array[::-1] if twist == "reverse" else array

    strategy: SearchStrategy[Any] = st.composite(build)()
    return strategy


def tensors(
    dtypes: Sequence[object] | None = None, *, max_dims: int = 4, max_side: int = 5
) -> SearchStrategy[Any]:
    """Dense CPU tensors: 0-d, empty, permuted, strided and expanded."""
    st, torch = _st(), require("torch", "torch", "tensors()")
    every = [getattr(torch, name) for name in (*NUMPY_SIZES, "bfloat16", *_FLOAT8)]

    def build(draw: DrawFn) -> object:
        dtype = draw(st.sampled_from(dtypes or every))
        shape, axes, slices = _layout(draw, max_dims, max_side)
        bits = _bits(
            draw, (math.prod(shape) + 1) * dtype.itemsize, 2 if dtype is torch.bool else 256
        )
        tensor = torch.tensor(bits).view(dtype)[1:].reshape(shape).permute(axes)[slices]
        if tensor.ndim and tensor.numel() and draw(st.integers(0, 3)) == 3:
            return tensor[:1].expand(tensor.shape)
        return tensor

    strategy: SearchStrategy[Any] = st.composite(build)()
    return strategy


def values(
    leaves: SearchStrategy[Any] | None = None, *, max_leaves: int = 12
) -> SearchStrategy[Any]:
    """Nested containers of `leaves`: by default builtins, scalars, arrays and tensors."""
    st = _st()
    atoms = st.none() | st.booleans() | st.integers() | st.text(max_size=8) | st.binary(max_size=8)
    keys = atoms | st.tuples(atoms, atoms) | st.frozensets(atoms, max_size=3)
    if leaves is None:
        scalars = arrays(max_dims=0).map(lambda array: array[()])
        long_bytes = st.binary(min_size=1, max_size=8).map(lambda seed: seed * 5000)
        kinds = [atoms, st.floats(), st.complex_numbers(), st.sets(keys, max_size=3), long_bytes]
        kinds += [scalars, arrays(), *([tensors()] if importlib.util.find_spec("torch") else [])]
        leaves = st.sampled_from(kinds).flatmap(lambda kind: kind)

    def containers(items: SearchStrategy[object]) -> SearchStrategy[object]:
        lists, dicts = st.lists(items, max_size=4), st.dictionaries(keys, items, max_size=4)
        tied = items.map(lambda item: {"first": item, "again": item})
        kinds = lists, lists.map(tuple), lists.map(deque), dicts, dicts.map(OrderedDict), tied
        either: SearchStrategy[object] = st.one_of(kinds)
        return either

    strategy: SearchStrategy[Any] = st.recursive(leaves, containers, max_leaves=max_leaves)
    return strategy
