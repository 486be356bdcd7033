"""Byte cursors and raw copies, which know nothing of the format.

This is the one file that exists twice: the compiled build uses `cursor.pyx` in its place. Every
read is checked against the end of the data, so the parsers built on it cannot overrun.
"""

from __future__ import annotations

import ctypes
import struct
from typing import Any

from tensorpost.buffers.memory import ADDRESS_SPACE, Bytes

COMPILED = False

_DOUBLE, _SINGLE = struct.Struct(">d"), struct.Struct(">f")


class Output:
    """A growing run of bytes."""

    __slots__ = ("_data",)
    _data: bytearray

    def __new__(cls, *arguments: Any) -> Output:
        output = super().__new__(cls)
        output._data = bytearray()
        return output

    def tell(self) -> int:
        return len(self._data)

    def put_byte(self, byte: int) -> None:
        self._data.append(byte)

    def put_big(self, number: int, size: int) -> None:
        """The low `size` bytes of a number, the highest first."""
        self._data += (number & ((1 << 8 * size) - 1)).to_bytes(size, "big")

    def put_little(self, number: int, size: int) -> None:
        self._data += number.to_bytes(size, "little")

    def put_double(self, number: float) -> None:
        self._data += _DOUBLE.pack(number)

    def put_bytes(self, data: bytes) -> None:
        self._data += data

    def text_size(self, text: str) -> int:
        """How many bytes `put_text` writes."""
        return len(text if text.isascii() else text.encode("utf-8", "surrogatepass"))

    def put_text(self, text: str) -> None:
        self._data += text.encode("utf-8", "surrogatepass")

    def since(self, start: int) -> bytes:
        return bytes(self._data[start:])

    def truncate(self, size: int) -> None:
        del self._data[size:]


class Input:
    """A position in some bytes. Reading past their end raises IndexError."""

    __slots__ = ("_data", "position")

    def start(self, data: Bytes) -> None:
        self._data = bytes(data)
        self.position = 0

    def remaining(self) -> int:
        return len(self._data) - self.position

    def peek(self) -> int:
        return self._data[self.position]

    def take_byte(self) -> int:
        self.position += 1
        return self._data[self.position - 1]

    def take_bytes(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > len(self._data):
            raise IndexError
        return self._data[start : self.position]

    def take_unsigned(self, size: int) -> int:
        return int.from_bytes(self.take_bytes(size), "big")

    def take_signed(self, size: int) -> int:
        return int.from_bytes(self.take_bytes(size), "big", signed=True)

    def take_little(self, size: int) -> int:
        return int.from_bytes(self.take_bytes(size), "little")

    def take_float(self, size: int) -> float:
        number: float = (_DOUBLE if size == 8 else _SINGLE).unpack(self.take_bytes(size))[0]
        return number

    def take_text(self, size: int) -> str:
        return self.take_bytes(size).decode("utf-8", "surrogatepass")

    def take_key(self, size: int) -> str:
        """Text that is likely to come again, and so is worth a cache."""
        return self.take_text(size)


def array_address(array: Any) -> int:
    """Where a numpy array's first element lies."""
    try:  # three times as fast as the general way
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except (TypeError, ValueError, BufferError):
        address: int = array.ctypes.data
        return address


def bytes_at(address: int, size: int) -> bytes:
    return ADDRESS_SPACE[address : address + size].tobytes()


def copy_to(address: int, data: memoryview, start: int, size: int) -> None:
    ADDRESS_SPACE[address : address + size] = data[start : start + size]
