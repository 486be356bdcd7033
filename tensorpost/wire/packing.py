"""Plain msgpack documents, such as the table, and the errors for bytes that break the format."""

from __future__ import annotations

from typing import Any

from tensorpost.buffers.cursor import Input
from tensorpost.buffers.memory import Bytes
from tensorpost.errors import CorruptError, LimitError
from tensorpost.wire.tree_writer import TreeWriter

_MAX_NESTING = 128  # a dtype of 32 levels takes 100
_PARSER_DEPTH = 1024  # where msgpack's parser raises StackError


def pack(document: object) -> bytes:
    """A document of atoms, lists and tuples."""
    writer = TreeWriter()
    writer.document(document)
    return writer.finish()


class Unpacker(Input):
    """Reads msgpack's atoms and lists. Bytes that are not valid raise ValueError or IndexError."""

    __slots__ = ()

    def take_atom(self, tag: int) -> Any:
        """The value that starts with this byte, if it is no list, map or extension."""
        if tag < 0x80:
            return tag
        if 0xA0 <= tag < 0xC0:
            return self.take_text(tag & 0x1F)
        if tag >= 0xE0:
            return tag - 0x100
        if 0xCC <= tag < 0xD0:
            return self.take_unsigned(1 << (tag - 0xCC))
        if 0xCA <= tag < 0xCC:
            return self.take_float(4 << (tag - 0xCA))
        if tag == 0xC0:
            return None
        if 0xC2 <= tag < 0xC4:
            return tag == 0xC3
        if 0xD9 <= tag < 0xDC:
            return self.take_text(self.take_unsigned(1 << (tag - 0xD9)))
        if 0xD0 <= tag < 0xD4:
            return self.take_signed(1 << (tag - 0xD0))
        if 0xC4 <= tag < 0xC7:
            return self.take_bytes(self.take_unsigned(1 << (tag - 0xC4)))
        raise ValueError

    def take_document(self, depth: int) -> Any:
        tag = self.take_byte()
        if not (0x90 <= tag < 0xA0 or 0xDC <= tag < 0xDE):
            return self.take_atom(tag)
        if depth >= _MAX_NESTING:
            raise ValueError
        count = tag & 0x0F if tag < 0xA0 else self.take_unsigned(2 << (tag & 1))
        if not count:
            return ()
        # The list grows as its items come, so a false count allocates nothing.
        return tuple([self.take_document(depth + 1) for _ in range(count)])


def unpack_plain(data: Bytes, what: str) -> Any:
    """A document of atoms and lists, with tuples for the lists."""
    unpacker = Unpacker()
    unpacker.start(data)
    try:
        document = unpacker.take_document(0)
        if not unpacker.remaining():
            return document
    except (ValueError, IndexError):
        pass
    raise malformed(f"its {what} is not msgpack, or has the wrong fields")


def check_structure(data: Bytes, max_depth: int, what: str) -> None:
    """Check that a document is msgpack and is not too deep, quickly and without building it."""
    import msgpack

    # Wrapping the document in lists lowers the parser's fixed depth limit to ours.
    wrapping = b"\x91" * max(0, _PARSER_DEPTH - max_depth)
    size = len(wrapping) + len(data)
    walker = msgpack.Unpacker(max_buffer_size=size, read_size=size)
    walker.feed(wrapping)
    walker.feed(data)
    try:
        walker.skip()
    except msgpack.StackError:
        if max_depth <= _PARSER_DEPTH:  # a deeper document is left to our own parser
            raise too_deep(what, max_depth) from None
    except (ValueError, msgpack.UnpackException):
        raise malformed(f"its {what} is not msgpack") from None


def malformed(detail: str) -> CorruptError:
    return CorruptError(
        f"the message is malformed: {detail}; its writer does not follow the tensorpost format"
    )


def out_of_stack() -> LimitError:
    return LimitError(
        "the message nests too deeply for Python's recursion limit; "
        "raise that with sys.setrecursionlimit, or send a flatter value"
    )


def too_deep(what: str, max_depth: int) -> LimitError:
    return LimitError(
        f"the message's {what} nests deeper than max_depth={max_depth}; send a flatter value"
    )
