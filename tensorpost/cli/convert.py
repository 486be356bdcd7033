"""`tensorpost convert`. The value is held in memory."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from tensorpost.arrays.leaves import BytesLeaf
from tensorpost.buffers.body import CHUNK_SIZE
from tensorpost.buffers.memory import Bytes
from tensorpost.cli.numpy_files import NPY_MAGIC, ZIP_MAGICS, read_numpy, write_npz
from tensorpost.cli.output import OK, emit, show_size, wants_bar
from tensorpost.cli.torch_files import read_torch
from tensorpost.codecs.libraries import library
from tensorpost.decoder import decode
from tensorpost.errors import DecodeError, EncodeError, UsageError, printable, require
from tensorpost.files.naming import SUFFIX, dotted
from tensorpost.files.opening import READ_ADVICE, open_checkpoint
from tensorpost.files.saving import SaveOptions, prepare_save
from tensorpost.objects.arrival import Arrival
from tensorpost.objects.draft import Draft
from tensorpost.objects.flatten import Flattener
from tensorpost.registry.registry import default_registry
from tensorpost.storage.folders import (
    file_errors,
    open_folder,
    open_parent,
    replaced,
    show_location,
    split_location,
)
from tensorpost.transfer.download import Controls
from tensorpost.wire.dtypes import NUMPY_SIZES, SIZES, to_numpy
from tensorpost.wire.encodings import DELTA, SAME
from tensorpost.wire.foreign import is_safetensors
from tensorpost.wire.limits import DEFAULT_LIMITS
from tensorpost.wire.outline import EntryNode, TypedNode
from tensorpost.wire.specs import ARRAY_KINDS, ArraySpec, make_spec
from tensorpost.wire.tree import PLAIN

_PICKLE_MAGIC = b"\x80"


def run(arguments: argparse.Namespace) -> int:
    target, shard_size = arguments.target, arguments.max_shard_size
    writer = next((w for ending, w in _WRITERS.items() if target.lower().endswith(ending)), None)
    if writer is None and not (
        target.lower().endswith((SUFFIX, "/")) or shard_size or os.path.isdir(target)
    ):
        raise UsageError("the target must end in .tp, .safetensors, .npz or .pt, or be a folder")
    if writer is not None and shard_size:
        raise UsageError("--max-shard-size is for safetensors only")
    flat, metadata = _read(arguments.source)
    if writer is None:
        options = SaveOptions(max_shard_size=shard_size, metadata=metadata, progress=wants_bar())
        prepare_save(flat, target, options)[1]()
    else:
        with file_errors(f"write {show_location(target)}", "check the path and its free space"):
            folder, name = open_parent(target)
            folder.write(name, writer(flat), sum(leaf.size for leaf in flat.leaves))
    count, nbytes = len(flat.leaves), sum(leaf.size for leaf in flat.leaves)
    line = f"wrote {count:,} arrays, {show_size(nbytes)}, to {show_location(target)}"
    emit(arguments, {"target": target, "arrays": count, "nbytes": nbytes}, [line])
    return OK


def _read(path: str) -> tuple[Flattener, dict[str, str]]:
    flat = Flattener(default_registry)
    with file_errors(f"read {show_location(path)}", READ_ADVICE):
        foreign = _read_foreign(path)
    if foreign:
        flat.run(foreign[0])
        return flat, {}
    checkpoint = open_checkpoint(path, DEFAULT_LIMITS)
    checkpoint.refuse_part()
    for name in (name for header in checkpoint.headers.values() for name in header.as_bytes):
        raise DecodeError(
            f"no array can hold the packed elements of {printable(repr(name))}, so its dtype would "
            "be lost; tensorpost.load gives its bytes"
        )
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


def _read_foreign(path: str) -> list[Any]:
    """The value of a numpy or torch file, in a list that is empty if this is neither."""
    parent, name = split_location(path)
    folder, shown = open_folder(parent), show_location(path)
    try:
        reader = folder.reader(name) if name else None
    except (FileNotFoundError, IsADirectoryError):
        return []
    start = bytes(reader.read(0, 16)) if reader else b""
    is_foreign = start.startswith((NPY_MAGIC, _PICKLE_MAGIC, *ZIP_MAGICS))
    if reader is None or is_safetensors(start) or not is_foreign:
        return []
    with contextlib.ExitStack() as stack:
        file: IO[bytes]
        if folder.is_local:
            file = stack.enter_context(open(folder.path(name), "rb"))
        else:
            file = stack.enter_context(tempfile.TemporaryFile())
            step = 16 * CHUNK_SIZE
            file.writelines(reader.read(offset, step) for offset in range(0, reader.size, step))
            if not reader.is_current():
                raise replaced()
            file.seek(0)
        value = None if start.startswith(_PICKLE_MAGIC) else read_numpy(file, start, shown)
        file.seek(0)
        return [read_torch(file, shown) if value is None else value]


def _draft(flat: Flattener) -> Draft:
    draft = Draft(flat, None, None)
    draft.attach(range(len(flat.leaves)))
    return draft


def _through_file(write: Callable[[IO[bytes]], object]) -> Iterator[bytes]:
    """These libraries want a file that can seek."""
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
    arrays = []
    for path, node in outline.entries():  # a tied array is written under each of its names
        leaf = flat.leaves[node.index]
        dtype = leaf.spec.dtype
        if isinstance(dtype, str) and dtype in SIZES and dtype not in NUMPY_SIZES:
            raise EncodeError(
                f"an .npz cannot hold {printable(repr(dotted(path)))}, a {leaf.spec}; "
                "use .safetensors"
            )
        data: Bytes = leaf.in_order(None).view(0, leaf.size)
        arrays.append((path, np.ndarray(leaf.spec.shape, to_numpy(dtype), data)))
    return _through_file(lambda file: write_npz(file, arrays))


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
