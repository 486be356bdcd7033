"""Reading and writing numpy's `.npy` and `.npz` files, without pickles."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable
from typing import IO

import numpy as np
from numpy.typing import NDArray

from tensorpost.checkpoint.foreign.archives import ZIP_MAGICS
from tensorpost.checkpoint.foreign.files import as_stream, whole
from tensorpost.checkpoint.naming import dotted, unique_names
from tensorpost.errors import DecodeError, Path, TensorpostError, printable, show_error
from tensorpost.storage.folders import show_location, split_location
from tensorpost.storage.opening import open_folder
from tensorpost.wire.foreign import is_safetensors

_NPY_MAGIC = b"\x93NUMPY"
_ENDING = ".npy"


def read_numpy(path: str) -> object:
    """The array of an `.npy` file, or the arrays of an `.npz` by name. None for any other file."""
    parent, name = split_location(path)
    try:
        reader = open_folder(parent).reader(name) if name else None
    except (FileNotFoundError, IsADirectoryError):
        return None
    start = bytes(reader.read(0, 16)) if reader else b""
    if reader is None or is_safetensors(start) or not start.startswith((_NPY_MAGIC, *ZIP_MAGICS)):
        return None
    reader.watch(has_digests=False)
    return _read(as_stream(whole(reader)), start, show_location(path))


def _read(file: IO[bytes], start: bytes, shown: str) -> object:
    try:
        if start.startswith(_NPY_MAGIC):
            array = np.lib.format.read_array(file, allow_pickle=False)
            if file.read(1):
                raise DecodeError(f"more follows the first array of {shown}; read it in Python")
            return array
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if not all(member.filename.endswith(_ENDING) for member in members):
                return None
            # Not `numpy.load`, which takes one of two members whose names are alike.
            wanted = [member.filename.removesuffix(_ENDING) for member in members]
            names = unique_names(wanted, [()] * len(wanted), reserved=[])
            return {
                name: np.lib.format.read_array(archive.open(member), allow_pickle=False)
                for name, member in zip(names, members, strict=True)
            }
    except TensorpostError:
        raise
    except Exception as error:
        raise DecodeError(
            f"cannot read {shown} ({show_error(error)}); it may be cut off, or hold pickles"
        ) from error


def write_npz(file: IO[bytes], paths: list[Path], arrays: Iterable[NDArray[np.generic]]) -> None:
    """Each array gets a name of its own, which `numpy.load` gives back."""
    # A zip archive ends a name at a NUL, and `numpy.load` takes "w.npy" for the array "w".
    wanted = [dotted(path).replace("\0", printable("\0")) for path in paths]
    names = unique_names(wanted, paths, reserved=[name + _ENDING for name in wanted])
    with zipfile.ZipFile(file, "w") as archive:  # numpy.savez could not take the name "file"
        for name, array in zip(names, arrays, strict=True):
            with archive.open(name + _ENDING, "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
