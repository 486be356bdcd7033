"""A folder of files that appear whole or not at all, on a disk or behind an fsspec URL."""

from __future__ import annotations

import contextlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tensorpost.buffers.memory import Bytes
from tensorpost.buffers.threads import thread_count
from tensorpost.errors import (
    FileError,
    MissingFileError,
    TensorpostError,
    UsageError,
    printable,
    show_error,
    show_type,
)
from tensorpost.transfer.source import Stream

Location = str | os.PathLike[str]

_REMOTE_STREAMS = 4
PARTIAL = re.compile(r"\.tensorpost-[0-9a-f]{16}\.partial")


class Listed(NamedTuple):
    name: str
    size: int
    modified: float


class Reader(ABC):
    """A file as it was when it was opened, where the file system allows that."""

    size: int
    watched = False  # whether a read must fail if the file has been replaced

    @abstractmethod
    def open(self, start: int, stop: int) -> Stream: ...

    def read(self, start: int, n: int) -> bytearray:
        """Short only at the end of the file."""
        data = bytearray(max(0, min(n, self.size - start)))
        stream, done = self.open(start, start + len(data)), 0
        while done < len(data) and (count := stream.readinto(memoryview(data)[done:])):
            done += count
        del data[done:]
        return data


class Folder(ABC):
    is_local: bool

    def stream_count(self, nbytes: int) -> int:
        return thread_count(nbytes) if self.is_local else min(nbytes >> 24, _REMOTE_STREAMS)

    @abstractmethod
    def path(self, name: str) -> str: ...

    @abstractmethod
    def reader(self, name: str) -> Reader:
        """Raises FileNotFoundError or IsADirectoryError if there is no such file."""

    @abstractmethod
    def is_folder(self, name: str) -> bool: ...

    @abstractmethod
    def write(self, name: str, pieces: Iterable[Bytes], size: int) -> None:
        """Replace the file, or on any failure leave it as it was."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """A missing file is no error."""

    @abstractmethod
    def files(self) -> list[Listed]: ...

    def sole_writer(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Refuse a second writer of several files under this name, where locks exist."""
        return contextlib.nullcontext()

    @abstractmethod
    def drop_abandoned(self, before: float) -> int:
        """Remove writes that were begun before this time and never finished."""


def partial_name() -> str:
    return f".tensorpost-{os.urandom(8).hex()}.partial"


def is_plain_name(name: object) -> bool:
    """Whether a name that a stranger chose stays inside its folder, on every system."""
    return (
        isinstance(name, str)
        and name.isprintable()
        and name.strip(". ") != ""
        and not re.search(r"[/\\:]", name)
    )


def as_text(location: Location) -> str:
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"expected a path or a URL, not this {show_type(type(location))}")
    return text.removeprefix("file://")


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.:-]+://", text) is not None


def open_folder(location: Location, storage_options: Mapping[str, Any] | None = None) -> Folder:
    text = as_text(location)
    if is_url(text):
        from tensorpost.storage.remote_folder import RemoteFolder

        return RemoteFolder(text, storage_options or {})
    from tensorpost.storage.local_folder import LocalFolder

    return LocalFolder(text)


def split_location(location: Location) -> tuple[str, str]:
    """The folder and the file's name."""
    text = as_text(location)
    if is_url(text):
        scheme, _, rest = text.partition("://")
        folder, _, name = rest.rpartition("/")
        return f"{scheme}://{folder}", name
    folder, name = os.path.split(text)
    return folder or os.curdir, name


def show_location(location: Location) -> str:
    """Without a user, a password or a query, which may be secrets."""
    text = as_text(location)
    return printable(re.sub(r"(?<=://)[^/]*@|\?.*", "", text) if is_url(text) else text, 400)


class CallbackError(Exception):
    """Carries an exception from the user's callback through `file_errors`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextlib.contextmanager
def file_errors(doing: str, advice: str) -> Iterator[None]:
    """File systems raise errors of many kinds; users get one."""
    try:
        yield
    except TensorpostError:
        raise
    except CallbackError as wrapped:
        raise wrapped.error from None
    except Exception as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        failure = kind(f"cannot {doing}: {show_error(error)}; {advice}")
        failure.errno = getattr(error, "errno", None)
        raise failure from error
