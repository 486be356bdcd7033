"""`io.BytesIO` and `io.StringIO`, with their positions and attributes."""

from __future__ import annotations

import io
from typing import Any

from tensorpost.codecs.simple import attributes_of, exactly, fallback, one_of, set_attributes
from tensorpost.errors import EncodeError
from tensorpost.wire.scans import charge


def _state(file: Any) -> list[Any]:
    """The content, a text file's newline setting, the position and the attributes."""
    if file.closed:
        raise EncodeError("it is closed; send it before closing it")
    return [*file.__getstate__()[:-1], attributes_of(file)]


def _bytes_file(data: Any) -> io.BytesIO:
    content, position, attributes = exactly(list, data)
    file = io.BytesIO(exactly(bytes, content))  # which shares the bytes until it is written
    file.seek(exactly(int, position))
    set_attributes(file, attributes)
    return file


def _text_file(data: Any) -> io.StringIO:
    text, newline, position, attributes = exactly(list, data)
    charge(exactly(str, text))
    file: Any = io.StringIO()
    # The constructor would translate the text's newlines a second time.
    file.__setstate__((text, one_of((str, type(None)), newline), exactly(int, position), None))
    set_attributes(file, attributes)
    return exactly(io.StringIO, file)


DECOMPOSERS = [
    fallback("io", io.BytesIO, _state, _bytes_file),
    fallback("io", io.StringIO, _state, _text_file),
]
