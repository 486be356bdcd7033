"""`UUID`, as its 16 bytes."""

from __future__ import annotations

from uuid import UUID, SafeUUID

from tensorpost.codecs.codec import Codec, check
from tensorpost.registry.shapes import OneOf
from tensorpost.wire.columns import Column, all_are, new_instances, rows_of, set_attribute_column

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


class _UuidCodec(Codec[UUID]):
    """A run of UUIDs whose safety is unknown, as is usual, is filled a field at a time."""

    def _recompose_many(self, columns: list[Column]) -> list[UUID] | None:
        rows = rows_of(columns[0])
        if not all_are(rows, bytes) or set(map(len, rows)) != {16}:
            return None
        values: list[UUID] = new_instances(UUID, len(rows))
        set_attribute_column(values, "int", [_from_bytes(row, "big") for row in rows])
        set_attribute_column(values, "is_safe", [_UNKNOWN] * len(rows))
        return values


DECOMPOSERS = [_UuidCodec("uuid", UUID, OneOf(bytes, [bytes, bool]), _decompose, _recompose)]
