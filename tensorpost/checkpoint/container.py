"""`Checkpoint`: the open files of a stored value, as a container that the engine reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorpost.buffers.digests import UNCHECKED
from tensorpost.checkpoint.safetensors_header import MESSAGE, TENSOR_DIGESTS, Header
from tensorpost.engine import ReadContainer, outline_of
from tensorpost.errors import CorruptError, DecodeError, UsageError, printable
from tensorpost.storage.folders import Folder, Reader, file_errors
from tensorpost.transfer.source import Source, Stream
from tensorpost.wire.message import Message

READ_ADVICE = "check the path and your access to it"

Span = tuple[Reader, int]  # a body's file, and where in it the body starts


@dataclass
class Checkpoint(ReadContainer):
    """A checkpoint whose files are open, and whose headers are checked."""

    message: Message
    folder: Folder | None  # None for a file that the caller opened
    spans: list[Span]  # by body
    headers: dict[str, Header] = field(default_factory=dict)  # by file; none for a message file
    extent: tuple[int, int] | None = None  # of a value in one file: where it starts and stops
    ranks: list[Checkpoint] = field(default_factory=list)  # if all above is only their index
    unchecked_views: bool = False

    def readable(self) -> Message:
        """Return the message, with these files as its bodies.

        A message file's data is its attached body. Safetensors data are referenced bodies, so
        there the files are also the source.
        """
        files = _Files(self.folder, self.spans, self.unchecked_views)
        return self.message.with_bodies(files, files if self.headers else None)

    def messages(self) -> Sequence[Message]:
        return [self.readable()]

    def outline(self) -> object:
        return outline_of(self)

    @property
    def is_local(self) -> bool:
        return self.folder is not None and self.folder.is_local

    @property
    def metadata(self) -> dict[str, str]:
        """The files' metadata, without what tensorpost added."""
        pairs = (pair for header in self.headers.values() for pair in header.metadata.items())
        return {key: value for key, value in pairs if not key.startswith(MESSAGE)}

    @property
    def has_digests(self) -> bool:
        return all(body.algorithm != UNCHECKED for body in self.message.table.bodies)

    @property
    def is_followed(self) -> bool:
        """Whether more bytes come after this value in its file."""
        return self.extent is not None and self.extent[1] < self.spans[0][0].size

    @property
    def is_lone_shard(self) -> bool:
        """Whether this is one of our shards, opened without the index that has its message."""
        headers = list(self.headers.values())
        return len(headers) == 1 and not self.has_digests and TENSOR_DIGESTS in headers[0].metadata

    def refuse_lone_shard(self) -> None:
        if self.is_lone_shard:
            name = printable(next(iter(self.headers)))
            raise DecodeError(f"{name} is one shard, not to be checked alone; name its folder")

    def refuse_part(self) -> None:
        """Raise unless this is all that its file holds, and its files are all of it."""
        self.refuse_lone_shard()
        if self.is_followed:
            raise CorruptError(
                "bytes follow the file's first value; to read several, open the file and call "
                "tensorpost.load or tensorpost.read once for each"
            )

    def map_files(self) -> None:
        """Let views of the files go without a check of their digests, for `mmap=True`."""
        if self.message.signed or len(self.spans) < len(self.message.table.bodies):
            raise UsageError("mmap=True cannot be used on signed or referenced data; leave it out")
        if not self.is_local:
            raise UsageError("mmap=True needs the path of a file on this machine; leave it out")
        for part in (self, *self.ranks):
            part.unchecked_views = True


class _Files(Source):
    """The bodies of a checkpoint. A body's reference is the number of its file."""

    damage_advice = "the file is damaged, so get it again; `tensorpost verify` names the tensors"

    def __init__(self, folder: Folder | None, spans: list[Span], unchecked_views: bool) -> None:
        self._folder, self._spans = folder, spans
        self.is_local = folder is None or folder.is_local
        self._skips_digests_of_views = unchecked_views

    def view(self, ref: str) -> memoryview | None:
        if self._folder is None or not self.is_local:
            return None
        reader, offset = self._spans[int(ref or "0", 16)]
        with file_errors("map the file", READ_ADVICE):
            return reader.map()[offset:]

    def open(self, ref: str, start: int, stop: int) -> Stream:
        reader, offset = self._spans[int(ref or "0", 16)]
        return reader.open(offset + start, offset + stop)

    def stream_count(self, nbytes: int) -> int:
        return 1 if self._folder is None else self._folder.stream_count(nbytes)
