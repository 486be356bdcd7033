"""Reading what `torch.save` wrote, without running its code.

`weights_only` refuses numpy's values, which training checkpoints often hold. numpy's own unpickling
trusts what it is given, so it is not allowed here either. Stand-ins take its names, and build
arrays of plain dtypes from bytes.
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from tensorpost.errors import DecodeError, printable, require


class _Dtype:
    """Stands in for `numpy.dtype`."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufcSUVMm]\d+", code):
            raise ValueError(f"the numpy dtype {code}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        order, subarray, names, fields, itemsize = state[1:6]
        if subarray is not None:
            self.dtype = np.dtype((subarray[0].dtype, subarray[1]))
        elif names is not None:
            formats = [fields[name][0].dtype for name in names]
            offsets = [fields[name][1] for name in names]
            self.dtype = np.dtype(
                {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
            )
        elif self.dtype.kind in "Mm":
            unit, count = state[8][1][:2]
            self.dtype = np.dtype(f"{order}{self.dtype.kind}8[{count}{unit.decode()}]")
        else:
            self.dtype = self.dtype.newbyteorder(order)


class _Array:
    """Stands in for `numpy.ndarray`, and for the function that makes an empty one."""

    def __init__(self, *_: object) -> None:
        self.array: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        flat = np.frombuffer(data, dtype.dtype)
        self.array = flat.reshape(shape, order="F" if is_fortran else "C").copy("K")


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype.dtype)[0] if data else dtype.dtype.type()


_NAMESPACES = argparse.Namespace, SimpleNamespace
_PATHS = "PosixPath", "WindowsPath"  # Python 3.13 keeps them in `pathlib._local`
_ALLOWED: list[Any] = [
    *_NAMESPACES,
    *((Path, f"pathlib{home}.{name}") for home in ("", "._local") for name in _PATHS),
    (lambda: b"", "builtins.bytes"),  # how an empty array's data is pickled
    (_Dtype, "numpy.dtype"),
    (_Array, "numpy.ndarray"),
    *((_Array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]


def read_torch(file: IO[bytes], shown: str) -> Any:
    torch = require("torch", "torch", "a .pt file")
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            return _finished(torch.load(file, map_location="cpu", weights_only=True), {})
    except Exception as error:
        named = re.search(r"GLOBAL (\S+)|the numpy dtype \w+", str(error))
        cause = printable(named[1] or named[0]) if named else type(error).__name__
        raise DecodeError(
            f"torch cannot read {shown} safely ({cause}): it is damaged, or holds more than "
            "weights; if you trust it, load it in Python and call tensorpost.save"
        ) from error


def _finished(value: Any, seen: dict[int, tuple[Any, Any]]) -> Any:
    """`value`, with numpy's objects in the place of their stand-ins."""
    if isinstance(value, (_Array, _Dtype)):
        return value.array if isinstance(value, _Array) else value.dtype
    if not (isinstance(value, (dict, list, *_NAMESPACES)) or type(value) is tuple):
        return value
    if id(value) not in seen:
        seen[id(value)] = value, value
        if isinstance(value, tuple):
            seen[id(value)] = value, tuple(_finished(item, seen) for item in value)
        else:
            items: Any = vars(value) if isinstance(value, _NAMESPACES) else value
            for key in list(items) if isinstance(items, dict) else range(len(items)):
                items[key] = _finished(items[key], seen)
    return seen[id(value)][1]
