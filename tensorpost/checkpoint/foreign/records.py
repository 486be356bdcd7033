"""What a pickle asked for, as inert data, and the means to read that data without trusting it.

A record is made of plain scalars, bytes, lists and tuples, of `Extent`s for long runs of bytes,
and of the classes here. Dicts and sets are `Call`s too, so that no key is hashed while the file
is read. Like the value that it stands for, a record may share parts and have cycles.

A forged record can have anything in any place. So the functions here check a part's type before
they use it, and raise `ValueError` if it is wrong. They also charge the work to the file's
budget, because naming a large part again costs the file only two bytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tensorpost.checkpoint.foreign.files import Extent, MemoryFile, whole
from tensorpost.wire import budget
from tensorpost.wire.specs import Shape, is_shape

T = TypeVar("T")


def spend(objects: int) -> None:
    """Charge the handling of this many objects to the budget."""
    budget.spend(objects * budget.OBJECT_COST)


@dataclass(frozen=True, slots=True, eq=False)
class Name:
    """A class, a function or a constant that the pickle would import.

    Attributes:
        text: Its module and its qualified name, as Python 3 spells them.
        key: The same without the private modules that a library has moved it between.
    """

    text: str
    key: str


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """An object that the pickle would make, and all that it would then do to it.

    Attributes:
        key: The key of `function`, if that is a `Name`.
        is_new: Whether `function` is a class whose `__new__` would be called, and not itself.
        copies_base: Whether it would be a copy of its one argument, a value of its built-in base.
        items: What would be appended or added.
        pairs: What would be set, as keys and values in turn.
    """

    key: str | None
    arguments: tuple[object, ...]
    state: object = None
    function: object = None
    is_new: bool = False
    copies_base: bool = False
    keywords: object = None
    items: list[object] = field(default_factory=list)
    pairs: list[object] = field(default_factory=list)

    # The unpickler's own opcodes call these, as they would on a list, a set or a dict.
    def append(self, item: object) -> None:
        self.items.append(item)

    add = append

    def extend(self, items: Iterable[object]) -> None:
        self.items += items

    def __setitem__(self, key: object, value: object) -> None:
        self.pairs += key, value


@dataclass(slots=True, eq=False)
class Storage:
    """The memory of one or more tensors. A legacy file says where it is only after the pickle."""

    dtype: str
    size: int
    extent: Extent | None = None


@dataclass(slots=True, eq=False)
class MutableExtent:
    """A long `bytearray` that has not been read."""

    extent: Extent


def dict_of(pairs: Iterable[object]) -> Call:
    """The record of a plain dict, from its keys and values in turn."""
    return Call("builtins.dict", (), pairs=list(pairs))


def exactly(cls: type[T], part: object) -> T:
    if type(part) is not cls:
        raise ValueError(f"a part of it is no {cls.__name__}")
    return part


def text(part: object) -> str:
    budget.spend(len(exactly(str, part)))
    return exactly(str, part)


def sequence(part: object) -> Sequence[object]:
    if type(part) is not list and type(part) is not tuple:
        raise ValueError("a part of it is no list or tuple")
    spend(len(part))
    return part


def integers(part: object) -> list[int]:
    return [exactly(int, item) for item in sequence(part)]


def shape_of(part: object) -> Shape:
    """A tuple of sizes, or a `torch.Size`."""
    if type(part) is Call and part.key == "torch.Size":
        (part,) = part.arguments
    if not is_shape(sizes := sequence(part)):
        raise ValueError("its shape is impossible")
    return tuple(integers(sizes))


def pairs_of(part: object) -> list[object]:
    """A dict's keys and values in turn. Python 2 passed an OrderedDict's to its constructor."""
    call = exactly(Call, part)
    if call.key not in ("builtins.dict", "collections.OrderedDict"):
        raise ValueError("a part of it is no dict")
    given = [sequence(pair) for pairs in call.arguments for pair in sequence(pairs)]
    return [*(half for key, value in given for half in (key, value)), *sequence(call.pairs)]


def fields(part: object) -> dict[str, object]:
    """A dict whose keys are text, such as an object's attributes. None counts as an empty one."""
    pairs = [] if part is None else pairs_of(part)
    return {exactly(str, key): value for key, value in zip(pairs[::2], pairs[1::2], strict=True)}


def extent_of(part: object) -> Extent:
    """A run of bytes, in any of the ways in which the protocols spell one."""
    match part:
        case Extent():
            return part
        case MutableExtent():
            return part.extent
        case Call("builtins.bytes" | "builtins.bytearray", ()):
            return extent_of(b"")
        case Call("builtins.bytearray" | "pyarrow.py_buffer", (data,)):
            return extent_of(data)
        case Call("_codecs.encode" | "builtins.bytearray", (str(data), "latin1" | "latin-1")):
            return extent_of(text(data).encode("latin-1"))
        case str():  # Python 2 had one type for bytes and text, and these happened to be UTF-8
            return extent_of(text(part).encode())
        case bytes() | bytearray():
            return whole(MemoryFile(bytes(part)))
    raise ValueError("a part of it is no run of bytes")


def content(part: object) -> bytes:
    """A run of bytes, read into memory."""
    extent = extent_of(part)
    budget.spend(extent.size)
    return extent.content()
