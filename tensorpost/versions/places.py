"""Where a topic is kept: in a provider of this process, behind a URL, or in a `Store`.

Its messages are ordinary bodies. Only its index needs more than a `Provider` and a `Source` offer:
to be read afresh, without knowing its size, and to be replaced.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from abc import ABC, abstractmethod
from typing import Any

from tensorpost.buffers.buffer import buffer_of
from tensorpost.errors import (
    CorruptError,
    DecodeError,
    ExpiredError,
    TransferError,
    UsageError,
    printable,
    restate,
    show_type,
)
from tensorpost.mailbox.connection import Connection, connect
from tensorpost.mailbox.sending import command
from tensorpost.storage.folders import file_errors
from tensorpost.storage.store import Store
from tensorpost.transfer.http.client import Call
from tensorpost.transfer.memory import MemoryProvider
from tensorpost.transfer.retry import Retry
from tensorpost.versions.index import Index, index_name, pack_index, read_index
from tensorpost.wire.header import HEADER_SIZE, SignatureError

Location = MemoryProvider | Connection | Store | str | os.PathLike[str]

MAX_INDEX_SIZE = 256 << 20
_SMALL_INDEX = 4096  # a larger one is read again only if its header, with its checksum, has changed
_TRIES = 4
_HOST_AND_PORT = re.compile(r"(\w[\w.-]*|\[[0-9a-fA-F:]+\]):\d{2,5}/?")
_LONGEST_UPLOAD = 3600  # seconds of silence, after which an unfinished file counts as abandoned


class Place(ABC):
    """`bodies` is the provider and the source of the messages."""

    bodies: MemoryProvider | Connection | Store

    @abstractmethod
    def __str__(self) -> str:
        """Its name in an error."""

    @abstractmethod
    def read(self, name: str, most: int | None, timeout: float) -> bytes | None:
        """A file as it is now, or its first bytes. None if there is no such file."""

    def replace(self, name: str, data: bytes) -> None:
        self.bodies.offer(name, buffer_of(data), None)

    def tidy(self) -> None:  # noqa: B027 - optional
        """Remove the unfinished files of writers that were killed."""


class _InProcess(Place):
    bodies: MemoryProvider

    def __str__(self) -> str:
        return "in this process"

    def read(self, name: str, most: int | None, timeout: float) -> bytes | None:
        with contextlib.suppress(ExpiredError):
            return bytes(self.bodies._find(name).body)[:most]
        return None


class _InStore(Place):
    bodies: Store

    def __str__(self) -> str:
        return self.bodies._shown

    def read(self, name: str, most: int | None, timeout: float) -> bytes | None:
        advice = "check the location and your access to it"
        with (
            file_errors(f"read {self.bodies._shown}", advice),
            contextlib.suppress(FileNotFoundError),
        ):
            return self.bodies._folder.read_latest(name, most)
        return None

    def tidy(self) -> None:
        with contextlib.suppress(Exception):  # a publisher may have no right to list
            self.bodies._folder.drop_abandoned(time.time(), grace=_LONGEST_UPLOAD)


class _OverHttp(Place):
    bodies: Connection

    def __str__(self) -> str:
        return str(self.bodies._client.origin)

    def read(self, name: str, most: int | None, timeout: float) -> bytes | None:
        def attempt() -> bytes | None:
            headers = {"Cache-Control": "no-cache"}
            if most is not None:
                headers["Range"] = f"bytes=0-{most - 1}"
            with Call(self.bodies._client, timeout) as call:
                # Most caches ignore that header, but none has seen this query before.
                call.start("GET", name, {"fresh": os.urandom(8).hex()}, headers)
                if call.response.status in (404, 410):
                    call.read_all(_SMALL_INDEX)  # so that the connection can be kept
                    return None
                call.expect(200, 206)
                return call.read_all(most or MAX_INDEX_SIZE)[:most]

        return Retry("reading the topic's index", timeout, awaits_server=True).call(attempt)

    def replace(self, name: str, data: bytes) -> None:
        try:
            command(self.bodies._client, "publishing", "PUT", name, None, data)
        except ExpiredError as error:
            raise TransferError(
                f"{error}; only a current tensorpost server takes versions by URL, so upgrade it, "
                "or publish to the folder that it serves"
            ) from None


def open_place(location: Location, token: str | None) -> Place:
    bodies: Any = location
    if isinstance(location, str) and location.lower().startswith(("http://", "https://")):
        bodies = connect(location, token=token)
    elif (
        isinstance(location, str)
        and _HOST_AND_PORT.fullmatch(location)
        and not os.path.isdir(location)
    ):
        raise UsageError(f'write "http://{location}" for a server, or "./{location}" for a folder')
    elif token is not None:
        raise UsageError("token= goes with a server's URL; leave it out")
    elif isinstance(location, (str, os.PathLike)):
        bodies = Store(location)
    for kind, cls in (MemoryProvider, _InProcess), (Connection, _OverHttp), (Store, _InStore):
        if isinstance(bodies, kind):
            place: Place = cls()
            place.bodies = bodies
            return place
    raise UsageError(
        "versions are kept on a server or in a Store: pass serve(), connect(url), Store(url), "
        f"a URL or a folder, not a {show_type(type(location))}"
    )


class Topic:
    """A topic's indexes in a place. It remembers the last that it saw of each."""

    def __init__(self, place: Place, name: str, key: bytes | None, limits: Any = None) -> None:
        if not isinstance(name, str) or not name:
            raise UsageError('topic must be a name, such as "policy"')
        self.place, self.name, self.key, self.limits = place, name, key, limits
        self._seen: dict[int, tuple[bytes, Index]] = {}

    def __str__(self) -> str:
        return f"the topic {printable(repr(self.name))}"

    def read(self, rank: int, timeout: float, tries: int = _TRIES) -> Index | None:
        """A rank's index. If it has not changed, this is the same object as before."""
        name, seen = index_name(self.name, rank), self._seen.get(rank)
        is_large = seen is not None and len(seen[0]) > _SMALL_INDEX
        if (
            seen
            and is_large
            and self.place.read(name, HEADER_SIZE, timeout) == seen[0][:HEADER_SIZE]
        ):
            return seen[1]
        data = self.place.read(name, None, timeout)
        if data is None:
            return None
        if seen and data == seen[0]:
            return seen[1]
        try:
            index = read_index(data, self.name, rank, self.key, self.limits)
        except DecodeError as error:
            if isinstance(error, CorruptError) and not isinstance(error, SignatureError) and tries:
                return self.read(rank, timeout, tries - 1)  # it may have been replaced meanwhile
            restate(error, f"cannot read the index of {self} (the file {name}): {error}")
            raise
        is_stale = seen and index.series == seen[1].series and index.turn < seen[1].turn
        if seen and is_stale and self.key is None:  # with a key, the subscriber refuses it
            return seen[1]
        self._seen[rank] = data, index
        return index

    def write(self, index: Index) -> None:
        data = pack_index(index, self.key)
        self.place.replace(index_name(self.name, index.rank), data)
        self._seen[index.rank] = data, index
