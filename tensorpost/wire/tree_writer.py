"""The bytes of a tree's nodes: msgpack, each value in its shortest form."""

from __future__ import annotations

from tensorpost.buffers.cursor import Output
from tensorpost.wire.tree import ANCHOR, BIG_INT

_FIXED_EXTENSIONS = {1: 0xD4, 2: 0xD5, 4: 0xD6, 8: 0xD7, 16: 0xD8}


class TreeWriter(Output):
    """Writes one node after another. A list's or a map's items follow its head."""

    __slots__ = ()

    def constant(self, value: bool | None) -> None:
        self.put_byte(0xC0 if value is None else 0xC3 if value else 0xC2)

    def real(self, value: float) -> None:
        self.put_byte(0xCB)
        self.put_double(value)

    def integer(self, value: int) -> None:
        if -0x8000_0000_0000_0000 <= value <= 0x7FFF_FFFF_FFFF_FFFF:
            self._machine_integer(value)
        elif 0 < value <= 0xFFFF_FFFF_FFFF_FFFF:
            self._tagged(0xCF, value - (1 << 64), 8)
        else:
            size = (value + (value < 0)).bit_length() // 8 + 1
            if size in _FIXED_EXTENSIONS:
                self.put_byte(_FIXED_EXTENSIONS[size])
            else:
                self._sized(0xC7, size)
            self.put_byte(BIG_INT)
            self.put_bytes(value.to_bytes(size, "little", signed=True))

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

    def insert_anchors(self, anchors: list[tuple[int, int]]) -> None:
        """Wrap the node at each of these offsets in an anchor of this number."""
        tree, done = self.since(0), 0
        self.truncate(0)
        for offset, number in sorted(anchors):
            self.put_bytes(tree[done:offset])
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
