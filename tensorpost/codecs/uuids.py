"""`UUID`, as its 16 bytes."""

from __future__ import annotations

from uuid import UUID, SafeUUID

from tensorpost.codecs.codec import Codec, check
from tensorpost.registry.shapes import OneOf

_UNKNOWN = SafeUUID.unknown
_new, _set, _from_bytes = object.__new__, object.__setattr__, int.from_bytes


def _decompose(value: UUID) -> object:
    data = value.int.to_bytes(16, "big")
    return data if value.is_safe is _UNKNOWN else [data, value.is_safe is SafeUUID.safe]


def _recompose(data: bytes | tuple[bytes, bool]) -> UUID:
    safety = _UNKNOWN
    if not isinstance(data, bytes):
        data, safety = data[0], SafeUUID.safe if data[1] else SafeUUID.unsafe
    check(len(data) == 16, "it has the wrong size")
    value = _new(UUID)  # the constructor takes three times as long to sort out its arguments
    _set(value, "int", _from_bytes(data, "big"))
    _set(value, "is_safe", safety)
    return value


DECOMPOSERS = [Codec("uuid", UUID, OneOf(bytes, [bytes, bool]), _decompose, _recompose)]
