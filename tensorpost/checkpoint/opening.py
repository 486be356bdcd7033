"""Any checkpoint, ours or not, as a message and a source for its bodies."""

from __future__ import annotations

import base64
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorpost.buffers.body import CHUNK_SIZE
from tensorpost.buffers.digests import UNCHECKED
from tensorpost.checkpoint.index import is_index, read_index
from tensorpost.checkpoint.locating import Found, locate
from tensorpost.checkpoint.naming import body_ref
from tensorpost.checkpoint.ranks import RankIndex, read_rank_index
from tensorpost.checkpoint.safetensors_header import MESSAGE, TENSOR_DIGESTS, Header, read_header
from tensorpost.errors import CorruptError, DecodeError, MissingFileError, printable, warn
from tensorpost.message.streams import read_head
from tensorpost.options import DEFAULT_TIMEOUT
from tensorpost.storage.folders import (
    Folder,
    Location,
    Reader,
    file_errors,
    replaced,
    show_location,
)
from tensorpost.transfer.source import Source, Stream
from tensorpost.wire.header import MAGIC, truncated
from tensorpost.wire.limits import Limits, exceeded
from tensorpost.wire.message import Message, open_message
from tensorpost.wire.outline import read_outline
from tensorpost.wire.specs import make_spec
from tensorpost.wire.table import BodyInfo, Entry, Table
from tensorpost.wire.tree import ENTRY
from tensorpost.wire.tree_writer import TreeWriter

READ_ADVICE = "check the path and your access to it"

Span = tuple[Reader, int]  # a body's file, and where in it the body starts

_SNIFFED = 64
_LOCAL_TRIES, _REMOTE_TRIES = 1000, 5


class _Files(Source):
    """The bodies of a checkpoint. A body's reference is the number of its file."""

    damage_advice = "the file is damaged, so get it again; `tensorpost verify` names the tensors"

    def __init__(self, folder: Folder, spans: list[Span], unchecked_views: bool) -> None:
        self._folder, self._spans, self.is_local = folder, spans, folder.is_local
        self._skips_digests_of_views = unchecked_views

    def view(self, ref: str) -> memoryview | None:
        reader, offset = self._spans[int(ref or "0", 16)]
        with file_errors("map the file", READ_ADVICE):
            return reader.map()[offset:] if self.is_local else None

    def open(self, ref: str, start: int, stop: int) -> Stream:
        reader, offset = self._spans[int(ref or "0", 16)]
        return reader.open(offset + start, offset + stop)

    def stream_count(self, nbytes: int) -> int:
        return self._folder.stream_count(nbytes)


@dataclass
class Checkpoint:
    """A checkpoint whose files are open, and whose headers are checked."""

    message: Message
    folder: Folder
    spans: list[Span]  # by body
    headers: dict[str, Header] = field(default_factory=dict)  # by file; none for a message file
    rank_index: RankIndex | None = None  # if all above is only an index, of these:
    ranks: list[Checkpoint] = field(default_factory=list)

    def readable(self, unchecked_views: bool = False) -> Message:
        """The message, with these files as its bodies."""
        files = _Files(self.folder, self.spans, unchecked_views)
        return self.message.with_bodies(files, files if self.headers else None)

    def joined_messages(self, unchecked_views: bool = False) -> list[Message]:
        """The messages whose outlines the index of ranks joins."""
        assert self.rank_index is not None
        files = [rank.readable(unchecked_views) for rank in self.ranks]
        return [*files, *self.rank_index.values.values()]

    def outline(self) -> Any:
        if self.rank_index is None:
            return read_outline(self.message)
        return self.rank_index.join(list(map(read_outline, self.joined_messages())))

    @property
    def metadata(self) -> dict[str, str]:
        """The files' metadata, without what tensorpost added."""
        pairs = (pair for header in self.headers.values() for pair in header.metadata.items())
        return {key: value for key, value in pairs if not key.startswith(MESSAGE)}

    @property
    def has_digests(self) -> bool:
        return all(body.algorithm != UNCHECKED for body in self.message.table.bodies)

    @property
    def extent(self) -> tuple[int, int]:
        """Where a message starts and stops in its file."""
        body_start = self.spans[0][1]
        return body_start - self.message.head_size, body_start + self.message.table.attached_size()

    @property
    def is_followed(self) -> bool:
        """Whether this is a message with more bytes after it in its file."""
        return not self.headers and bool(self.spans) and self.extent[1] < self.spans[0][0].size

    def refuse_lone_shard(self) -> None:
        if len(self.headers) == 1 and not self.has_digests:
            ((name, header),) = self.headers.items()
            if TENSOR_DIGESTS in header.metadata:
                raise DecodeError(
                    f"{printable(name)} is one shard, not to be checked alone; name its folder"
                )

    def refuse_part(self) -> None:
        """Raise unless this is all that its file holds, and its files are all of it."""
        self.refuse_lone_shard()
        if self.is_followed:
            raise CorruptError(
                "bytes follow the file's first message; read several with tensorpost.read"
            )

    def messages(self, limits: Limits) -> Iterator[Checkpoint]:
        """This, and the messages after it in its file. A torn one raises `DecodeError`."""
        current = self
        yield current
        while current.is_followed:
            with file_errors("read the file", READ_ADVICE):
                current = _message_at(self.folder, (self.spans[0][0], current.extent[1]), limits)
            yield current


