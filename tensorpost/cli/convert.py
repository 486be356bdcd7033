"""`tensorpost convert`. The value is held in memory."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from tensorpost.arrays.leaves import BytesLeaf, Leaf
from tensorpost.arrays.numpy_memory import ArrayLeaf
from tensorpost.buffers.body import CHUNK_SIZE
from tensorpost.buffers.memory import Bytes
from tensorpost.checkpoint.loading import load
from tensorpost.checkpoint.naming import SUFFIX, dotted
from tensorpost.checkpoint.opening import READ_ADVICE, open_checkpoint
from tensorpost.checkpoint.saving import SaveOptions, prepare_save
from tensorpost.cli.numpy_files import NPY_MAGIC, ZIP_MAGICS, read_numpy, write_npz
from tensorpost.cli.output import OK, emit, show_size, wants_bar
from tensorpost.cli.torch_files import read_torch
from tensorpost.engine.reading.receiver import NewArrays, Receiver
from tensorpost.engine.writing.flatten import Flattened, flatten
from tensorpost.engine.writing.layout import to_pieces
from tensorpost.engine.writing.prepare import prepare_flat
from tensorpost.errors import DecodeError, EncodeError, UsageError, printable, require
from tensorpost.message.decoder import decode
from tensorpost.message.encoder import encode_frames
from tensorpost.options import DECODE_DEFAULTS, ENCODE_DEFAULTS
from tensorpost.storage.folders import file_errors, replaced, show_location, split_location
from tensorpost.storage.opening import open_folder, open_parent
from tensorpost.transfer.download import Controls
from tensorpost.wire.dtypes import NUMPY_SIZES, SIZES, to_numpy
from tensorpost.wire.encodings import DELTA, SAME
from tensorpost.wire.foreign import is_safetensors
from tensorpost.wire.limits import DEFAULT_LIMITS
from tensorpost.wire.outline import ArrayNode, TypedNode, read_outline
from tensorpost.wire.paths import pieces
from tensorpost.wire.specs import ArraySpec, make_spec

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
    flat, metadata = _read(arguments.source, arguments.select)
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


def _read(path: str, select: list[str] | None) -> tuple[Flattened, dict[str, str]]:
    with file_errors(f"read {show_location(path)}", READ_ADVICE):
        foreign = _read_foreign(path)
    if foreign and select:
        return flatten(
            decode(encode_frames(foreign[0]), select=select, copy=False), ENCODE_DEFAULTS
        ), {}
    if foreign:
        return flatten(foreign[0], ENCODE_DEFAULTS), {}
    checkpoint = open_checkpoint(path, DEFAULT_LIMITS)
    checkpoint.refuse_part()
    for name in (name for header in checkpoint.headers.values() for name in header.as_bytes):
        raise DecodeError(
            f"no array can hold the packed elements of {printable(repr(name))}, so its dtype would "
            "be lost; tensorpost.load gives its bytes"
        )
    message = checkpoint.readable()
    if message.signed:
        raise DecodeError(
            "converting would drop its signature; load and save it in Python, with key="
        )
    is_delta = any(e.encoding and e.encoding.name in (DELTA, SAME) for e in message.table.entries)
    if is_delta or (message.table.refs() and not checkpoint.headers):
        raise DecodeError("this message is a delta, or refers to a provider; decode it in Python")
    if select or checkpoint.ranks:  # the tree changes, so it cannot be passed on as it is
        value = load(path, select=select, progress=wants_bar())
        return flatten(value, ENCODE_DEFAULTS), checkpoint.metadata
    read_outline(message)  # a tree that is not valid is not passed on
    arrays = NewArrays(_OpaqueReceiver(DECODE_DEFAULTS))
    for entry in message.table.entries:
        arrays.add_entry(message, entry)
    arrays.run(Controls(wants_bar()))
    leaves: list[Leaf] = []
    for entry in message.table.entries:
        value, spec = arrays.get(entry, entry.spec, 0), entry.spec
        leaves.append(ArrayLeaf(value) if spec.is_array else BytesLeaf(value))
        leaves[-1].spec = make_spec(spec.kind, spec.dtype, spec.shape, leaves[-1].spec.order)
    flat = Flattened(bytes(message.tree), message.version, message.table.types, leaves)
    return flat, checkpoint.metadata


class _OpaqueReceiver(Receiver):
    """Takes elements as plain bytes, so that neither torch nor the sender's types are needed."""

    __slots__ = ()

    def spec(self, sent: ArraySpec) -> ArraySpec:
        if not sent.is_array:
            return sent
        return make_spec("numpy", f"|V{sent.itemsize}", sent.shape, sent.order)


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


def _as_message(flat: Flattened) -> Iterator[Bytes]:
    return to_pieces(prepare_flat(flat, ENCODE_DEFAULTS)[0], whole_arrays=True)


def _through_file(write: Callable[[IO[bytes]], object]) -> Iterator[bytes]:
    """These libraries want a file that can seek."""
    with tempfile.TemporaryFile() as file:
        write(file)
        file.seek(0)
        yield from iter(lambda: file.read(CHUNK_SIZE), b"")


def _as_torch(flat: Flattened) -> Any:
    torch = require("torch", "torch", "a .pt file")
    value = decode(list(_as_message(flat)), arrays="torch")
    return _through_file(lambda file: torch.save(value, file))


def _as_npz(flat: Flattened) -> Any:
    outline = flat.outline()
    if flat.version > 1 or not _only_arrays(outline):
        raise EncodeError(
            "an .npz holds arrays and nothing else, so values would be lost; use .safetensors"
        )
    arrays: list[tuple[Any, Any]] = []
    for path, piece in pieces(outline):  # a tied array is written under each of its names
        leaf = flat.leaves[piece.index]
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
    is_array = isinstance(node, ArrayNode) and node.spec.is_array
    return is_array and not node.is_shard and len(node.pieces) == 1


_WRITERS: dict[str, Callable[[Flattened], Any]] = {
    ".tp": _as_message,
    ".npz": _as_npz,
    ".pt": _as_torch,
    ".pth": _as_torch,
}
