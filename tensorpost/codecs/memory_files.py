"""`io.BytesIO` and `io.StringIO`, with their positions and attributes."""

from __future__ import annotations

import io

from tensorpost.codecs.codec import Codec
from tensorpost.errors import EncodeError
from tensorpost.registry.attributes import Attributes
from tensorpost.registry.shapes import Choice, Int, OneOf
from tensorpost.wire.budget import reserve

_ATTRIBUTES = {cls: Attributes(cls) for cls in (io.BytesIO, io.StringIO)}
_NEWLINE = OneOf(None, Choice("", "\n", "\r", "\r\n"))


def _state(file: io.BytesIO | io.StringIO) -> object:
    """Return the content, a text file's newline setting, the position and the attributes."""
    cls = type(file)
    try:
        *state, attributes = vars(cls)["__getstate__"](file)
    except ValueError:
        raise EncodeError("it is closed; send it before closing it") from None
    if attributes:
        _ATTRIBUTES[cls].check_sent(attributes)
    return [*state, attributes or {}]


def _bytes_file(content: bytes, position: int, attributes: dict[str, object]) -> io.BytesIO:
    file = io.BytesIO(content)  # it shares the bytes until it is written to
    file.seek(position)
    if attributes:
        _ATTRIBUTES[io.BytesIO].write(file, attributes)
    return file


def _charge_text(text: str, *_: object) -> None:
    reserve(4 * len(text))  # the file keeps four bytes for each character


def _text_file(
    text: str, newline: str | None, position: int, attributes: dict[str, object]
) -> io.StringIO:
    file = io.StringIO()
    # The constructor would translate the text's newlines a second time.
    vars(io.StringIO)["__setstate__"](file, (text, newline, position, None))
    if attributes:
        _ATTRIBUTES[io.StringIO].write(file, attributes)
    return file


DECOMPOSERS = [
    Codec("tensorpost.io", io.BytesIO, [bytes, Int(0), dict], _state, _bytes_file),
    Codec(
        "tensorpost.io",
        io.StringIO,
        [str, _NEWLINE, Int(0), dict],
        _state,
        _text_file,
        check=_charge_text,
    ),
]
