"""The paths of `pathlib`, as text."""

from __future__ import annotations

from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath

from tensorpost.codecs.codec import Codec

_CLASSES = PurePosixPath, PureWindowsPath, PosixPath, WindowsPath
DECOMPOSERS = [Codec("pathlib", cls, str, str, cls) for cls in _CLASSES]
