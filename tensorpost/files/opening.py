"""Any checkpoint, ours or not, as a message and a source for its bodies."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorpost.buffers.body import CHUNK_SIZE
from tensorpost.buffers.digests import UNCHECKED
from tensorpost.errors import CorruptError, DecodeError, MissingFileError, printable
from tensorpost.files.naming import DEFAULT_NAME, INDEX_SUFFIX, SUFFIX, body_ref
from tensorpost.files.safetensors_header import (
    MESSAGE,
    SHARDS,
    TENSOR_DIGESTS,
    Header,
    check_seal,
    parse_json,
    read_header,
)
from tensorpost.files.streams import read_head
from tensorpost.storage.folders import (
    Folder,
    Location,
    Reader,
    file_errors,
    is_plain_name,
    open_folder,
    show_location,
    split_location,
)
from tensorpost.transfer.source import LocalSource, Source, Stream
from tensorpost.wire import tree
from tensorpost.wire.header import MAGIC, truncated
from tensorpost.wire.limits import Limits, exceeded
from tensorpost.wire.message import Message, open_message
from tensorpost.wire.packing import pack
from tensorpost.wire.specs import make_spec
from tensorpost.wire.table import BodyInfo, Entry, Table

READ_ADVICE = "check the path and your access to it"

_RACES = 5


class _Files(Source):
    damage_advice = "the file is damaged, so get it again; `tensorpost verify` names the tensors"

    def __init__(self, folder: Folder, spans: list[tuple[Reader, int]]) -> None:
        self._folder, self._spans = folder, spans

    def open(self, ref: str, start: int, stop: int) -> Stream:
        reader, offset = self._spans[int(ref or "0", 16)]
        return reader.open(offset + start, offset + stop)

    def stream_count(self, nbytes: int) -> int:
        return self._folder.stream_count(nbytes)


class _LocalFiles(_Files, LocalSource):
    pass


@dataclass
class Checkpoint:
    message: Message
    folder: Folder
    spans: list[tuple[Reader, int]]  # each body's file, and where in it the body starts
    headers: dict[str, Header] = field(default_factory=dict)  # by file; none for a message file

    @property
    def source(self) -> Source:
        return (_LocalFiles if self.folder.is_local else _Files)(self.folder, self.spans)

    @property
    def metadata(self) -> dict[str, str]:
        """Without what tensorpost added."""
        pairs = (pair for header in self.headers.values() for pair in header.metadata.items())
        return {key: value for key, value in pairs if not key.startswith(MESSAGE)}

    def refuse_lone_shard(self) -> None:
        if len(self.headers) == 1 and not self.has_digests:
            ((name, header),) = self.headers.items()
            if TENSOR_DIGESTS in header.metadata:
                raise DecodeError(
                    f"{printable(name)} is one shard, not to be checked alone; name its folder"
                )

    @property
    def has_digests(self) -> bool:
        return all(body.algorithm != UNCHECKED for body in self.message.table.bodies)


def open_checkpoint(
    path: Location,
    limits: Limits,
    key: bytes | None = None,
    options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    with file_errors(f"read {show_location(path)}", READ_ADVICE):
        for _ in range(_RACES):  # a save may remove the shards of the index that was just read
            with contextlib.suppress(_MissingShardError):
                return _open(*_locate(path, options), limits, key)
        return _open(*_locate(path, options), limits, key)


class _MissingShardError(MissingFileError):
    pass


def _locate(path: Location, options: Mapping[str, Any] | None) -> tuple[Folder, str, Reader]:
    parent, name = split_location(path)
    folder = open_folder(parent, options)
    for candidate in (name, name + INDEX_SUFFIX) if name else ():
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            return folder, candidate, folder.reader(candidate)
    if not folder.is_folder(name):
        raise MissingFileError(f"{show_location(path)} does not exist; check the path")
    folder = open_folder(path, options)
    names = sorted(file.name for file in folder.files())
    for found in (
        [name for name in (DEFAULT_NAME, DEFAULT_NAME + INDEX_SUFFIX) if name in names][:1],
        [name for name in names if name.endswith(SUFFIX + INDEX_SUFFIX)],
        [name for name in names if name.endswith(SUFFIX)],
    ):
        if len(found) == 1 and "-of-" not in found[0]:
            return folder, found[0], folder.reader(found[0])
        if found:
            raise DecodeError(
                f"{show_location(path)} holds several checkpoints, or shards without their index "
                f"({printable(', '.join(found))}); name the file to load"
            )
    raise MissingFileError(
        f"{show_location(path)} holds no safetensors file or index; check the path"
    )


def _open(
    folder: Folder, name: str, reader: Reader, limits: Limits, key: bytes | None
) -> Checkpoint:
    if reader.read(0, len(MAGIC)) == MAGIC:
        return _open_message_file(folder, reader, limits, key)
    weight_map = None
    if name.endswith(".json"):
        metadata, weight_map, files = _read_index(reader, printable(name), limits)
        readers = {file: _shard_reader(folder, file) for file in files}
    else:
        readers = {name: reader}
    headers = {file: read_header(shard, printable(file), limits) for file, shard in readers.items()}
    if weight_map is None:
        metadata = headers[name].metadata
    spans = [(readers[file], header.size) for file, header in headers.items()]
    sizes = [shard.size - start for shard, start in spans]
    if MESSAGE not in metadata:
        if key is not None:
            raise DecodeError(
                f"key= was given and {printable(name)} is unsigned; save it with key="
            )
        for shard in readers.values():
            shard.watched = True  # no digest would notice
        return Checkpoint(_flat_message(headers, sizes, weight_map, limits), folder, spans, headers)
    try:
        head = base64.b64decode(metadata[MESSAGE], validate=True)
    except (ValueError, TypeError):
        raise CorruptError(f"{printable(name)} is damaged: its message is not base64") from None
    message = open_message(head, limits, key)
    if [(b.ref, b.size) for b in message.table.bodies] != [
        (body_ref(i), n) for i, n in enumerate(sizes)
    ]:
        raise CorruptError(
            f"the data of {printable(name)} is of another save; get all its files again"
        )
    return Checkpoint(message, folder, spans, headers)


def _shard_reader(folder: Folder, name: str) -> Reader:
    try:
        return folder.reader(name)
    except FileNotFoundError:
        raise _MissingShardError(
            f"the shard {printable(name)} is missing; get all the files"
        ) from None


def _open_message_file(
    folder: Folder, reader: Reader, limits: Limits, key: bytes | None
) -> Checkpoint:
    message = read_head(reader.open(0, reader.size), limits, key)
    size = message.head_size + message.table.attached_size()
    if reader.size < size:
        raise truncated(reader.size, size)
    if reader.size > size:
        raise CorruptError(
            "bytes follow the file's first message; read several with tensorpost.read"
        )
    checkpoint = Checkpoint(message, folder, [(reader, message.head_size)])
    message.attached = checkpoint.source
    return checkpoint


def _read_index(
    reader: Reader, name: str, limits: Limits
) -> tuple[dict[str, Any], dict[str, str], list[str]]:
    if reader.size > limits.max_tree_bytes:
        raise exceeded(limits, "max_tree_bytes", reader.size)
    index = parse_json(reader.read(0, reader.size), name)
    metadata, weight_map = index.get("metadata") or {}, index.get("weight_map")
    if not isinstance(metadata, dict) or not isinstance(weight_map, dict):
        raise CorruptError(
            f"{name} is not an index of shards: it has no weight_map; name its folder"
        )
    if any(
        isinstance(value, dict) and MESSAGE in value
        for value in index.values()
        if value is not metadata and value is not weight_map
    ):
        raise CorruptError(f"{name} is damaged: its metadata is misplaced; get it again")
    check_seal(index, "metadata", name)
    files = metadata.get(SHARDS, list(weight_map.values()))
    if not isinstance(files, list) or not all(map(is_plain_name, files)):
        raise CorruptError(
            f"{name} names a shard outside its own folder; such an index is not followed"
        )
    return metadata, weight_map, list(dict.fromkeys(files))


def _flat_message(
    headers: dict[str, Header], sizes: list[int], weight_map: dict[str, str] | None, limits: Limits
) -> Message:
    """Someone else's tensors, as a flat dict with no digests."""
    files = {file: position for position, file in enumerate(headers)}
    if weight_map is None:
        weight_map = {name: file for file, header in headers.items() for name in header.tensors}
    entries = []
    for name, file in weight_map.items():
        if not is_plain_name(file) or file not in headers or name not in headers[file].tensors:
            raise CorruptError(
                f"the index lists {printable(repr(name))}, and its shard lacks it; "
                "get all the files again"
            )
        spec, offset = headers[file].tensors[name]
        if headers[file].metadata.get("format") in ("np", "numpy"):
            spec = make_spec("numpy", spec.dtype, spec.shape)
        entries.append(Entry(spec, files[file], offset, spec.nbytes, None))
    for limit, needed in (
        ("max_arrays", len(entries)),
        ("max_bytes", sum(e.size for e in entries)),
    ):
        if needed > getattr(limits, limit):
            raise exceeded(limits, limit, needed)
    bodies = [
        BodyInfo(body_ref(i), size, CHUNK_SIZE, UNCHECKED, b"") for i, size in enumerate(sizes)
    ]
    root = pack({name: tree.indexed(tree.PLAIN, index) for index, name in enumerate(weight_map)})
    return Message(Table((), bodies, entries), root, False, 0)
