"""Reading and replacing the indexes of topics: in a `Store`, in this process, or on a server.

A topic's other files are ordinary bodies, which a `Provider` takes and a `Source` reads. An index
needs two things more. It is read afresh without knowing its size, and it is replaced only if it is
still the one that the writer read.
"""

from __future__ import annotations

import contextlib
import os
import time
from abc import ABC, abstractmethod

from tensorpost.buffers.buffer import buffer_of
from tensorpost.errors import ConflictError, ExpiredError, TransferError
from tensorpost.options import DEFAULT_TIMEOUT
from tensorpost.storage.folders import file_errors
from tensorpost.storage.store import Store
from tensorpost.transfer.http.client import Call, Client
from tensorpost.transfer.http.source import HttpSource
from tensorpost.transfer.memory import MemoryProvider, index_tag
from tensorpost.transfer.retry import Retry

MAX_INDEX_SIZE = 256 << 20
_LONGEST_UPLOAD = 3600  # seconds of silence, after which an unfinished file counts as abandoned
_ADVICE = "check the location and your access to it"


class Indexes(ABC):
    """The indexes in one place."""

    @abstractmethod
    def __str__(self) -> str:
        """Name the place, for errors."""

    @abstractmethod
    def read(
        self, name: str, most: int | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> bytes | None:
        """Return an index as it is now, or its first `most` bytes, or None if there is none.

        Raises:
            ForbiddenError: Access was refused, so it is not known whether the index exists.
        """

    @abstractmethod
    def replace(self, name: str, data: bytes | None, expected: bytes | None) -> None:
        """Store `data` if the index still is `expected`. None stands for no index, in both.

        Raises:
            ConflictError: Another writer has changed the index.
            ForbiddenError: Access was refused, or the index belongs to another peer of the server.
        """

    @abstractmethod
    def stamp(self, name: str) -> object:
        """Return a value that changes if this file is rewritten, or None if it is missing."""

    def tidy(self) -> None:  # noqa: B027 - optional
        """Remove the unfinished files of writers that were killed."""


def open_indexes(bodies: MemoryProvider | HttpSource | Store) -> Indexes:
    """Return the indexes that are kept beside these bodies."""
    if isinstance(bodies, Store):
        return _InStore(bodies)
    return _InProcess(bodies) if isinstance(bodies, MemoryProvider) else _OverHttp(bodies._client)


class _InProcess(Indexes):
    """The indexes of a `MemoryProvider`, or of a server in this process."""

    def __init__(self, provider: MemoryProvider) -> None:
        self._provider = provider

    def __str__(self) -> str:
        return "in this process"

    def read(
        self, name: str, most: int | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> bytes | None:
        with contextlib.suppress(ExpiredError):
            return bytes(self._provider._find(name).body)[:most]
        return None

    def replace(self, name: str, data: bytes | None, expected: bytes | None) -> None:
        body = None if data is None else buffer_of(data)
        self._provider._replace(name, body, index_tag(expected))

    def stamp(self, name: str) -> object:
        with contextlib.suppress(ExpiredError):
            return self._provider._find(name).body.size  # a body in memory never changes
        return None


class _InStore(Indexes):
    """The indexes in a folder or a bucket."""

    def __init__(self, store: Store) -> None:
        self._folder, self._shown = store._folder, store._shown

    def __str__(self) -> str:
        return self._shown

    def read(
        self, name: str, most: int | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> bytes | None:
        with file_errors(f"read {self}", _ADVICE):
            return self._folder.read_index(name, most)

    def replace(self, name: str, data: bytes | None, expected: bytes | None) -> None:
        with file_errors(f"write to {self}", _ADVICE):
            self._folder.replace(name, data, expected)

    def stamp(self, name: str) -> object:
        with file_errors(f"read {self}", _ADVICE), contextlib.suppress(FileNotFoundError):
            return self._folder.reader(name).version
        return None

    def tidy(self) -> None:
        with contextlib.suppress(Exception):  # a publisher may have no right to list
            self._folder.drop_abandoned(time.time(), grace=_LONGEST_UPLOAD)


class _OverHttp(Indexes):
    """The indexes behind a URL. Any web server can be read, and ours can also be written."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def __str__(self) -> str:
        return str(self._client.origin)

    def read(
        self, name: str, most: int | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> bytes | None:
        headers = {"Cache-Control": "no-cache"}
        if most is not None:
            headers["Range"] = f"bytes=0-{most - 1}"

        def attempt() -> bytes | None:
            with Call(self._client, timeout) as call:
                # Most caches ignore Cache-Control, but none has seen this query before.
                call.start("GET", name, {"fresh": os.urandom(8).hex()}, headers)
                if call.response.status in (404, 410, 416):
                    call.read_all(4096)  # so that the connection can be kept
                    return b"" if call.response.status == 416 else None  # an empty file
                call.expect(200, 206)
                return call.read_all(most or MAX_INDEX_SIZE)[:most]

        return Retry("reading the topic's index", timeout, awaits_server=True).call(attempt)

    def stamp(self, name: str) -> object:
        def attempt() -> object:
            with Call(self._client) as call:
                call.start("HEAD", name, {"fresh": os.urandom(8).hex()})
                if call.response.status in (404, 410):
                    return None
                call.expect(200)
                return call.header("Content-Length"), call.header("ETag")

        return Retry("checking a file", self._client.timeout, awaits_server=True).call(attempt)

    def replace(self, name: str, data: bytes | None, expected: bytes | None) -> None:
        # The condition is in the query, because caching proxies act on If-Match themselves.
        query, body = {"replaces": index_tag(expected)}, data or b""
        method, headers = "DELETE" if data is None else "PUT", {"Content-Length": str(len(body))}
        retry = Retry("publishing", self._client.timeout, awaits_server=True)

        def attempt() -> None:
            with Call(self._client) as call:
                call.start(method, f"indexes/{name}", query, headers, [body])
                call.expect(204)

        try:
            retry.call(attempt)
        except ConflictError:
            if not retry.failures or self.read(name) != data:  # or only our answer was lost
                raise
        except ExpiredError as error:
            raise TransferError(
                f"{error}; only a current tensorpost server takes versions by URL, so upgrade it, "
                "or publish to the folder that it serves"
            ) from None
