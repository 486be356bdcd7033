"""The paths of `pathlib`, as text."""

from __future__ import annotations

from pathlib import PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath

from tensorpost.codecs.codec import Codec
from tensorpost.wire.budget import reserve

_LONG = 1024


def _charged(text: str) -> str:
    if len(text) > _LONG:  # a path keeps each of its parts as a string
        reserve(32 * len(text))
    return text


def _path(cls: type[PurePath]) -> Codec[PurePath]:
    return Codec("pathlib", cls, str, lambda path: _charged(str(path)), lambda t: cls(_charged(t)))


DECOMPOSERS = [*map(_path, (PurePosixPath, PureWindowsPath, PosixPath, WindowsPath))]
