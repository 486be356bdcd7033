"""What a record is translated into: nodes of our tree, whose parts may still be records."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from tensorpost.checkpoint.foreign.files import LONG_RUN, Extent
from tensorpost.checkpoint.foreign.records import Call, content
from tensorpost.wire.dtypes import WireDtype
from tensorpost.wire.specs import Shape

Reduction = Callable[[Call], object]

REQUIRES_GRAD, PARAMETER, FROZEN_PARAMETER = 1, 2, 3  # a tensor's flags in the format
UNREADABLE = "tensorpost.unreadable"  # the type of a node whose data says why it was not translated


@dataclass(slots=True, eq=False)
class Typed:
    """A value of a built-in or a registered type. With version 0, a class or function itself."""

    name: str
    children: list[object]
    arguments: list[object] = field(default_factory=list)
    version: int = 1


@dataclass(slots=True, eq=False)
class Pairs:
    """A dict, as its keys and values in turn."""

    halves: list[object]


@dataclass(slots=True, eq=False)
class Members:
    """A set or a frozen set."""

    items: list[object]
    is_frozen: bool


@dataclass(frozen=True, slots=True, eq=False)
class FileArray:
    """An array whose elements lie in `storage`, from `offset` on. Strides are in bytes.

    Arrays with the same `owner` share their memory.
    """

    kind: str
    dtype: WireDtype
    shape: Shape
    strides: Shape
    storage: Extent
    offset: int = 0
    owner: object = None
    flags: int = 0
    attributes: dict[str, object] | None = None
    is_conjugated: bool = False
    is_negated: bool = False


def typed(name: str, data: object) -> Typed:
    return Typed(name, [data])


def container(name: str, items: object, extra: object) -> Typed:
    return Typed(name, [items, extra])


def run_of(extent: Extent, kind: str) -> object:
    """`bytes` or a `bytearray`. A long one stays in the file."""
    if extent.size >= LONG_RUN:
        return FileArray(kind, "uint8", (extent.size,), (1,), extent)
    return content(extent) if kind == "bytes" else bytearray(content(extent))
