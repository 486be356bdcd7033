"""The two ends of a transfer: a `Part` gives bytes, and a `Window` takes them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from tensorpost.errors import EncodeError, show_error, show_type
from tensorpost.wire.buffers import Buffer
from tensorpost.wire.forms import Form, Order, make_form
from tensorpost.wire.memory import Bytes, copy_into, flat_view


class Part:
    """A run of bytes in a body."""

    __slots__ = ("size",)
    size: int

    def view(self, offset: int, n: int) -> Bytes:
        """Exactly these bytes, uncopied where that is possible. The result keeps them alive."""
        raise NotImplementedError


class MemoryPart(Part):
    __slots__ = ("data",)

    def __init__(self, data: Bytes) -> None:
        self.data = memoryview(data)
        self.size = len(data)

    def view(self, offset: int, n: int) -> Bytes:
        return self.data[offset : offset + n]


class Leaf(Part):
    """A value that gets an entry in the table. Leaves with the same `key` are tied."""

    __slots__ = ("form", "key", "role", "value")
    form: Form
    key: Hashable
    role: int
    value: Any

    def in_order(self, order: Order) -> Part:
        """The same array, with its axes taken in another order than its form's."""
        return self


class UnreadableError(EncodeError):
    def __init__(self, leaf: Leaf, text: str) -> None:
        super().__init__(text)
        self.leaf = leaf

    def __reduce__(self) -> Any:
        return EncodeError, self.args


class BytesLeaf(Leaf):
    __slots__ = ()

    def __init__(self, value: bytes | bytearray | Buffer, role: int) -> None:
        if isinstance(value, Buffer):
            kind, size = "buffer", getattr(value, "size", None)
            if type(size) is not int or not 0 <= size < 2**63:
                raise EncodeError("a Buffer's size must be an int of at least 0")
        else:
            kind, size = type(value).__name__, len(value)
        self.form = make_form(kind, "uint8", (size,))
        self.size = size
        self.key = None
        self.role = role
        self.value = value

    def view(self, offset: int, n: int) -> Bytes:
        value = self.value
        try:
            if isinstance(value, Buffer):
                data = flat_view(value.read(offset, n))
            else:
                data = memoryview(value)[offset : offset + n]
        except Exception as error:
            raise UnreadableError(
                self, f"{show_type(type(value))}.read({offset}, {n}) raised {show_error(error)}"
            ) from error
        if len(data) != n:
            raise UnreadableError(
                self,
                f"a {show_type(type(value))} gave {len(data)} bytes when asked for {n}; "
                "it must not change while it is being sent",
            )
        return data


class Window:
    """Where the bytes of `value` go. `memory` is None if they cannot be written in place."""

    __slots__ = ("memory", "value")

    def __init__(self, value: Any, memory: memoryview | None) -> None:
        self.value = value
        self.memory = memory

    def write(self, offset: int, data: Bytes) -> None:
        """Without `memory`, this takes whole elements only."""
        assert self.memory is not None
        copy_into(self.memory, offset, data)

    def finish(self) -> None:
        """Make every write visible to the caller."""
