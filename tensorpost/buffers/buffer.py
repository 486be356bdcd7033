"""`Buffer`: large data that is not an array."""

from __future__ import annotations

import os
from collections.abc import Callable

from tensorpost.buffers.memory import Bytes
from tensorpost.errors import EncodeError


class Buffer:
    """A `size` and a repeatable `read(offset, n)`, which any thread may call.

    Pass both to the constructor, or subclass and define them.
    """

    size: int

    def __init__(self, size: int | None = None, read: Callable[[int, int], Bytes] | None = None):
        if size is not None:
            self.size = size
        self.__read = read

    def read(self, offset: int, n: int) -> Bytes:
        """Return the `n` bytes from `offset` on."""
        if self.__read is None:
            raise NotImplementedError("pass read= to Buffer, or override read(offset, n)")
        return self.__read(offset, n)

    def __bytes__(self) -> bytes:
        return bytes(self.read(0, self.size))

    @staticmethod
    def from_file(path: str | os.PathLike[str]) -> Buffer:
        """Return a file's content, read when it is asked for."""
        path = os.path.abspath(path)

        def read(offset: int, n: int) -> bytes:
            with open(path, "rb") as file:
                file.seek(offset)
                return file.read(n)

        if not os.path.isfile(path):
            raise EncodeError(f"Buffer.from_file needs a regular file, and {path!r} is none")
        return Buffer(os.path.getsize(path), read)


def buffer_of(data: bytes) -> Buffer:
    return Buffer(len(data), lambda offset, n: data[offset : offset + n])
