"""numpy's pickled dtypes.

numpy's own `__setstate__` trusts its offsets and flags. Here the state becomes the format's
description of a dtype, and the dtype is built from that with the format's checks.
"""

from __future__ import annotations

import re

import numpy as np

from tensorpost.checkpoint.foreign.records import (
    Call,
    Name,
    content,
    exactly,
    fields,
    sequence,
    shape_of,
    spend,
    text,
)
from tensorpost.wire.dtypes import Dtype, WireDtype, describe, to_numpy

STRINGS = "numpy._convert_to_stringdtype_kwargs"

_CODE = re.compile(r"[biufcSUVMmO]\d{1,9}")
_ALIGNED = 0x80  # a flag in a dtype's state


def dtype_of(part: object) -> Dtype:
    """The dtype that a record stands for. Variable-width strings count as objects."""
    return to_numpy("object" if exactly(Call, part).key == STRINGS else description(part))


def description(part: object) -> WireDtype:
    """A dtype as the format spells it. It has not been checked yet."""
    spend(1)
    match part:
        case Call("numpy.dtype", (code, *_), (_, str(order), subarray, names, members, *rest)):
            pass
        case _:
            raise ValueError("its dtype is of a kind that is not known")
    metadata = rest[3] if len(rest) > 3 else None
    if type(code) is Name and code.key.startswith("ml_dtypes."):
        name = code.key.removeprefix("ml_dtypes.")
        return ("swapped", name) if order == ">" else name
    if subarray is not None:
        base, shape = sequence(subarray)
        return "subarray", description(base), shape_of(shape)
    if names is not None:
        size, flags = exactly(int, rest[0]), exactly(int, rest[2])
        is_record = type(code) is Name and code.key == "numpy.record"
        return "record", _fields(names, fields(members)), size, bool(flags & _ALIGNED), is_record
    if not _CODE.fullmatch(text(code)) or order not in ("<", ">", "|", "="):
        raise ValueError("its dtype is of a kind that is not known")
    code = text(code)
    if code[0] in "Mm":
        metadata, units = sequence(metadata)
        unit, count = content(sequence(units)[0]).decode(), exactly(int, sequence(units)[1])
        code += "" if unit == "generic" else f"[{count}{unit}]"
    if fields(metadata):
        raise ValueError("its dtype has metadata")
    return "object" if code[0] == "O" else describe(np.dtype(order + code))


def _fields(names: object, members: dict[str, object]) -> tuple[object, ...]:
    found = []
    for name in map(text, sequence(names)):
        dtype, offset, *title = sequence(members[name])
        found.append(
            (name, description(dtype), exactly(int, offset), text(*title) if title else None)
        )
    return tuple(found)
