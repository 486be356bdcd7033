"""numpy's random generators. Their state travels as ints, which `arrays=` leaves alone."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.random import MT19937, PCG64, PCG64DXSM, SFC64, Philox, SeedSequence

from tensorpost.codecs.simple import Simple, check, exactly, list_of
from tensorpost.errors import EncodeError

_BIT_GENERATORS: tuple[Any, ...] = MT19937, PCG64, PCG64DXSM, Philox, SFC64
_MAX_POOL = 256  # mixing a pool takes time in its square
_MAX_SEED_BITS = 1 << 15


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(item) for key, item in state.items()}
    if isinstance(state, (list, tuple, range)):
        return [_plain(item) for item in state]
    return state.tolist() if isinstance(state, (np.ndarray, np.generic)) else state


def _is_modest(seed: dict[str, Any]) -> bool:
    entropy = seed["entropy"] if type(seed["entropy"]) is list else [seed["entropy"]]
    words = [*entropy, *seed["spawn_key"]]
    return (
        all(type(word) is int for word in (*words, seed["pool_size"]))
        and sum(max(word.bit_length(), 32) for word in words) <= _MAX_SEED_BITS
        and seed["pool_size"] <= _MAX_POOL
    )


def _seed_data(sequence: SeedSequence) -> Any:
    seed = _plain(sequence.state)
    if not _is_modest(seed):
        raise EncodeError("its seed is too large or is not made of ints; send its state instead")
    return seed


def _seed(seed: Any) -> SeedSequence:
    exactly(list, exactly(dict, seed)["spawn_key"])
    check(_is_modest(seed), "its seed is too large")
    return SeedSequence(**seed)


def _check_state(state: Any) -> Any:
    """numpy trusts these positions, and would read outside its arrays."""
    inner = exactly(dict, exactly(dict, state)["state"])
    check(0 <= exactly(int, inner.get("pos", 0)) <= 624, "its position is out of range")
    check(0 <= exactly(int, state.get("buffer_pos", 0)) <= 4, "its position is out of range")
    for words in (*inner.values(), state.get("buffer", 0)):
        if type(words) is not int:
            list_of(int, words)
    return state


def _bit_generator(cls: Any) -> Simple:
    def recompose(data: Any) -> Any:
        state, seed = exactly(list, data)
        generator = cls(0 if seed is None else exactly(SeedSequence, seed))
        generator.state = _check_state(state)
        return generator

    return Simple(
        cls,
        f"numpy.random.{cls.__name__}",
        lambda g: [_plain(g.state), g.seed_seq],
        recompose,
        identity=True,
    )


def _generator(bits: Any) -> np.random.Generator:
    check(type(bits) in _BIT_GENERATORS, "it has no bit generator")
    return np.random.Generator(bits)


def _random_state(state: Any) -> np.random.RandomState:
    bits = {cls.__name__: cls for cls in _BIT_GENERATORS}[_check_state(state)["bit_generator"]]
    generator = np.random.RandomState(bits(0))
    generator.set_state(state)
    return generator


DECOMPOSERS = [
    Simple(SeedSequence, "numpy.random.SeedSequence", _seed_data, _seed, identity=True),
    *map(_bit_generator, _BIT_GENERATORS),
    Simple(
        np.random.Generator,
        "numpy.random.Generator",
        lambda g: g.bit_generator,
        _generator,
        identity=True,
    ),
    Simple(
        np.random.RandomState,
        "numpy.random.RandomState",
        lambda generator: _plain(generator.get_state(legacy=False)),
        _random_state,
        identity=True,
    ),
]
