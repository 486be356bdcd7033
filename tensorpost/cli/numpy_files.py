"""Reading and writing numpy's `.npy` and `.npz` files, without pickles."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from tensorpost.checkpoint.naming import dotted, unique_names
from tensorpost.errors import DecodeError, Path, printable, show_error

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGICS = b"PK\x03\x04", b"PK\x05\x06"  # the second is an empty archive

_ENDING = ".npy"


def read_numpy(file: IO[bytes], start: bytes, shown: str) -> Any:
    """An array, or a dict of them. None if this is a zip archive of something else."""
    try:
        if start.startswith(NPY_MAGIC):
            array = np.load(file, allow_pickle=False)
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
    except DecodeError:
        raise
    except Exception as error:
        raise DecodeError(
            f"cannot read {shown} ({show_error(error)}); it may be cut off, or hold pickles"
        ) from error


def write_npz(file: IO[bytes], arrays: Sequence[tuple[Path, Any]]) -> None:
    """Each array gets a name of its own, which `numpy.load` gives back."""
    paths = [path for path, _ in arrays]
    # A zip archive ends a name at a NUL, and `numpy.load` takes "w.npy" for the array "w".
    wanted = [dotted(path).replace("\0", printable("\0")) for path in paths]
    names = unique_names(wanted, paths, reserved=[name + _ENDING for name in wanted])
    with zipfile.ZipFile(file, "w") as archive:  # numpy.savez could not take the name "file"
        for name, (_, array) in zip(names, arrays, strict=True):
            with archive.open(name + _ENDING, "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