def open_checkpoint(
    path: Location,
    limits: Limits,
    key: bytes | None = None,
    options: Mapping[str, Any] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Checkpoint:
    """Open one version of a checkpoint, even while a save replaces it.

    A save removes the old shards only after the old index. So if the index is still in place when
    its shards are open, they are the right ones. If not, the opening starts again.
    """
    with file_errors(f"read {show_location(path)}", READ_ADVICE):
        found, checkpoint = _open_current(path, limits, key, options, timeout)
    for part in (checkpoint, *checkpoint.ranks):
        for reader, _ in part.spans:
            reader.watch(has_digests=part.has_digests)
    if found.passed_over:
        warn(
            UserWarning(
                f"{show_location(path)} holds both {printable(found.name)} and "
                f"{printable(found.passed_over)}, and the first is read; "
                "remove the one that is out of date, or name the file to load"
            )
        )
    return checkpoint


def _open_current(
    path: Location,
    limits: Limits,
    key: bytes | None,
    options: Mapping[str, Any] | None,
    timeout: float,
) -> tuple[Found, Checkpoint]:
    for tries in itertools.count(1):
        found = locate(path, options, timeout)
        try:
            if checkpoint := _open(found, limits, key):
                return found, checkpoint
        except Exception:
            if found.reader.is_current():
                raise
        if tries == (_LOCAL_TRIES if found.folder.is_local else _REMOTE_TRIES):
            break
    raise replaced()


def _open(found: Found, limits: Limits, key: bytes | None) -> Checkpoint | None:
    """None if the index has been replaced meanwhile."""
    folder, name, reader = found[:3]
    start = bytes(reader.read(0, _SNIFFED))
    if start.startswith(MAGIC):
        return _message_at(folder, (reader, 0), limits, key)
    index = read_index(reader, name, limits) if is_index(start, name) else None
    readers = {file: _open_shard(folder, file) for file in index.files} if index else {name: reader}
    if index and not reader.is_current():
        return None
    headers = {file: read_header(shard, printable(file), limits) for file, shard in readers.items()}
    metadata = index.metadata if index else headers[name].metadata
    spans = [(readers[file], header.size) for file, header in headers.items()]
    sizes = [shard.size - offset for shard, offset in spans]
    if MESSAGE in metadata:
        message = _saved_message(metadata[MESSAGE], printable(name), sizes, limits, key)
    elif key is None:
        message = _flat_message(headers, sizes, index.weight_map if index else {}, limits)
    else:
        raise DecodeError(f"key= was given and {printable(name)} is unsigned; save it with key=")
    checkpoint = Checkpoint(message, folder, spans, headers)
    if found.has_ranks:
        checkpoint.rank_index = read_rank_index(checkpoint.readable(), limits)
        for file in checkpoint.rank_index.files:
            rank = _open(Found(folder, file, _open_shard(folder, file)), limits, key)
            if rank is None or list(rank.headers) != [file] or not rank.has_digests:
                raise CorruptError(f"{printable(file)} is no rank's file; get all files again")
            checkpoint.ranks.append(rank)
    return checkpoint


def _open_shard(folder: Folder, name: str) -> Reader:
    try:
        reader = folder.reader(folder.quoted(name.removeprefix("./")))
    except FileNotFoundError:
        raise MissingFileError(
            f"the shard {printable(name)} is missing; get all the files"
        ) from None
    reader.spare_descriptor()
    return reader


class _HeadStream:
    """A file from some offset on, with no byte read before it is asked for."""

    def __init__(self, reader: Reader, offset: int) -> None:
        self._reader, self._offset = reader, offset

    def readinto(self, buffer: Any, /) -> int:
        data = self._reader.read(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def _message_at(
    folder: Folder, place: Span, limits: Limits, key: bytes | None = None
) -> Checkpoint:
    reader, offset = place
    message = read_head(_HeadStream(reader, offset), limits, key)
    size = message.head_size + message.table.attached_size()
    if reader.size - offset < size:
        raise truncated(reader.size - offset, size)
    return Checkpoint(message, folder, [(reader, offset + message.head_size)])


def _saved_message(
    text: Any, name: str, sizes: list[int], limits: Limits, key: bytes | None
) -> Message:
    """The message that `save` left in the metadata, whose bodies are the files' data."""
    try:
        head = base64.b64decode(text, validate=True)
    except (ValueError, TypeError):
        raise CorruptError(f"{name} is damaged: its message is not base64") from None
    message = open_message(head, limits, key)
    expected = [(body_ref(number), size) for number, size in enumerate(sizes)]
    if [(body.ref, body.size) for body in message.table.bodies] != expected:
        raise CorruptError(f"the data of {name} is of another save; get all its files again")
    return message


def _flat_message(
    headers: dict[str, Header], sizes: list[int], listed: dict[str, str], limits: Limits
) -> Message:
    """Someone else's tensors, as a flat dict with no digests."""
    files = {file: position for position, file in enumerate(headers)}
    # transformers also loads the tensors that a shard has and the index leaves out.
    held = {name: file for file, header in headers.items() for name in header.tensors}
    weight_map = listed | {name: file for name, file in held.items() if name not in listed}
    entries = []
    for name, file in weight_map.items():
        if not isinstance(file, str) or file not in headers or name not in headers[file].tensors:
            raise CorruptError(
                f"the index lists {printable(repr(name))}, and its shard lacks it; "
                "get all the files again"
            )
        spec, offset = headers[file].tensors[name]
        is_numpy = headers[file].metadata.get("format") in ("np", "numpy")
        if is_numpy and spec.dtype != "float4_e2m1fn_x2":  # only torch has that one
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
    tree = TreeWriter()
    tree.map_head(len(weight_map))
    for index, name in enumerate(weight_map):
        tree.text(name)
        tree.indexed(ENTRY, index)
    return Message(Table((), bodies, entries), tree.since(0))
