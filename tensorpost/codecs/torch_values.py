"""torch's small values: sizes, dtypes, devices, layouts and random generators."""

from __future__ import annotations

from typing import TypeVar

import torch

from tensorpost.codecs.codec import Codec, check
from tensorpost.errors import EncodeError
from tensorpost.registry.shapes import ListOf

T = TypeVar("T")

_STATE_SIZE = len(torch.Generator().get_state())


def _constants(cls: type[T]) -> Codec[T]:
    def name_of(value: T) -> str:
        return str(value).removeprefix("torch.")

    known = {name_of(value): value for value in vars(torch).values() if type(value) is cls}

    def recompose(name: str) -> T:
        check(name in known, "this torch does not have it; upgrade torch")
        return known[name]

    return Codec("torch", cls, str, name_of, recompose)


def _generator_state(generator: torch.Generator) -> bytes:
    if generator.device.type != "cpu":  # pragma: no cover - needs a GPU
        raise EncodeError("only a CPU generator can travel; send generator.get_state()")
    return generator.get_state().numpy().tobytes()


def _generator(state: bytes) -> torch.Generator:
    check(len(state) == _STATE_SIZE, "its state has another size")
    left, position = int.from_bytes(state[8:12], "little"), int.from_bytes(state[16:24], "little")
    # torch checks each of these alone, and together they could lead it past its 624 words.
    check(left + position <= 625, "its position is out of range")
    return torch.Generator().set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


DECOMPOSERS = [
    # A size keeps the integers that it was made of, which may be numpy's.
    Codec("torch", torch.Size, ListOf(int), lambda size: [*map(int, size)], torch.Size),
    Codec("torch", torch.device, str, str, torch.device),
    Codec("torch", torch.Generator, bytes, _generator_state, _generator),
    *map(_constants, (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)),
]
