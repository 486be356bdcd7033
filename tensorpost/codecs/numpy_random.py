"""numpy's random generators. Their state travels as ints, which `arrays=` leaves alone."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.random import MT19937, PCG64, PCG64DXSM, SFC64, BitGenerator, Philox, SeedSequence

from tensorpost.codecs.codec import Codec, check
from tensorpost.registry.shapes import BigInt, Choice, Int, ListOf, OneOf
from tensorpost.wire.budget import OBJECT_COST, spend

_MAX_SEED_BITS = 1 << 15
_SEED_WORD = BigInt(_MAX_SEED_BITS)
_SEED = {
    "entropy": OneOf(_SEED_WORD, ListOf(_SEED_WORD)),
    "spawn_key": ListOf(_SEED_WORD),
    "pool_size": Int(4, 256),
    "n_children_spawned": int,
}

_HALF_WORD = {"has_uint32": int, "uinteger": int}
_PCG = {"state": {"state": BigInt(128), "inc": BigInt(128)}, **_HALF_WORD}
# numpy trusts `pos` and `buffer_pos`, and would read outside its arrays.
_STATES: dict[type[BitGenerator], dict[str, object]] = {
    MT19937: {"state": {"key": ListOf(int, 624), "pos": Int(0, 624)}},
    PCG64: _PCG,
    PCG64DXSM: _PCG,
    Philox: {
        "state": {"counter": [int] * 4, "key": [int] * 2},
        "buffer": [int] * 4,
        "buffer_pos": Int(0, 4),
        **_HALF_WORD,
    },
    SFC64: {"state": {"state": [int] * 4}, **_HALF_WORD},
}
_BY_NAME = {cls.__name__: cls for cls in _STATES}
_NO_SEED = 0


def _plain(state: object) -> object:
    if isinstance(state, dict):
        return {key: _plain(item) for key, item in state.items()}
    if isinstance(state, (list, tuple, range)):
        return [_plain(item) for item in state]
    return state.tolist() if isinstance(state, (np.ndarray, np.generic)) else state


def _check_seed(entropy: int | list[int], spawn_key: list[int], pool_size: int, **_: int) -> None:
    words = [*(entropy if isinstance(entropy, list) else [entropy]), *spawn_key]
    bits = sum(max(word.bit_length(), 32) for word in words)
    check(bits <= _MAX_SEED_BITS, f"it has more than {_MAX_SEED_BITS:,} bits")
    # Each word of the seed and of the pool is mixed into each word of the pool.
    spend((bits // 32 + pool_size) * (OBJECT_COST + 16 * pool_size))


def _state_shape(cls: type[BitGenerator]) -> dict[str, object]:
    return {"bit_generator": Choice(cls.__name__), **_STATES[cls]}


def _bit_generator(cls: type[BitGenerator]) -> Codec[BitGenerator]:
    def recompose(state: dict[str, object], seed: SeedSequence | None) -> BitGenerator:
        generator = cls(_NO_SEED if seed is None else seed)
        generator.state = state
        return generator

    return Codec(
        "numpy.random",
        cls,
        [_state_shape(cls), OneOf(SeedSequence, None)],
        lambda generator: [_plain(generator.state), generator.seed_seq],
        recompose,
        advice="send its .state",
    )


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_BY_NAME[state["bit_generator"]](_NO_SEED))
    generator.set_state(state)
    return generator


DECOMPOSERS = [
    Codec(
        "numpy.random",
        SeedSequence,
        _SEED,
        lambda sequence: _plain(sequence.state),
        SeedSequence,
        check=_check_seed,
        advice="its seed is too large or is not made of ints, so send its .state",
    ),
    *map(_bit_generator, _STATES),
    Codec(
        "numpy.random",
        np.random.Generator,
        OneOf(*_STATES),
        lambda generator: generator.bit_generator,
        np.random.Generator,
        advice="send its bit_generator.state",
    ),
    Codec(
        "numpy.random",
        np.random.RandomState,
        OneOf(*({**_state_shape(cls), "has_gauss": int, "gauss": float} for cls in _STATES)),
        lambda generator: _plain(generator.get_state(legacy=False)),
        _random_state,
        advice="send its get_state(legacy=False)",
    ),
]
