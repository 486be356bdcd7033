"""Open a checkpoint of any kind. `open_by_content` is the one place where kinds are told apart."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

from tensorpost.checkpoint.container import READ_ADVICE, Checkpoint
from tensorpost.checkpoint.index import is_index
from tensorpost.checkpoint.locating import Found, locate, warn_of_other_layout
from tensorpost.checkpoint.naming import DCP_INDEX, SUFFIX
from tensorpost.checkpoint.open_files import NAME, OpenFile
from tensorpost.checkpoint.options import StorageOptions
from tensorpost.checkpoint.ranks import open_ranks
from tensorpost.checkpoint.safetensors_files import (
    TELLING_BYTES,
    join_shards,
    open_safetensors,
    open_shards,
    refuse_key,
    starts_value,
)
from tensorpost.errors import UsageError, printable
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
from tensorpost.wire.header import MAGIC, truncated
from tensorpost.wire.limits import Limits

if TYPE_CHECKING:
    from tensorpost.checkpoint.foreign import Pickled

_SNIFFED = 64
_LOCAL_TRIES, _REMOTE_TRIES = 1000, 5


def open_checkpoint(
    path: Location,
    limits: Limits,
    key: bytes | None = None,
    options: StorageOptions = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Checkpoint | Pickled:
    """Open one version of the checkpoint at `path`, even while a save replaces it."""
    with file_errors(f"read {show_location(path)}", READ_ADVICE):
        for tries in itertools.count(1):
            found = locate(path, options, timeout)
            try:
                checkpoint = open_found(found, limits, key)
                break
            except Exception:
                if found.reader.is_current():
                    raise
            if tries == (_LOCAL_TRIES if found.folder.is_local else _REMOTE_TRIES):
                raise replaced()
    warn_of_other_layout(found, path)
    return checkpoint


def open_found(found: Found, limits: Limits, key: bytes | None) -> Checkpoint | Pickled:
    """Open the checkpoint that starts at this file, with all the files that it names."""
    checkpoint = open_by_content(found.folder, found.name, found.reader, limits, key)
    if not isinstance(checkpoint, Checkpoint):
        return checkpoint
    if found.has_ranks:
        checkpoint = open_ranks(found.folder, checkpoint, limits, key)
    for part in (checkpoint, *checkpoint.ranks):
        for reader, _ in part.spans:
            reader.watch(has_digests=part.has_digests)
    return checkpoint


def open_file(file: IO[bytes], limits: Limits, key: bytes | None) -> Checkpoint | Pickled:
    """Open the next value of a file that the caller has opened, and leave the file after it."""
    with file_errors("read the file", "it must be open for reading, in binary mode"):
        reader = OpenFile(file)
        if reader.read(0, 1):
            return open_by_content(None, NAME, reader, limits, key)
    raise EOFError("the file has no more values")


def open_by_content(
    folder: Folder | None, name: str, reader: Reader, limits: Limits, key: bytes | None
) -> Checkpoint | Pickled:
    """Tell a file's kind by its first bytes, and open it. An open file has no `folder`."""
    start = _telling_start(reader) if folder is None else bytes(reader.read(0, _SNIFFED))
    if start.startswith(MAGIC):
        return _open_message(folder, reader, limits, key, 0)
    if is_index(start, name):
        if folder is None:
            raise UsageError("this is JSON, as an index of shards is; pass the path of an index")
        return _open_index(folder, name, reader, limits, key)
    if not _is_pickled(start):
        return open_safetensors(folder, name, reader, limits, key)  # or say what else it is
    from tensorpost.checkpoint import foreign

    refuse_key(name, key)
    if folder is not None and name == DCP_INDEX:
        return foreign.open_dcp_folder(folder, show_location(folder.path("")), limits)
    if isinstance(reader, OpenFile) and not start.startswith(b"PK"):  # another pickle may follow
        return foreign.read_pickle(reader.hand_back(len(start)), start, limits)
    reader.watch(has_digests=False)
    return foreign.open_pickle(reader, printable(name), folder, limits)


def _is_pickled(start: bytes) -> bool:
    if starts_value(start):
        return False
    from tensorpost.checkpoint.foreign import is_pickle_file  # most programs never need it

    return is_pickle_file(start)


def _telling_start(reader: Reader) -> bytes:
    """Read no more of an open file than tells its kind, since the rest may be the next value's."""
    for size in range(4, _SNIFFED + 1):
        start = bytes(reader.read(0, size))
        # A header's length may begin as a pickle does. It is under 2**27, and a brace follows it.
        may_be_ours = MAGIC.startswith(start) or (
            start[3:4] < b"\x08" and b"\0\0\0\0{".startswith(start[4:])
        )
        if len(start) < size or starts_value(start) or (not may_be_ours and _is_pickled(start)):
            break
    return start


def _open_index(
    folder: Folder, name: str, reader: Reader, limits: Limits, key: bytes | None
) -> Checkpoint | Pickled:
    index, shards = open_shards(folder, name, reader, limits)
    others = (shard for file, shard in shards.items() if not file.endswith(SUFFIX))
    first = next(others, None)
    if first is None or not _is_pickled(bytes(first.read(0, _SNIFFED))):
        return join_shards(folder, name, index, shards, limits, key)
    from tensorpost.checkpoint.foreign import open_pickle_shards

    refuse_key(name, key)
    for shard in shards.values():
        shard.watch(has_digests=False)
    return open_pickle_shards(shards, index.weight_map, printable(name), folder, limits)


def values_in_file(first: Checkpoint, limits: Limits) -> Iterator[Checkpoint]:
    """Yield `first`, and the values after it in its file. A torn one raises `DecodeError`."""
    current, folder, reader = first, first.folder, first.spans[0][0]
    yield current
    while current.extent is not None and current.is_followed:
        offset = current.extent[1]
        with file_errors("read the file", READ_ADVICE):
            start = bytes(reader.read(offset, TELLING_BYTES))
            if starts_value(start) and not start.startswith(MAGIC):
                name = next(iter(first.headers), NAME)
                current = open_safetensors(folder, name, reader, limits, None, offset)
            else:
                current = _open_message(folder, reader, limits, None, offset)
        yield current


class _HeadStream:
    """A file from some offset on. No byte is read before it is asked for."""

    def __init__(self, reader: Reader, offset: int) -> None:
        self._reader, self._offset = reader, offset

    def readinto(self, buffer: memoryview, /) -> int:
        data = self._reader.read(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def _open_message(
    folder: Folder | None, reader: Reader, limits: Limits, key: bytes | None, offset: int
) -> Checkpoint:
    message = read_head(_HeadStream(reader, offset), limits, key)
    stop = offset + message.head_size + message.table.attached_size()
    if isinstance(reader, OpenFile):
        reader.end_at(stop)
    if reader.size < stop:
        raise truncated(reader.size - offset, stop - offset)
    return Checkpoint(message, folder, [(reader, offset + message.head_size)], {}, (offset, stop))
