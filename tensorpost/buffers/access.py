"""The two ends of a transfer: a `ByteReader` gives bytes, and a `ByteWriter` takes them."""

from __future__ import annotations

from typing import Any

from tensorpost.buffers.cursor import copy_to
from tensorpost.buffers.memory import Bytes, copy_into


class ByteReader:
    """A run of bytes in a body. One that has `most_at_once` is streamed in pieces of that size."""

    __slots__ = ("size",)
    size: int

    def view(self, offset: int, n: int) -> Bytes:
        """Return exactly these bytes, uncopied where that is possible.

        The result keeps them alive.
        """
        raise NotImplementedError

    def copy_all(self, address: int) -> None:
        """Copy all of its bytes to this address. It holds the GIL, so it is for small parts."""
        copy_to(address, self.view(0, self.size), 0, self.size)


class MemoryReader(ByteReader):
    __slots__ = ("data",)

    def __init__(self, data: Bytes) -> None:
        self.data = memoryview(data)
        self.size = len(data)

    def view(self, offset: int, n: int) -> Bytes:
        return self.data[offset : offset + n]


class ByteWriter:
    """Where the bytes of `value` go. `memory` is None if they cannot be written in place."""

    __slots__ = ("memory", "value")

    def __init__(self, value: Any, memory: memoryview | None) -> None:
        self.value = value
        self.memory = memory

    def write(self, offset: int, data: Bytes) -> None:
        assert self.memory is not None
        copy_into(self.memory, offset, data)

    def takes_any_bytes(self) -> bool:
        """Return False if it must be given whole elements."""
        return self.memory is not None

    def finish(self) -> None:
        """Make every write visible to the caller."""
