"""torch's small values: sizes, dtypes, devices, layouts and random generators."""

from __future__ import annotations

from typing import Any

import torch

from tensorpost.codecs.simple import Simple, check, exactly, list_of
from tensorpost.errors import EncodeError


def _constant(cls: type) -> Simple:
    known = {str(v).removeprefix("torch."): v for v in vars(torch).values() if type(v) is cls}

    def recompose(name: Any) -> Any:
        check(exactly(str, name) in known, "this torch does not have it; upgrade torch")
        return known[name]

    return Simple(cls, f"torch.{cls.__name__}", lambda v: str(v).removeprefix("torch."), recompose)


def _generator_state(generator: torch.Generator) -> bytes:
    if generator.device.type != "cpu":  # pragma: no cover - needs a GPU
        raise EncodeError("only a CPU generator can travel; send generator.get_state()")
    return bytes(generator.get_state().tolist())


def _generator(state: Any) -> torch.Generator:
    generator = torch.Generator()
    check(len(exactly(bytes, state)) == len(generator.get_state()), "its state has another size")
    left, position = int.from_bytes(state[8:12], "little"), int.from_bytes(state[16:24], "little")
    # torch checks each of these alone, and together they could lead it past its 624 words.
    check(left + position <= 625, "its position is out of range")
    return generator.set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))


DECOMPOSERS = [
    Simple(torch.Size, "torch.Size", list, lambda data: torch.Size(list_of(int, data))),
    Simple(torch.device, "torch.device", str, lambda data: torch.device(exactly(str, data))),
    Simple(torch.Generator, "torch.Generator", _generator_state, _generator, identity=True),
    *map(_constant, (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)),
]
