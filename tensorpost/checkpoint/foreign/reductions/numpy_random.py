"""numpy's pickled random generators."""

from __future__ import annotations

from tensorpost.checkpoint.foreign.nodes import Reduction, typed
from tensorpost.checkpoint.foreign.records import Call, exactly, fields, sequence, text
from tensorpost.checkpoint.foreign.reductions.numpy_arrays import number, read_array

_BIT_GENERATORS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"


def _plain(part: object) -> object:
    """A generator's state, with lists in place of its arrays."""
    match part:
        case Call("builtins.dict"):
            return {key: _plain(value) for key, value in fields(part).items()}
        case Call("numpy._reconstruct" | "numpy._frombuffer"):
            return read_array(part).tolist()
        case list() | tuple():
            return [_plain(item) for item in sequence(part)]
    return number(part)


def _bits(state: object, seed: object) -> object:
    name = text(fields(state)["bit_generator"])
    if name not in _BIT_GENERATORS:
        raise ValueError("its bit generator is not one of numpy's")
    return typed(f"numpy.random.{name}", [_plain(state), seed])


def _bit_generator(call: Call) -> object:
    """numpy 2 keeps the seed sequence beside the state."""
    return _bits(*sequence(call.state)) if type(call.state) is tuple else _bits(call.state, None)


def _generator(call: Call) -> object:
    bits = exactly(Call, call.arguments[0]) if call.state is None else _bits(call.state, None)
    return typed("numpy.random.Generator", bits)


def _random_state(call: Call) -> object:
    if type(call.state) is not tuple:
        return typed("numpy.random.RandomState", _plain(call.state))
    name, key, position, has_gauss, gauss = sequence(call.state)  # before numpy 1.17
    state = {"key": _plain(key), "pos": position}
    parts = {"bit_generator": name, "state": state, "has_gauss": has_gauss, "gauss": gauss}
    return typed("numpy.random.RandomState", parts)


def _seed_sequence(call: Call) -> object:
    entropy, spawned, _, pool_size, spawn_key = sequence(call.state)
    seed = {"entropy": _plain(entropy), "spawn_key": _plain(spawn_key), "pool_size": pool_size}
    return typed("numpy.random.SeedSequence", {**seed, "n_children_spawned": spawned})


REDUCTIONS: dict[str, Reduction] = {
    "numpy.__bit_generator_ctor": _bit_generator,
    "numpy.__generator_ctor": _generator,
    "numpy.__randomstate_ctor": _random_state,
    "numpy.__RandomState_ctor": _random_state,
    "numpy.SeedSequence": _seed_sequence,
}
