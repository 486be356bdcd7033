"""A folder of files that appear whole or not at all, on a disk or behind an fsspec URL."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tensorpost.buffers.digests import digest
from tensorpost.buffers.memory import Bytes
from tensorpost.buffers.threads import thread_count
from tensorpost.errors import (
    FileError,
    ForbiddenError,
    MissingFileError,
    TensorpostError,
    UsageError,
    printable,
    show_error,
    show_type,
)
from tensorpost.transfer.provider import conflict
from tensorpost.transfer.source import Stream

Location = str | os.PathLike[str]

_REMOTE_STREAMS = 4
_CLAIM_TRIES = 30
HUB_REPOSITORY = re.compile(
    r"hf://(?:(?:datasets|spaces|models|buckets)/)?[^/]+/[^/@]+(?:@(?:refs/\w+/)?[^/]+)?"
)

# A file that is still being written. Version 0.1 left such files with no machine's ID.
PARTIAL = re.compile(r"\.tensorpost-(?:(?P<machine>[0-9a-f]{8})-)?[0-9a-f]{16}\.partial")
CLAIM = re.compile(r"\.tensorpost-[0-9a-f]{8}\.claim-[0-9a-f]{16}")


class Listed(NamedTuple):
    """A file in a folder's listing."""

    name: str
    size: int
    modified: float


class Permissions(NamedTuple):
    """Who may use a file on a disk."""

    mode: int
    group: int


class Content(NamedTuple):
    """A file that is too large to hold, in the terms of `Folder.write`."""

    pieces: Callable[[], Iterable[Bytes]]  # it is called again if the file must be written again
    size: int
    final_start: Callable[[], bytes] | None = None


def content_of(data: bytes | Content) -> Content:
    return Content(lambda: [data], len(data)) if isinstance(data, bytes) else data


class ReplacedError(FileError):
    """A file was replaced or removed while it was being read."""


def replaced() -> ReplacedError:
    return ReplacedError("the file was replaced or removed while it was being read; load it again")


class Reader(ABC):
    """One version of a file.

    An open file on a disk keeps its content. Any other can be replaced under its reader, and
    then reads raise `ReplacedError` once `watch` has been called.
    """

    size: int
    version: tuple[object, ...]  # changes whenever the file does

    @abstractmethod
    def open(self, start: int, stop: int) -> Stream:
        """Return a stream of these bytes. After a fault, it is the caller that tries again."""

    @abstractmethod
    def read(self, start: int, n: int) -> bytearray:
        """Return these bytes, or fewer at the end of the file."""

    @abstractmethod
    def is_current(self) -> bool:
        """Tell whether the file's name still leads to this version."""

    def watch(self, *, has_digests: bool) -> None:  # noqa: B027 - optional
        """Make later reads raise `ReplacedError` if the file has been replaced."""

    def spare_descriptor(self) -> None:  # noqa: B027 - optional
        """Close the file between reads if descriptors are scarce, as with many shards."""

    def map(self) -> memoryview:
        """Map the whole file as copy-on-write memory."""
        raise UsageError("mmap=True needs a file on this machine; leave it out")


