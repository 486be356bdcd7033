"""`tensorpost convert`. The value is held in memory."""

from __future__ import annotations

import argparse
import os
import zipfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from tensorpost.arrays.leaves import BytesLeaf
from tensorpost.buffers.body import CHUNK_SIZE
from tensorpost.buffers.memory import Bytes
from tensorpost.cli.output import OK, emit, show_size, wants_bar
from tensorpost.codecs.libraries import library
from tensorpost.decoder import decode
from tensorpost.errors import DecodeError, EncodeError, UsageError, printable, require, show_error
from tensorpost.files.naming import SUFFIX, dotted, tensor_names
from tensorpost.files.opening import open_checkpoint
from tensorpost.files.saving import save_flat
from tensorpost.objects.arrival import Arrival
from tensorpost.objects.draft import Draft
from tensorpost.objects.flatten import Flattener
from tensorpost.registry.registry import default_registry
from tensorpost.storage.folders import file_errors, open_folder, show_location, split_location
from tensorpost.transfer.download import Controls
from tensorpost.wire.dtypes import NUMPY_SIZES, SIZES, to_numpy
from tensorpost.wire.encodings import DELTA, SAME
from tensorpost.wire.limits import DEFAULT_LIMITS
from tensorpost.wire.outline import EntryNode, TypedNode
from tensorpost.wire.specs import ARRAY_KINDS, ArraySpec, make_spec
from tensorpost.wire.tree import PLAIN

_TORCH_ENDINGS = (".pt", ".pth", ".bin", ".ckpt")


def run(arguments: argparse.Namespace) -> int:
    target, shard_size = arguments.target, arguments.max_shard_size
    writer = next((w for ending, w in _WRITERS.items() if target.lower().endswith(ending)), None)
    if writer is None and not (
        target.endswith((SUFFIX, "/")) or shard_size or os.path.isdir(target)
    ):
        raise UsageError("the target must end in .tp, .safetensors, .npz or .pt, or be a folder")
    if writer is not None and shard_size:
        raise UsageError("--max-shard-size is for safetensors only")
    flat, metadata = _read(arguments.source)
    if writer is None:
        save_flat(flat, target, shard_size, metadata, progress=wants_bar())
    else:
        parent, name = split_location(target)
        with file_errors(f"write {show_location(target)}", "check the path and its free space"):
            open_folder(parent).write(name, writer(flat), sum(leaf.size for leaf in flat.leaves))
    count, nbytes = len(flat.leaves), sum(leaf.size for leaf in flat.leaves)
    line = f"wrote {count:,} arrays, {show_size(nbytes)}, to {show_location(target)}"
    emit(arguments, {"target": target, "arrays": count, "nbytes": nbytes}, [line])
    return OK


def _read(path: str) -> tuple[Flattener, dict[str, str]]:
    flat = Flattener(default_registry)
    if os.path.isfile(path):
        with open(path, "rb") as file:
            start = file.read(9)
        if start.startswith(b"PK\x03\x04") and not path.endswith(SUFFIX):
            flat.run(_read_archive(path))
            return flat, {}
        if start.startswith(b"\x80") and start[8:] != b"{" and path.endswith(_TORCH_ENDINGS):
            flat.run(_read_torch(path))
            return flat, {}
    checkpoint = open_checkpoint(path, DEFAULT_LIMITS)
    checkpoint.refuse_lone_shard()
    message = checkpoint.message
    if message.signed:
        raise DecodeError(
            "converting would drop its signature; load and save it in Python, with key="
        )
    is_delta = any(e.encoding and e.encoding.name in (DELTA, SAME) for e in message.table.entries)
    if is_delta or (message.table.refs() and not checkpoint.headers):
        raise DecodeError("this message is a delta, or refers to a provider; decode it in Python")
    arrival = _RawArrival(message)
    arrival.outline()
    arrival.source = checkpoint.source
    values = arrival.fetch(range(len(arrival.entries)), Controls(wants_bar()))
    flat.tree = bytes(message.tree)
    flat.types = {wire_type: index for index, wire_type in enumerate(message.table.types)}
    for index, entry in enumerate(arrival.entries):
        is_array = entry.spec.kind in ARRAY_KINDS
        leaf = library("numpy").leaf(values[index]) if is_array else BytesLeaf(values[index], PLAIN)
        leaf.spec = make_spec(entry.spec.kind, entry.spec.dtype, entry.spec.shape, leaf.spec.order)
        flat.leaves.append(leaf)
    return flat, checkpoint.metadata


