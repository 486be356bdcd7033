"""`Store`: bodies as files, which outlive their sender."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta

from tensorpost.buffers.body import views_of
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.memory import Bytes
from tensorpost.errors import EncodeError, ExpiredError, UsageError
from tensorpost.options import DEFAULT_TIMEOUT
from tensorpost.storage.folders import Location, file_errors, show_location
from tensorpost.storage.opening import open_folder
from tensorpost.transfer.provider import Provider, is_kept
from tensorpost.transfer.source import Source, Stream
from tensorpost.wire.table import is_ref

_ADVICE = "check the location, its free space and your access to it"


class Store(Provider, Source):
    """A provider and a source on a folder or a bucket, whose arrays outlive their sender.

    Each body is one file, named by its reference ID, which appears whole or not at all. It stays
    until `release` or `expire`. A store keeps working in a forked process.

    Args:
        url: A folder's path, or an fsspec URL such as `s3://bucket/bodies`.
        storage_options: Options for fsspec's file system, such as credentials.

    Raises:
        MissingExtraError: The URL's scheme needs a package that is not installed.

    Example:
        ```python
        store = tp.Store("bodies")
        message = tp.encode(state, provider=store)
        state = tp.decode(message, source=store)
        store.release(message)
        ```
    """

    def __init__(
        self, url: Location, *, storage_options: Mapping[str, object] | None = None
    ) -> None:
        self._folder = open_folder(url, storage_options)
        self._shown = show_location(url)

    def offer(self, ref: str, body: Buffer, receivers: int | None) -> None:
        """Write a body. `encode` calls this."""
        if receivers is not None:
            raise EncodeError(
                "a Store cannot count receivers; leave out receivers=, and call release or expire"
            )
        with file_errors(f"write to {self._shown}", _ADVICE):
            self._folder.write(_name(ref), views_of(body, 0, body.size), body.size)

    def withdraw(self, ref: str) -> None:
        """Remove a body, if it is there."""
        with file_errors(f"remove from {self._shown}", _ADVICE):
            self._folder.remove(_name(ref))

    def open(self, ref: str, start: int, stop: int) -> Stream:
        """Return a stream of a body's bytes. `decode` calls this."""
        try:
            return self._folder.reader(_name(ref)).open(start, stop)
        except FileNotFoundError:
            raise ExpiredError(
                f"{self._shown} does not have the reference {ref[:8]}...: it was released or has "
                "expired, or source= is another store; send the value again"
            ) from None

    def view(self, ref: str) -> memoryview | None:
        """Map a body on a disk as copy-on-write memory. `decode(copy=False)` calls this."""
        if not self._folder.is_local:
            return None
        with file_errors(f"read from {self._shown}", _ADVICE), suppress(FileNotFoundError):
            return self._folder.reader(_name(ref)).map()
        return None  # `open` says that it has expired

    def wait(self, message: Bytes, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Return at once: `encode` has written a copy, so the arrays may change already."""

    def expire(self, older_than: float | timedelta) -> int:
        """Remove old bodies, and uploads that were abandoned. Other files are left alone,
        and so are the versions of a `Publisher`.

        Args:
            older_than: The least age, in seconds or as a `timedelta`.

        Returns:
            How many were removed.
        """
        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        if not isinstance(seconds, (int, float)) or not seconds >= 0:
            raise UsageError("older_than must be a timedelta, or a number of seconds of at least 0")
        before = time.time() - seconds
        with file_errors(f"clean {self._shown}", _ADVICE):
            old = [f.name for f in self._folder.files() if is_ref(f.name) and f.modified < before]
            old = [name for name in old if not is_kept(name)]
            for name in old:
                self._folder.remove(name)
            return len(old) + self._folder.drop_abandoned(before)

    def stats(self) -> dict[str, int]:
        """Return the number of live `references`, and their `bytes`."""
        with file_errors(f"list {self._shown}", _ADVICE):
            sizes = [file.size for file in self._folder.files() if is_ref(file.name)]
        return {"references": len(sizes), "bytes": sum(sizes)}

    def stream_count(self, nbytes: int) -> int:
        return self._folder.stream_count(nbytes)


def _name(ref: str) -> str:
    if not is_ref(ref):
        raise UsageError("a reference ID is 32 hexadecimal digits")
    return ref
