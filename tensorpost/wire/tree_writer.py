"""The bytes of a tree's nodes: msgpack, each value in its shortest form."""

from __future__ import annotations

import operator
from typing import Any

from tensorpost.buffers.cursor import Output, fits_word, packed_numbers
from tensorpost.wire.tree import ANCHOR, BIG_INT, ENTRY, NUMBERS, TUPLE

_LONG_TEXT = 256  # text or bytes of this length is looked up, and written once
_FIXED_EXTENSIONS = {1: 0xD4, 2: 0xD5, 4: 0xD6, 8: 0xD7, 16: 0xD8}


class TreeWriter(Output):
    """Writes one node after another. A list's or a map's items follow its head."""

    __slots__ = ()

    def atom(self, value: Any) -> bool:
        """Write None, a number, or short text or bytes, and return True. Else write nothing."""
        cls = type(value)
        if cls is str:
            if len(value) >= _LONG_TEXT:
                return False
            self.text(value)
        elif cls is int:
            self.integer(value)
        elif cls is float:
            self.real(value)
        elif value is None or cls is bool:
            self.constant(value)
        elif cls is bytes and len(value) < _LONG_TEXT:
            self.binary(value)
        else:
            return False
        return True

    def plain(self, value: Any) -> bool:
        """Write an atom, or shallow lists and tuples of them. Return False midway for any other."""
        if type(value) is not list and type(value) is not tuple:
            return self.atom(value)
        self.list_head(len(value) + (type(value) is tuple))
        if type(value) is tuple:
            self.marker(TUPLE)
        for item in value:  # noqa: SIM110 - a generator would be slow in the compiled build
            if not self.plain(item):
                return False
        return True

    def document(self, value: Any) -> None:
        """Write plain msgpack, which has no marker for a tuple and no entry for long bytes."""
        if isinstance(value, (list, tuple)):
            self.list_head(len(value))
            for item in value:
                if not self.atom(item):
                    self.document(item)
        elif isinstance(value, str):
            self.text(str.__str__(value))
        elif isinstance(value, bytes):
            self.binary(value)
        elif not self.atom(value):
            self.integer(operator.index(value))

    def numbers(self, items: list[Any]) -> bool:
        """Write a list of only floats, or only small ints, as one node. Else return False."""
        if type(items[0]) is not float and type(items[0]) is not int:
            return False
        packed = packed_numbers(items)
        if packed is None or len(packed) > 0xFFFF_FFFF:
            return False
        self._extension(NUMBERS, packed)
        return True

    def mention(self, index: int, flags: int, alias: int) -> None:
        """An entry of the table, as the object with this number among those over its memory."""
        if alias:
            self._tagged(0xD7, ENTRY + flags, 1)
            self.put_little(index, 4)
            self.put_little(alias, 4)
        else:
            self.indexed(ENTRY + flags, index)

    def constant(self, value: bool | None) -> None:
        self.put_byte(0xC0 if value is None else 0xC3 if value else 0xC2)

    def real(self, value: float) -> None:
        self.put_byte(0xCB)
        self.put_double(value)

    def integer(self, value: int) -> None:
        if fits_word(value):
            self._machine_integer(value)
        elif 0 < value <= 0xFFFF_FFFF_FFFF_FFFF:
            self._tagged(0xCF, value - (1 << 64), 8)
        else:
            size = (value + (value < 0)).bit_length() // 8 + 1
            self._extension(BIG_INT, value.to_bytes(size, "little", signed=True))

    def _extension(self, code: int, data: bytes) -> None:
        if len(data) in _FIXED_EXTENSIONS:
            self.put_byte(_FIXED_EXTENSIONS[len(data)])
        else:
            self._sized(0xC7, len(data))
        self.put_byte(code)
        self.put_bytes(data)

    def _machine_integer(self, number: int) -> None:
        if -32 <= number < 128:
            self.put_byte(number & 0xFF)
        elif number > 0xFFFF_FFFF:
            self._tagged(0xCF, number, 8)
        elif number > 0:
            self._sized(0xCC, number)
        elif number >= -0x80:
            self._tagged(0xD0, number, 1)
        elif number >= -0x8000:
            self._tagged(0xD1, number, 2)
        elif number >= -0x8000_0000:
            self._tagged(0xD2, number, 4)
        else:
            self._tagged(0xD3, number, 8)

    def text(self, value: str) -> None:
        size = self.text_size(value)
        if size < 32:
            self.put_byte(0xA0 | size)
        else:
            self._sized(0xD9, size)
        self.put_text(value)

    def binary(self, value: bytes) -> None:
        self._sized(0xC4, len(value))
        self.put_bytes(value)

    def list_head(self, count: int) -> None:
        self._head(0x90, 0xDC, count)

    def map_head(self, count: int) -> None:
        self._head(0x80, 0xDE, count)

    def marker(self, code: int) -> None:
        """An extension with no data."""
        self.put_big(0xC70000 | code, 3)

    def indexed(self, code: int, index: int) -> None:
        """An extension whose data is an index."""
        self._tagged(0xD6, code, 1)
        self.put_little(index, 4)

    def insert_anchors(self, anchors: list[tuple[int, int]], members: dict[int, list[int]]) -> None:
        """Add the anchors, which are known only once the whole tree has been written.

        Args:
            anchors: The offset of each node to wrap in an anchor, and that anchor's number.
            members: By the offset of the nil in a run, the positions and numbers to put there.
        """
        tree, done = self.since(0), 0
        self.truncate(0)
        for offset, number in sorted([*anchors, *[(offset, -1) for offset in members]]):
            self.put_bytes(tree[done:offset])
            if number < 0:
                self.numbers(members[offset])
                done = offset + 1
            else:
                self.list_head(2)
                self.indexed(ANCHOR, number)
                done = offset
        self.put_bytes(tree[done:])

    def _head(self, short_tag: int, long_tag: int, count: int) -> None:
        if count < 16:
            self.put_byte(short_tag | count)
        elif count <= 0xFFFF:
            self._tagged(long_tag, count, 2)
        else:
            self._sized(long_tag - 1, count)

    def _sized(self, tag: int, number: int) -> None:
        """`tag` and the two that follow it are for a number of 1, 2 and 4 bytes."""
        if number <= 0xFF:
            self._tagged(tag, number, 1)
        elif number <= 0xFFFF:
            self._tagged(tag + 1, number, 2)
        elif number <= 0xFFFF_FFFF:
            self._tagged(tag + 2, number, 4)
        else:
            raise OverflowError("a text or an int has 4 GiB or more")

    def _tagged(self, tag: int, number: int, size: int) -> None:
        self.put_byte(tag)
        self.put_big(number, size)