class _RawArrival(Arrival):
    """Elements as opaque bytes, so that neither torch nor the sender's types are needed."""

    __slots__ = ()

    def __init__(self, message: Any) -> None:
        super().__init__(message, "numpy")

    def spec(self, index: int) -> ArraySpec:
        spec = self.entries[index].spec
        if spec.kind not in ARRAY_KINDS:
            return spec
        return make_spec("numpy", f"|V{spec.itemsize}", spec.shape, spec.order)


def _read_archive(path: str) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            if all(name.endswith(".npy") for name in archive.namelist()):
                with np.load(path, allow_pickle=False) as arrays:
                    return dict(arrays)
    except Exception as error:
        raise DecodeError(
            f"cannot read {show_location(path)} ({show_error(error)}); "
            "it may be cut off, or hold pickles"
        ) from error
    return _read_torch(path)


def _read_torch(path: str) -> Any:
    torch = require("torch", "torch", "a .pt file")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise DecodeError(
            f"torch cannot read {show_location(path)} safely ({type(error).__name__}): "
            "it is damaged, or holds more than weights; "
            "if you trust it, load it in Python and call tensorpost.save"
        ) from error


def _draft(flat: Flattener) -> Draft:
    draft = Draft(flat, None, None)
    draft.attach(range(len(flat.leaves)))
    return draft


def _through_file(write: Callable[[IO[bytes]], object]) -> Any:
    """These libraries want a file that can seek."""
    import tempfile

    with tempfile.TemporaryFile() as file:
        write(file)
        file.seek(0)
        yield from iter(lambda: file.read(CHUNK_SIZE), b"")


def _as_torch(flat: Flattener) -> Any:
    torch = require("torch", "torch", "a .pt file")
    value = decode(list(_draft(flat).pieces(whole_arrays=True)), arrays="torch")
    return _through_file(lambda file: torch.save(value, file))


def _as_npz(flat: Flattener) -> Any:
    outline = flat.outline()
    if not _only_arrays(outline.root) or any(
        leaf.spec.kind not in ARRAY_KINDS for leaf in flat.leaves
    ):
        raise EncodeError(
            "an .npz holds arrays and nothing else, so values would be lost; use .safetensors"
        )
    names = tensor_names(flat)
    known = set(names)  # the other names of tied arrays get copies
    extra = [(path, node) for path, node in outline.entries() if dotted(path) not in known]
    arrays = {}
    for name, index in [
        *zip(names, range(len(names)), strict=True),
        *((dotted(p), n.index) for p, n in extra),
    ]:
        leaf = flat.leaves[index]
        if (
            isinstance(leaf.spec.dtype, str)
            and leaf.spec.dtype in SIZES.keys() - NUMPY_SIZES.keys()
        ):
            raise EncodeError(
                f"an .npz cannot hold {printable(repr(name))}, a {leaf.spec}; use .safetensors"
            )
        data: Bytes = leaf.in_order(None).view(0, leaf.size)
        arrays[name] = np.ndarray(leaf.spec.shape, to_numpy(leaf.spec.dtype), data)

    def write(file: IO[bytes]) -> None:
        # numpy.savez takes names as keywords, so "file" could not be one.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(name + ".npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)

    return _through_file(write)


def _only_arrays(node: Any) -> bool:
    if isinstance(node, TypedNode):  # a state dict's `_metadata` may go
        return node.name == "collections.OrderedDict" and _only_arrays(node.children[:1])
    if isinstance(node, (dict, list, tuple)):
        return all(map(_only_arrays, node.values() if isinstance(node, dict) else node))
    return isinstance(node, EntryNode)


_WRITERS: dict[str, Callable[[Flattener], Any]] = {
    ".tp": lambda flat: _draft(flat).pieces(),
    ".npz": _as_npz,
    ".pt": _as_torch,
    ".pth": _as_torch,
}
