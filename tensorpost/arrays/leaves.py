"""A leaf: a value whose bytes go in a body, not in the tree."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from tensorpost.buffers.access import ByteReader, ByteWriter
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.memory import Bytes, flat_view
from tensorpost.errors import EncodeError, show_error, show_type
from tensorpost.wire.boxes import Box
from tensorpost.wire.specs import ArraySpec, Order, make_spec, remember

_ANY_START = 1
_specs: dict[tuple[str, int], ArraySpec] = {}  # of runs of bytes

Extent = tuple[Hashable, int, tuple[int, ...]]  # an address space, an address, strides in bytes


class Leaf(ByteReader):
    """A value that gets an entry in the table. Leaves with the same `key` are tied."""

    __slots__ = ("flags", "key", "spec", "value")
    spec: ArraySpec
    key: Hashable
    flags: int
    value: Any

    def extent(self) -> Extent | None:
        """Where the array lies, if it may be a view of another array, or the parent of one."""
        return None

    def owns_memory(self) -> bool:
        """Whether it is known to be no view of any other array."""
        return False

    def start(self) -> int:
        """The address of the first element that `extent` gives, negated unless the array is dense.

        It is a quick way to rule out views. A leaf that has no extent gives 0. One that does not
        know its address gives 1, which rules nothing out.
        """
        extent = self.extent()
        return 0 if extent is None else _ANY_START

    def address(self) -> int:
        """Where new bytes can simply be copied to, or 0 if the array needs its `writer`.

        Whoever writes there must also call the backend's `_written`, and does so first, so that a
        read which fails halfway counts too.
        """
        return 0

    def attributes(self) -> dict[str, object] | None:
        """The attributes that were set on the array, and that travel with it."""
        return None

    def in_order(self, order: Order) -> ByteReader:
        """The same array, with its axes taken in another order than its spec's."""
        return self

    def box(self, box: Box) -> Leaf:
        """A view of a part of the array."""
        raise NotImplementedError

    def writer(self, order: Order) -> ByteWriter:
        """The place for new bytes of the array, which come with their axes in this order."""
        raise NotImplementedError

    def why_unfillable(self) -> str | None:
        raise NotImplementedError

    def footprint(self) -> tuple[str, Any]:
        """The array's device, and a numpy array over the addresses that it takes there."""
        raise NotImplementedError


class UnreadableError(EncodeError):
    """A leaf failed to give its bytes. The encoder adds its path."""

    def __init__(self, leaf: Leaf, text: str) -> None:
        super().__init__(text)
        self.leaf = leaf

    def __reduce__(self) -> Any:
        return EncodeError, self.args


class BytesLeaf(Leaf):
    """A run of bytes."""

    __slots__ = ()

    def __init__(self, value: bytes | bytearray | Buffer) -> None:
        if type(value) is bytes or type(value) is bytearray:
            kind, size = "bytes" if type(value) is bytes else "bytearray", len(value)
        else:
            kind, size = "buffer", getattr(value, "size", -1)
            if type(size) is not int or not 0 <= size < 2**63:
                raise EncodeError("a Buffer's size must be an int of at least 0")
        key = kind, size
        self.spec = _specs.get(key) or remember(_specs, key, make_spec(kind, "uint8", (size,)))
        self.size = size
        self.key = None
        self.flags = 0
        self.value = value

    def owns_memory(self) -> bool:
        return True

    def view(self, offset: int, n: int) -> Bytes:
        value = self.value
        if type(value) is bytes and n == self.size:
            return value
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
