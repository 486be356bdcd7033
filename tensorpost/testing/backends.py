"""The contract of an array backend."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorpost.arrays.backend import ArrayBackend
from tensorpost.arrays.numpy_memory import Array
from tensorpost.arrays.shards import Shard
from tensorpost.errors import DecodeError, show_error
from tensorpost.message.decoder import decode, decode_shards
from tensorpost.message.encoder import encode, encode_frames
from tensorpost.registry.registry import Registry
from tensorpost.testing.roundtrip import assert_same
from tensorpost.transfer.memory import MemoryProvider
from tensorpost.wire.dtypes import Dtype, to_numpy

_DTYPES = "float32 float64 float16 bfloat16 int64 int32 uint8 bool complex64"


def assert_backend(
    backend: ArrayBackend[Any] | type[ArrayBackend[Any]],
    *,
    dtypes: Iterable[DTypeLike] | None = None,
) -> None:
    """Fail, naming each broken rule, unless a backend's arrays travel as numpy's do.

    It makes its arrays with `from_numpy`, and registers the backend in a registry of its own.

    Example: `assert_backend(GridBackend())`

    Args:
        backend: An `ArrayBackend`, or its class.
        dtypes: The numpy dtypes that it must hold. By default the common ones are tried, and it
            may refuse all but one of them with a `DecodeError`.

    Raises:
        AssertionError: With each rule that is broken, and how.
    """
    backend = backend() if isinstance(backend, type) else backend
    registry = Registry()
    if not type(backend).__module__.startswith("tensorpost.arrays."):
        registry.register(backend, replace=True)
    if dtypes is None:
        dtypes = [d for d in map(to_numpy, _DTYPES.split()) if not _refuses(backend, d)]
    cases = [_Case(backend, registry, np.dtype(dtype)) for dtype in dtypes]
    broken = [] if cases else ["It holds no dtype; name its own in dtypes=."]
    for rule in _RULES:
        for case in cases:
            try:
                rule(case)
            except Exception as error:
                broken.append(f"{rule.__doc__} With {case.dtype}: {show_error(error)}")
                break
    if broken:
        raise AssertionError("the backend breaks its contract:\n  " + "\n  ".join(broken))


def _refuses(backend: ArrayBackend[Any], dtype: DTypeLike) -> bool:
    try:
        backend.from_numpy(np.zeros(1, dtype), None)
    except Exception as error:
        return isinstance(error, DecodeError)  # the rules report any other
    return False


class _Case:
    """A backend and one dtype."""

    def __init__(self, backend: ArrayBackend[Any], registry: Registry, dtype: Dtype) -> None:
        self.backend, self.registry, self.dtype = backend, registry, dtype
        self.grid = self.elements((37, 20))

    def elements(self, shape: tuple[int, ...], seed: int = 0) -> Array:
        numbers = np.random.default_rng(seed).uniform(0, 100, shape)
        return np.asarray(numbers > 50 if self.dtype == bool else numbers).astype(self.dtype)

    def make(self, elements: Array) -> object:
        return self.backend.from_numpy(elements.copy("K"), None)

    def expect(self, array: object, elements: Array) -> None:
        if not isinstance(array, self.backend.supported_type()):
            raise AssertionError(f"a {type(array).__name__} came in place of its array")
        assert_same(elements.copy("C"), self.backend.to_numpy(array).copy("C"))

    def encode(self, value: object, **options: Any) -> bytes:
        return encode(value, registry=self.registry, **options)

    def decode(self, message: object, **options: Any) -> Any:
        return decode(message, registry=self.registry, **options)


def _converts(case: _Case) -> None:
    """to_numpy gives back the shape, dtype and bits that from_numpy was given."""
    for elements in (case.grid, case.grid.T, case.elements(()), case.elements((0, 3))):
        case.expect(case.make(elements), elements)


def _travels(case: _Case) -> None:
    """An array comes back the same: attached, in frames, and by reference in small chunks."""
    provider = MemoryProvider()
    for elements in (case.grid, case.grid.T, case.elements(()), case.elements((0, 3))):
        array = case.make(elements)
        referenced = case.encode(array, provider=provider, inline_limit=0, chunk_size=101)
        frames = encode_frames(array, registry=case.registry)
        for message in (case.encode(array), frames, referenced):
            case.expect(case.decode(message, source=provider), elements)
        provider.release(referenced)


def _ties(case: _Case) -> None:
    """An array that is named twice comes back as one, and equal arrays stay two."""
    array = case.make(case.grid)
    first, second, third = case.decode(case.encode([array, array, case.make(case.grid)]))
    if first is not second or first is third:
        raise AssertionError("the ties have changed; if to_numpy copies, set writable = False")


def _slices(case: _Case) -> None:
    """A lazy array can be fetched whole, and sliced on any axis."""
    lazy = case.decode(case.encode(case.make(case.grid)), lazy=True)
    case.expect(lazy[3:9, 5:], case.grid[3:9, 5:])
    case.expect(lazy.fetch(), case.grid)


def _joins(case: _Case) -> None:
    """Shards are joined into one array."""
    shards = [Shard(case.make(case.grid[:, i : i + 10]), (37, 20), (0, i)) for i in (0, 10)]
    messages = [case.encode(shard, split=2) for shard in shards]
    case.expect(decode_shards(messages, registry=case.registry), case.grid)


def _shrinks(case: _Case) -> None:
    """An array can be compressed, and sent as a delta."""
    if importlib.util.find_spec("zstandard") is not None:
        changed = case.grid.copy()
        changed[5] = case.elements((20,), 1)
        old, new = case.make(case.grid), case.make(changed)
        case.expect(case.decode(case.encode(new, compress=True)), changed)
        case.expect(case.decode(case.encode(new, base=old), base=old), changed)
        case.expect(old, case.grid)


def _arrives(case: _Case) -> None:
    """arrays= converts to it, and from it on a receiver that has not registered it."""
    for elements in (case.grid, case.grid.T):
        case.expect(case.decode(encode(elements), arrays=case.backend.name), elements)
    got = decode(case.encode(case.make(case.grid)), registry=Registry(), arrays="numpy")
    assert_same(case.grid, got.copy("C"))


def _fills(case: _Case) -> None:
    """into= fills an array in place, unless the backend says that it is not writable."""
    before = case.elements((37, 20), 2)
    target = case.make(before)
    try:
        case.decode(case.encode(case.make(case.grid)), into=target)
    except DecodeError:
        if case.backend.writable:
            raise
    case.expect(target, case.grid if case.backend.writable else before)


_RULES: list[Callable[[_Case], None]] = [
    _converts,
    _travels,
    _ties,
    _slices,
    _joins,
    _shrinks,
    _arrives,
    _fills,
]