class Folder(ABC):
    """A folder whose files are replaced atomically."""

    is_local: bool
    can_rewrite_start: bool  # whether `write` takes `final_start`

    def stream_count(self, nbytes: int) -> int:
        """Return how many streams to read at once."""
        return thread_count(nbytes) if self.is_local else min(nbytes >> 24, _REMOTE_STREAMS)

    @abstractmethod
    def path(self, name: str) -> str: ...

    @abstractmethod
    def reader(self, name: str) -> Reader:
        """Open a file. Raise FileNotFoundError or IsADirectoryError if there is none."""

    @abstractmethod
    def read_latest(self, name: str, most: int | None = None) -> bytes:
        """Return a small file that is often replaced, or its first bytes, from one version."""

    def read_index(self, name: str, most: int | None = None) -> bytes | None:
        """Like `read_latest`, but return None for a missing file. Refused access still raises."""
        try:
            return self.read_latest(name, most)
        except FileNotFoundError:
            return None

    def replace(
        self,
        name: str,
        data: bytes | Content | None,
        expected: bytes | None,
        *,
        most: int | None = None,
        permissions: Permissions | None = None,
    ) -> None:
        """Store `data` if the file still is `expected`. None stands for no file, in both.

        The writer creates a claim, which is the new file under a name of its own. It then removes
        all other claims to `name`, checks the file once more, and renames its claim into place.
        Of two writers, the one that claimed later sees the other's claim, and removing it makes
        that writer's rename fail. So no rename follows a check that is out of date, and the claim
        of a writer that was killed or frozen stands in nobody's way.

        No two writers may store the same `data`, as it is how one recognizes its own success.
        With `most`, only that many of the file's first bytes are compared with `expected`.

        Raises:
            ConflictError: Another writer has changed the file.
        """
        permissions = permissions or self.permissions([name])
        content = None if data is None else content_of(data)
        for tries in range(_CLAIM_TRIES):
            found = self.read_index(name, most)
            if tries and data is not None and found == data:  # NFS may repeat a rename, and fail
                return
            if found != expected:
                break
            if data == expected:
                return
            claim = _claim_prefix(name) + os.urandom(8).hex()
            try:
                self._stake(claim, content, permissions)
                self.revoke_claims(name, spared=claim)
                if self.read_index(name, most) != expected:
                    break
                with contextlib.suppress(FileNotFoundError):  # a rival has revoked our claim
                    return self._redeem(claim, name, content)
            finally:
                with contextlib.suppress(Exception):  # the next writer tries again
                    self._revoke(claim)
            # Two writers may have revoked each other's claims, so each waits for a random time.
            time.sleep(os.urandom(1)[0] / 255 * min(0.002 * 2**tries, 0.5))
        raise conflict(name)

    def remove_version(self, name: str, seen: Reader) -> None:
        """Remove a file if it still is the version that `seen` reads.

        The removal goes through a claim, as in `replace`. So a writer that has replaced the file,
        called `revoke_claims` and then found its file there knows that it will stay.
        """
        for _ in range(_CLAIM_TRIES):
            claim = _claim_prefix(name) + os.urandom(8).hex()
            try:
                self._stake(claim, None, None)
                if not seen.is_current():
                    return
                with contextlib.suppress(FileNotFoundError):  # a rival has revoked our claim
                    return self._redeem(claim, name, None)
            finally:
                with contextlib.suppress(Exception):  # the next writer tries again
                    self._revoke(claim)
        raise conflict(name)

    def revoke_claims(self, name: str, spared: str | None = None) -> None:
        """Make every writer that has claimed `name` check the file again before it acts."""
        prefix = _claim_prefix(name)
        for claim in self._names():
            if claim.startswith(prefix) and claim != spared:
                self._revoke(claim)

    @abstractmethod
    def _stake(self, claim: str, content: Content | None, permissions: Permissions | None) -> None:
        """Create a claim."""

    @abstractmethod
    def _redeem(self, claim: str, name: str, content: Content | None) -> None:
        """Replace or remove `name`. Raises FileNotFoundError if the claim has been revoked."""

    def _revoke(self, claim: str) -> None:
        self.remove(claim)

    def _names(self) -> list[str]:
        return [file.name for file in self.files()]

    @abstractmethod
    def is_folder(self, name: str) -> bool: ...

    @abstractmethod
    def write(
        self,
        name: str,
        pieces: Iterable[Bytes],
        size: int,
        *,
        final_start: Callable[[], bytes] | None = None,
        permissions: Permissions | None = None,
        exclusive: bool = False,
    ) -> None:
        """Replace the file, or on any failure leave it as it was.

        Args:
            name: The file's name.
            pieces: Its content. Each piece is valid only until the next one is taken.
            size: About how many bytes there are.
            final_start: Called after the last piece, for the bytes that replace the first piece.
                This lets a header hold the digests of what follows it.
            permissions: For the new file. By default, those of the file that it replaces.
            exclusive: Raise ConflictError if the name is taken.
        """

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, if it exists."""

    @abstractmethod
    def files(self) -> list[Listed]:
        """List the files. A missing folder has none, but a missing bucket raises."""

    @abstractmethod
    def folders(self) -> list[str]:
        """List the names of the subfolders, with the errors of `files`."""

    @abstractmethod
    def child(self, name: str) -> Folder:
        """Return a subfolder, which need not exist yet."""

    def remove_if_empty(self) -> None:
        """Remove this folder, unless it holds anything but the claims of `replace`."""
        with contextlib.suppress(OSError):
            names = self._names()
            if all(map(CLAIM.fullmatch, names)):
                for claim in names:
                    self._revoke(claim)
                self._remove_folder()

    @abstractmethod
    def _remove_folder(self) -> None:
        """Remove this folder. Raises OSError unless it is empty."""

    @abstractmethod
    def drop_abandoned(self, before: float, *, grace: float = 0) -> int:
        """Remove unfinished writes that have been idle since `before`. Return how many.

        One whose writer cannot be proved dead must have been idle for `grace` seconds more.
        """

    def pinned(self) -> Folder:
        """Return a view of this folder as it is now, if the file system keeps old versions."""
        return self

    def quoted(self, name: str) -> str:
        """Escape a name that was read from a file, so that `reader` takes it literally."""
        return name

    def link_target(self, name: str) -> str | None:
        """Return the path that this name leads to, if it is a symbolic link."""
        return None

    def permissions(self, names: Iterable[str]) -> Permissions | None:
        """Return the permissions that these files have in common, if they have any."""
        return None


def machine_id() -> str:
    """Return this machine's ID. Processes with the same ID always see each other's locks."""
    boot = b""  # containers on different machines may have the same host name
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        boot = file.read()
    return short_hash(f"{socket.gethostname()} {boot!r}")


def short_hash(text: str) -> str:
    return digest(text.encode(errors="surrogatepass")).hex()[:8]


def _claim_prefix(name: str) -> str:
    return f".tensorpost-{short_hash(name)}.claim-"


def partial_name() -> str:
    return f".tensorpost-{machine_id()}-{os.urandom(8).hex()}.partial"


def is_plain_name(name: object) -> bool:
    """Tell whether an untrusted name stays inside its folder, on every system."""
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


def absolute(location: Location) -> str:
    """Make a path absolute, so that a later change of working directory does not affect it."""
    text = os.path.expanduser(as_text(location))
    # The working directory may have been deleted, so it is asked for only if it matters.
    if is_url(text) or os.path.isabs(text):
        return text
    with file_errors("find the working directory", "it may be deleted, so give an absolute path"):
        return os.path.join(os.getcwd(), text)


def is_web_url(text: str) -> bool:
    return re.match(r"([^/]*::)?https?://", text) is not None


def split_query(text: str) -> tuple[str, str]:
    """Split a web URL before its `?`. In any other location, `?` is part of a name."""
    base, mark, query = text.partition("?") if is_web_url(text) else (text, "", "")
    return base, mark + query


def split_location(location: Location) -> tuple[str, str]:
    """Return the folder and the file's name, which is empty if the location must be a folder."""
    text = as_text(location)
    if HUB_REPOSITORY.fullmatch(text) or re.fullmatch("https?://[^/]+", text):
        return text, ""  # nothing above these is a folder
    if is_url(text):
        text, query = split_query(text)
        scheme, _, rest = text.partition("://")
        folder, _, name = rest.rpartition("/")
        return f"{scheme}://{folder}{query}", name
    folder, name = os.path.split(text)
    return folder or os.curdir, name


def show_location(location: Location) -> str:
    """Format a location for an error. A URL loses its user, password and query."""
    text = as_text(location)
    return printable(re.sub(r"(?<=://)[^/]*@|\?.*", "", text) if is_url(text) else text, 400)


class CallbackError(Exception):
    """Carries an exception from the user's callback through `file_errors`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextlib.contextmanager
def file_errors(doing: str, advice: str) -> Iterator[None]:
    """Turn any error of a file system into a `FileError`, with no URL's secrets in it."""
    try:
        yield
    except TensorpostError:
        raise
    except CallbackError as wrapped:
        raise wrapped.error from None
    except Exception as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        kind = ForbiddenError if isinstance(error, PermissionError) else kind
        cause = re.sub(r"(https?://)(?:[^/\s]*@)?([^?\s]*)(\?\S*)?", r"\1\2", show_error(error))
        failure = kind(f"cannot {doing}: {cause}; {advice}")
        failure.errno = getattr(error, "errno", None)
        raise failure from error
