"""msgpack for the table, made safe to share between threads and to point at a stranger's bytes."""

from __future__ import annotations

from typing import Any

import msgpack

from tensorpost.buffers.memory import Bytes
from tensorpost.errors import CorruptError, LimitError

_PARSER_DEPTH = 1024  # where msgpack's parser raises StackError
_SHORT = 256
_KEPT_BUFFER = 1 << 20
_idle_packers: list[Any] = []


def pack(document: object) -> bytes:
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = msgpack.Packer()
    try:
        packed: bytes = packer.pack(document)
    except UnicodeEncodeError:  # allowing lone surrogates from the start would slow every string
        packed = msgpack.packb(document, unicode_errors="surrogatepass")
        return packed
    if len(packed) < _KEPT_BUFFER:  # a packer never gives its buffer back
        _idle_packers.append(packer)
    return packed


def check_structure(data: Bytes, max_depth: int, what: str) -> None:
    """Walk a document without building it.

    msgpack allocates each list at its declared length, so lengths must be known to be true first.
    """
    if len(data) <= min(max_depth, _SHORT):
        return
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


def unpack_plain(data: Bytes, what: str) -> Any:
    """A document of plain values, with tuples for lists."""
    check_structure(data, _SHORT, what)
    try:
        return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass", max_ext_len=0)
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
