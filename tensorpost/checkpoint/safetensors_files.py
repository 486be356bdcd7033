"""Open a safetensors file, or an index with its shards, as a `Checkpoint`.

Ours hold their message in the metadata. For another tool's, a message of a flat dict is made up.
"""

from __future__ import annotations

import base64

from tensorpost.buffers.body import CHUNK_SIZE
from tensorpost.buffers.digests import UNCHECKED
from tensorpost.checkpoint.container import Checkpoint
from tensorpost.checkpoint.index import Index, read_index
from tensorpost.checkpoint.naming import body_ref
from tensorpost.checkpoint.open_files import OpenFile
from tensorpost.checkpoint.safetensors_header import MESSAGE, Header, read_header
from tensorpost.checkpoint.tensor_list import flat_dict
from tensorpost.errors import CorruptError, DecodeError, MissingFileError, printable
from tensorpost.storage.folders import Folder, Reader, replaced
from tensorpost.wire.foreign import is_safetensors
from tensorpost.wire.header import MAGIC
from tensorpost.wire.limits import Limits, exceeded
from tensorpost.wire.message import Message, open_message
from tensorpost.wire.table import BodyInfo, Table

TELLING_BYTES = 9  # so many tell a safetensors file or a message from anything else


def starts_value(start: bytes) -> bool:
    """Tell whether these bytes begin a safetensors file or a message."""
    return is_safetensors(start) or start.startswith(MAGIC)


def open_safetensors(
    folder: Folder | None,
    name: str,
    reader: Reader,
    limits: Limits,
    key: bytes | None,
    offset: int = 0,
) -> Checkpoint:
    """Open the safetensors file that starts at `offset`. Another value may follow it."""
    header = read_header(reader, printable(name), limits, offset)
    message = _message_of(header.metadata.get(MESSAGE), name, {name: header}, {}, limits, key)
    start = offset + header.size
    stop = start + sum(body.size for body in message.table.bodies)
    if isinstance(reader, OpenFile):
        reader.end_at(stop)
    is_followed = reader.size > stop and starts_value(bytes(reader.read(stop, TELLING_BYTES)))
    _check_sizes(message, name, [header], [(stop if is_followed else reader.size) - offset])
    return Checkpoint(message, folder, [(reader, start)], {name: header}, (offset, stop))


def open_shards(
    folder: Folder, name: str, reader: Reader, limits: Limits
) -> tuple[Index, dict[str, Reader]]:
    """Read an index, and open the files that it names.

    A save removes the old shards only after the old index. So if the index is still in place when
    its shards are open, they are the right ones. If it is not, this raises `ReplacedError`.
    """
    index = read_index(reader, name, limits)
    shards = {file: open_shard(folder, file) for file in index.files}
    if not reader.is_current():
        raise replaced()
    return index, shards


def join_shards(
    folder: Folder,
    name: str,
    index: Index,
    shards: dict[str, Reader],
    limits: Limits,
    key: bytes | None,
) -> Checkpoint:
    """Make one checkpoint of the safetensors files that the index `name` lists."""
    headers = {file: read_header(shard, printable(file), limits) for file, shard in shards.items()}
    message = _message_of(index.metadata.get(MESSAGE), name, headers, index.weight_map, limits, key)
    _check_sizes(message, name, list(headers.values()), [shard.size for shard in shards.values()])
    spans = [(shards[file], header.size) for file, header in headers.items()]
    return Checkpoint(message, folder, spans, headers)


def open_shard(folder: Folder, name: str) -> Reader:
    """Open one of the files that an index names."""
    try:
        reader = folder.reader(folder.quoted(name.removeprefix("./")))
    except FileNotFoundError:
        raise MissingFileError(
            f"the shard {printable(name)} is missing; get all the files"
        ) from None
    reader.spare_descriptor()
    return reader


def refuse_key(name: str, key: bytes | None) -> None:
    """Another tool's file has no signature, and a caller who has a key wants one."""
    if key is not None:
        raise DecodeError(f"key= was given and {printable(name)} is unsigned; save it with key=")


def _message_of(
    saved: object,
    name: str,
    headers: dict[str, Header],
    listed: dict[str, str],
    limits: Limits,
    key: bytes | None,
) -> Message:
    """`saved` is the text that `save` left in the metadata, or None if another tool wrote it."""
    if saved is None:
        refuse_key(name, key)
        return _flat_message(headers, listed, limits)
    try:
        if not isinstance(saved, str):
            raise ValueError
        head = base64.b64decode(saved, validate=True)
    except ValueError:
        raise CorruptError(f"{printable(name)} is damaged: its message is not base64") from None
    return open_message(head, limits, key)


def _check_sizes(message: Message, name: str, headers: list[Header], sizes: list[int]) -> None:
    """The data of the files, which have these sizes, must be exactly the message's bodies."""
    pairs = list(zip(headers, sizes, strict=True))
    found = [(body_ref(i), size - header.size) for i, (header, size) in enumerate(pairs)]
    if found != [(body.ref, body.size) for body in message.table.bodies]:
        for header, size in pairs:
            header.check_file_size(size)
        raise CorruptError(
            f"the data of {printable(name)} is of another save; get all its files again"
        )


def _flat_message(headers: dict[str, Header], listed: dict[str, str], limits: Limits) -> Message:
    """Describe another tool's tensors as a flat dict with no digests, in the index's order."""
    formats = {file: header.metadata.get("format") for file, header in headers.items()}
    for_numpy = {file for file, found in formats.items() if found in ("np", "numpy")}
    tree, rows = flat_dict({file: h.tensors for file, h in headers.items()}, for_numpy, listed)
    sizes = [header.data_size for header in headers.values()]
    for limit, needed in (("max_arrays", len(rows)), ("max_bytes", sum(sizes))):
        if needed > getattr(limits, limit):
            raise exceeded(limits, limit, needed)
    bodies = [BodyInfo(body_ref(i), n, CHUNK_SIZE, UNCHECKED, b"") for i, n in enumerate(sizes)]
    return Message(Table((), bodies, rows), tree)
