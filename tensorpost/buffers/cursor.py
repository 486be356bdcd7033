"""Byte cursors, packed numbers, a memo of objects and raw copies. None of it knows the format.

This is the one file that exists twice: the compiled build uses `cursor.pyx` in its place. Every
read is checked against the end of the data, so the parsers built on it cannot overrun.
"""

from __future__ import annotations

import ctypes
import struct
from array import array as typed_array
from datetime import datetime
from typing import Any

from tensorpost.buffers.memory import ADDRESS_SPACE, Bytes, address_of, unfilled

COMPILED = False

_DOUBLE, _SINGLE = struct.Struct(">d"), struct.Struct(">f")
_RANGES = {  # by the `struct` code of each integer type, the narrowest first
    "B": range(1 << 8),
    "H": range(1 << 16),
    "I": range(1 << 32),
    "b": range(-1 << 7, 1 << 7),
    "h": range(-1 << 15, 1 << 15),
    "i": range(-1 << 31, 1 << 31),
    "q": range(-1 << 63, 1 << 63),
}


class Output:
    """A growing run of bytes."""

    __slots__ = ("_data",)
    _data: bytearray

    def __new__(cls, *arguments: object) -> Output:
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

    def finish(self) -> bytes:
        """All that has been written, after which the output is empty."""
        written, self._data = bytes(self._data), bytearray()
        return written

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

    def take_numbers(self, code: int, size: int) -> list[int] | list[float]:
        """The numbers in `size` bytes, given the code that `packed_numbers` put before them."""
        if chr(code) not in (*_RANGES, "d"):
            raise ValueError
        return typed_array(chr(code), self.take_bytes(size)).tolist()


class Memo:
    """Numbers objects by identity in the order of meeting, and keeps an integer mark for each.

    It keeps the objects alive, so that no new object can take the address of one that it knows.
    """

    __slots__ = ("_marks", "_numbers", "_values", "count")

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._values: list[object] = []
        self._marks: list[int] = []
        self.count = 0

    def meet(self, value: object, mark: int) -> int:
        """The number of a known object. A new one gets the next number, and -1 is returned."""
        number = self._numbers.setdefault(id(value), self.count)
        if number < self.count:
            return number
        self._values.append(value)
        self._marks.append(mark)
        self.count += 1
        return -1

    def meet_all(self, values: list[object], mark: int) -> bool:
        """Add all of these objects if each is new and occurs once, and else none of them."""
        numbers = {id(value): number for number, value in enumerate(values, self.count)}
        if len(numbers) < len(values) or not numbers.keys().isdisjoint(self._numbers.keys()):
            return False
        self._numbers.update(numbers)
        self._values += values
        self._marks += [mark] * len(values)
        self.count += len(values)
        return True

    def value(self, number: int) -> object:
        return self._values[number]

    def mark(self, number: int) -> int:
        return self._marks[number]

    def set_marks(self, start: int, stop: int, mark: int) -> None:
        self._marks[start:stop] = [mark] * (stop - start)


def fits_word(number: int) -> bool:
    """Whether an int fits in a signed word of 64 bits."""
    return -1 << 63 <= number < 1 << 63


def are_all(items: list[Any], cls: type) -> bool:
    """Whether every item has exactly this type."""
    return all(type(item) is cls for item in items)


def packed_numbers(numbers: list[Any]) -> bytes | None:
    """A `struct` code and the little-endian numbers, in the narrowest type that holds them all.

    None unless all are floats, or all are ints that fit in a word. The list must not be empty.
    """
    classes, code = set(map(type, numbers)), None
    if classes == {float}:
        code = "d"
    elif classes == {int}:
        least, most = min(numbers), max(numbers)
        code = next((c for c, held in _RANGES.items() if least in held and most in held), None)
    return None if code is None else code.encode() + typed_array(code, numbers).tobytes()


def _index_code(count: int) -> str:
    return "B" if count <= 1 << 8 else "H" if count <= 1 << 16 else "I"


def first_mentions(items: list[object], most: int) -> tuple[list[object], bytes] | None:
    """The distinct objects in order, and each item's index among them. None for over `most`.

    An index has the fewest of 1, 2 or 4 bytes that can tell that many objects apart.
    """
    distinct = dict(zip(map(id, items), items, strict=True))
    if len(distinct) > most:
        return None
    numbers = {key: number for number, key in enumerate(distinct)}
    indices = typed_array(_index_code(len(distinct)), map(numbers.__getitem__, map(id, items)))
    return list(distinct.values()), indices.tobytes()


def picked(choices: list[object], indices: bytes) -> list[object]:
    """The reverse of `first_mentions`. Raises ValueError or IndexError for wrong indices."""
    return list(map(choices.__getitem__, typed_array(_index_code(len(choices)), indices)))


def fields_by_position(rows: list[Any]) -> list[list[object]] | None:
    """For each position, the items of these lists or tuples. None unless they have one length."""
    if len(set(map(len, rows))) > 1:
        return None
    return list(map(list, zip(*rows, strict=True)))


def fields_by_key(rows: list[Any], keys: tuple[str, ...]) -> list[list[object]] | None:
    """For each key, the values of these dicts. None unless all have just those keys, in order."""
    for row in rows:
        if len(row) != len(keys) or not are_all(list(row), str) or tuple(row) != keys:
            return None
    return [[row[key] for row in rows] for key in keys]


def attribute_column(values: list[Any], name: str) -> list[Any]:
    """This attribute of each value."""
    return [getattr(value, name) for value in values]


def datetimes_of(fields: list[list[int]], zones: list[Any]) -> list[datetime]:
    """Datetimes from seven columns, which go from the years to the microseconds, and the zones."""
    return list(map(datetime, *fields, zones))


def pause_collector() -> bool:
    """Hold off the garbage collector for a loop that makes many objects and runs no Python code.

    The collector would go through them again and again. No other thread can run during such a
    loop, so none sees the change. Plain Python has no such loops, so there this does nothing.
    """
    return False


def resume_collector(paused: bool) -> None:
    """End the pause, given what `pause_collector` returned."""


set_attribute = object.__setattr__


def array_address(array: Any) -> int:
    """Where the first element of a numpy array, or of a bytes-like object, lies."""
    try:  # three times as fast as the general way
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except (TypeError, ValueError, BufferError):
        is_array = hasattr(array, "ctypes")
        address: int = array.ctypes.data if is_array else address_of(array)
        return address


def copy_memory(target: int, source: int, size: int) -> None:
    ADDRESS_SPACE[target : target + size] = ADDRESS_SPACE[source : source + size]


def new_bytes(size: int) -> tuple[bytes, int]:
    """A `bytes` object and its address, through which it must be filled before it is used."""
    value, _ = unfilled(bytes, size)
    return value, address_of(value)


def memory_at(address: int, size: int) -> memoryview:
    """A writable view that keeps nothing alive. Whoever takes one holds the memory's owner."""
    return ADDRESS_SPACE[address : address + size]


def bytes_at(address: int, size: int) -> bytes:
    return ADDRESS_SPACE[address : address + size].tobytes()


def copy_to(address: int, data: Bytes, start: int, size: int) -> None:
    ADDRESS_SPACE[address : address + size] = data[start : start + size]
