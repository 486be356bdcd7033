"""Recognise other formats by their first bytes, to say what to do with them."""

from __future__ import annotations

_SIGNATURES = {
    b"\x93NUMPY": "an .npy file; read it with numpy.load, or run `tensorpost convert`",
    b"GGUF": "a GGUF file; read it with the gguf package",
    b"\x89HDF": "an HDF5 file; read it with h5py",
    b"\x1f\x8b": "gzip data; read it with tensorpost.load if it holds a pickle, or decompress it",
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"PK\x03\x04": "a zip archive; read a torch file (.pt) with tensorpost.load, and run "
    "`tensorpost convert` on an .npz",
}


def is_safetensors(start: bytes) -> bool:
    """Such a file starts with the length of its JSON header, in eight bytes."""
    return start[4:9] == b"\0\0\0\0{"


def recognise(start: bytes) -> str | None:
    """What this file is and how to read it, as the end of a sentence."""
    if is_safetensors(start):
        return "a safetensors file; read it with tensorpost.load"
    for signature, description in _SIGNATURES.items():
        if start.startswith(signature):
            return description
    if start[:1] == b"\x80" and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return "a pickle; tensorpost.load reads one from a file or an io.BytesIO, and runs no code"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "a web page, probably an error from a download; download it again"
    return None
