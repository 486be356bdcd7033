"""`tensorpost convert`: read a value's tree from one container, and write it to another.

The tree is passed on as it is, and each array is read when its bytes are due. So converting needs
neither torch nor the value's classes, and little memory. There are three exceptions: numpy's files
are read whole, torch writes a `.pt` from memory, and a pickle's own classes must be restored.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np

from tensorpost.buffers.body import CHUNK_SIZE
from tensorpost.buffers.memory import Bytes
from tensorpost.checkpoint.container import READ_ADVICE, Checkpoint
from tensorpost.checkpoint.naming import SUFFIX, dotted
from tensorpost.checkpoint.opening import open_checkpoint
from tensorpost.checkpoint.saving import save
from tensorpost.cli.numpy_files import read_numpy, write_npz
from tensorpost.cli.output import OK, emit, show_size, wants_bar
from tensorpost.codecs.presets import preset
from tensorpost.engine import (
    DEFAULT_ENCODE,
    DecodeConfig,
    EncodeConfig,
    Flattened,
    Layout,
    WriteContainer,
    flatten,
    read,
    read_flat,
    write,
)
from tensorpost.errors import (
    DecodeError,
    EncodeError,
    UnknownTypeError,
    UsageError,
    printable,
    require,
    restate,
)
from tensorpost.message.decoder import decode
from tensorpost.message.encoder import encode_frames
from tensorpost.registry.registry import Registry
from tensorpost.storage.folders import file_errors, show_location
from tensorpost.storage.opening import open_parent
from tensorpost.wire.dtypes import NUMPY_SIZES, SIZES, to_numpy
from tensorpost.wire.limits import DEFAULT_LIMITS
from tensorpost.wire.nodes import ArrayNode, TypedNode
from tensorpost.wire.paths import pieces


def run(arguments: argparse.Namespace) -> int:
    target, shard_size = arguments.target, arguments.max_shard_size
    writer = next((w for ending, w in _WRITERS.items() if target.lower().endswith(ending)), None)
    if writer is None and not (
        target.lower().endswith((SUFFIX, "/")) or shard_size or os.path.isdir(target)
    ):
        raise UsageError("the target must end in .tp, .safetensors, .npz or .pt, or be a folder")
    if writer is not None and shard_size:
        raise UsageError("--max-shard-size is for safetensors only")
    registry = Registry()
    registry.register([preset(library) for library in arguments.preset])
    flat, metadata = _read(arguments.source, arguments.select, registry)
    count, nbytes = len(flat.leaves), sum(leaf.size for leaf in flat.leaves)
    if writer is None:
        save(flat, target, max_shard_size=shard_size, metadata=metadata, progress=wants_bar())
    else:
        with file_errors(f"write {show_location(target)}", "check the path and its free space"):
            folder, name = open_parent(target)
            folder.write(name, writer(flat, registry), nbytes)
    line = f"wrote {count:,} arrays, {show_size(nbytes)}, to {show_location(target)}"
    emit(arguments, {"target": target, "arrays": count, "nbytes": nbytes}, [line])
    return OK


def _read(
    path: str, select: list[str] | None, registry: Registry
) -> tuple[Flattened, dict[str, str]]:
    """The value taken apart, and the metadata of its files."""
    with file_errors(f"read {show_location(path)}", READ_ADVICE):
        arrays = read_numpy(path)
    if arrays is not None:
        wanted = decode(encode_frames(arrays), select=select, copy=False) if select else arrays
        return flatten(wanted, DEFAULT_ENCODE), {}
    checkpoint = open_checkpoint(path, DEFAULT_LIMITS)
    config = DecodeConfig.of({"select": select, "registry": registry})
    if isinstance(checkpoint, Checkpoint):
        _refuse_losses(checkpoint)
        return read_flat(checkpoint, config), checkpoint.metadata
    flat = read_flat(checkpoint, config)
    if checkpoint.needs_registry(flat):
        try:
            value = read(checkpoint, config.replace(lazy=True))
        except UnknownTypeError as error:
            cause = str(error).partition("\n")[0]  # the advice that follows is for Python
            advice = "pass --preset sklearn, scipy or torch, or --select KEY for another part"
            raise restate(error, f"{cause}; {advice}") from None
        flat = flatten(value, EncodeConfig.of({"registry": registry}))
    return flat, {}


def _refuse_losses(checkpoint: Checkpoint) -> None:
    checkpoint.refuse_part()
    for name in (name for header in checkpoint.headers.values() for name in header.as_bytes):
        raise DecodeError(
            f"no array can hold the packed elements of {printable(repr(name))}, so its dtype would "
            "be lost; tensorpost.load gives its bytes"
        )
    table = checkpoint.message.table
    if checkpoint.message.signed:
        raise DecodeError(
            "converting would drop its signature; load and save it in Python, with key="
        )
    is_delta = any(entry.encoding and entry.encoding.needs_base for entry in table.entries)
    if is_delta or (table.refs() and not checkpoint.headers):
        raise DecodeError("this message is a delta, or refers to a provider; decode it in Python")


class _Pieces(WriteContainer[Iterator[Bytes]]):
    """A message as pieces, each of which is valid until the next one is taken."""

    def store(self, layout: Layout) -> Iterator[Bytes]:
        return layout.pieces()


def _as_message(flat: Flattened, _: Registry) -> Iterator[Bytes]:
    return write(flat, DEFAULT_ENCODE, _Pieces())


def _through_file(write_to: Callable[[IO[bytes]], object]) -> Iterator[Bytes]:
    """These libraries want a file that can seek."""
    with tempfile.TemporaryFile() as file:
        write_to(file)
        file.seek(0)
        yield from iter(lambda: file.read(CHUNK_SIZE), b"")


def _as_torch(flat: Flattened, registry: Registry) -> Iterator[Bytes]:
    torch = require("torch", "torch", "a .pt file")
    value = decode(encode_frames(flat), arrays="torch", registry=registry)
    return _through_file(lambda file: torch.save(value, file))


def _as_npz(flat: Flattened, _: Registry) -> Iterator[Bytes]:
    outline = flat.outline()
    if not _only_arrays(outline):
        raise EncodeError(
            "an .npz holds arrays and nothing else, so values would be lost; use .safetensors"
        )
    found = [(path, flat.leaves[piece.index]) for path, piece in pieces(outline)]
    for path, leaf in found:  # a tied array is written under each of its names
        if type(dtype := leaf.spec.dtype) is str and dtype in SIZES and dtype not in NUMPY_SIZES:
            raise EncodeError(
                f"an .npz cannot hold {printable(repr(dotted(path)))}, a {leaf.spec}; "
                "use .safetensors"
            )
    arrays = (
        np.ndarray(
            leaf.spec.shape, to_numpy(leaf.spec.dtype), leaf.in_order(None).view(0, leaf.size)
        )
        for _, leaf in found
    )
    return _through_file(lambda file: write_npz(file, [path for path, _ in found], arrays))


def _only_arrays(root: object) -> bool:
    """Whether this is dicts, lists and tuples of whole arrays, with no container named twice."""
    pending, seen = [root], set()
    while pending:
        node = pending.pop()
        if isinstance(node, ArrayNode):
            if not node.spec.is_array or node.is_shard or len(node.pieces) > 1 or node.attributes:
                return False
        elif node != () and id(node) in seen:
            return False
        elif isinstance(node, TypedNode) and node.name == "collections.OrderedDict":
            pending += node.children[:1]  # a state dict's `_metadata` may go
        elif isinstance(node, (dict, list, tuple)):
            pending += node.values() if isinstance(node, dict) else node
        else:
            return False
        seen.add(id(node))
    return True


_WRITERS: dict[str, Callable[[Flattened, Registry], Iterator[Bytes]]] = {
    ".tp": _as_message,
    ".npz": _as_npz,
    ".pt": _as_torch,
    ".pth": _as_torch,
}
