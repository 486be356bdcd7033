"""Where a topic is kept, and reading its indexes from there."""

from __future__ import annotations

import os
import re

from tensorpost.errors import CorruptError, DecodeError, UsageError, printable, restate, show_type
from tensorpost.mailbox.connection import Connection, connect
from tensorpost.options import DEFAULT_TIMEOUT
from tensorpost.storage.indexes import open_indexes
from tensorpost.storage.store import Store
from tensorpost.transfer.memory import MemoryProvider
from tensorpost.versions.index import Index, index_name
from tensorpost.versions.layout import read_index
from tensorpost.wire.header import HEADER_SIZE, SignatureError
from tensorpost.wire.limits import Limits

Place = MemoryProvider | Connection | Store
Location = Place | str | os.PathLike[str]

_SMALL_INDEX = 4096  # a larger one is read again only if its header, with its checksum, has changed
_HOST_AND_PORT = re.compile(r"(\w[\w.-]*|\[[0-9a-fA-F:]+\]):\d{2,5}/?")


class DamagedIndexError(CorruptError):
    """An index cannot be read, and the next publish will replace it."""


def open_place(location: Location, token: str | None) -> Place:
    if isinstance(location, str):
        if location.lower().startswith(("http://", "https://")):
            return connect(location, token=token)
        if _HOST_AND_PORT.fullmatch(location) and not os.path.isdir(location):
            raise UsageError(
                f'write "http://{location}" for a server, or "./{location}" for a folder'
            )
    if token is not None:
        raise UsageError("token= goes with a server's URL; leave it out")
    if isinstance(location, (str, os.PathLike)):
        return Store(location)
    if not isinstance(location, Place):
        raise UsageError(
            "versions are kept on a server or in a Store: pass serve(), connect(url), Store(url), "
            f"a URL or a folder, not a {show_type(type(location))}"
        )
    return location


class Topic:
    """A topic in a place. It remembers the last index that it saw of each rank."""

    def __init__(self, place: Place, name: str, key: bytes | None, limits: Limits) -> None:
        if not isinstance(name, str) or not name:
            raise UsageError('topic must be a name, such as "policy"')
        self.place, self.name, self.key, self.limits = place, name, key, limits
        self.indexes = open_indexes(place)
        self._seen: dict[int, tuple[bytes, Index]] = {}

    def __str__(self) -> str:
        return f"the topic {printable(repr(self.name))}"

    def read(self, rank: int, timeout: float = DEFAULT_TIMEOUT) -> Index | None:
        """Return a rank's index as it is now, or None if it has none.

        Raises:
            DamagedIndexError: The index is damaged.
            ForbiddenError: Access was refused.
        """
        name, seen = index_name(self.name, rank), self._seen.get(rank)
        if seen is not None and len(seen[0]) > _SMALL_INDEX:
            header = self.indexes.read(name, HEADER_SIZE, timeout)
            if header == seen[0][:HEADER_SIZE]:
                return seen[1]
        try:
            return self.parse(rank, self.indexes.read(name, None, timeout))
        except DamagedIndexError:  # on some file systems, a read can overlap the replacement
            return self.parse(rank, self.indexes.read(name, None, timeout))

    def parse(self, rank: int, data: bytes | None) -> Index | None:
        seen = self._seen.get(rank)
        if data is None or (seen is not None and data == seen[0]):
            return seen[1] if seen and data else None
        try:
            index = read_index(data, self.name, rank, self.key, self.limits)
        except DecodeError as error:
            name = index_name(self.name, rank)
            text = f"cannot read the index of {self} (the file {name}): {error}"
            if isinstance(error, CorruptError) and not isinstance(error, SignatureError):
                raise DamagedIndexError(f"{text}. The next publish replaces it") from None
            restate(error, text)
            raise
        self._seen[rank] = data, index
        return index
