"""A folder behind an fsspec URL."""

from __future__ import annotations

import contextlib
import copy
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import quote

from tensorpost.buffers.memory import Bytes
from tensorpost.errors import (
    FileError,
    MissingExtraError,
    TransferError,
    UsageError,
    require,
    show_error,
)
from tensorpost.storage import s3
from tensorpost.storage.folders import (
    HUB_REPOSITORY,
    PARTIAL,
    Content,
    Folder,
    Listed,
    Permissions,
    Reader,
    content_of,
    is_web_url,
    partial_name,
    replaced,
    show_location,
    split_query,
)
from tensorpost.transfer.provider import conflict
from tensorpost.transfer.retry import Retry
from tensorpost.transfer.source import PieceStream, Stream

T = TypeVar("T")

_REQUEST_SIZE = 8 << 20
_HUB_REQUEST_SIZE = 32 << 20  # the hub limits the number of requests
_AZURE_BLOCKS = 45_000  # it takes 50,000
_VERSION_KEYS = "size", "ETag", "etag", "generation", "mtime", "created", "Last-Modified"

# A forked child must never finalize its parent's file systems. They share their sockets and their
# event loop's poll set, so closing one in the child makes the parent's next request hang.
_in_use: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_inherited: list[Any] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_in_use.values()))


class RemoteFolder(Folder):
    """A prefix in a bucket, a directory on a web server, or whatever else fsspec reaches."""

    is_local = False

    def __init__(self, url: str, storage_options: Mapping[str, object], timeout: float) -> None:
        self._url, self._query = split_query(url)
        self._options, self._timeout = dict(storage_options), timeout
        self._connect()
        protocols = self.fs.protocol
        self._protocols = {protocols} if isinstance(protocols, str) else set(protocols)
        self.can_rewrite_start = "s3" in self._protocols
        self.is_hub = "hf" in self._protocols
        self.is_immutable = False

    def _connect(self) -> None:
        core, shown = require("fsspec.core", "remote", "a URL"), show_location(self._url)
        try:
            self._fs, root = core.url_to_fs(self._url, **self._options)
        except ImportError as error:
            raise MissingExtraError(
                f"{shown} needs fsspec's package for its scheme, such as "
                f"`pip install s3fs` or `pip install gcsfs` ({show_error(error)})"
            ) from error
        except (ValueError, TypeError) as error:
            raise UsageError(f"cannot open {shown}: {show_error(error)}") from error
        self._root: str = root.rstrip("/")
        self._pid = os.getpid()
        _in_use[id(self._fs)] = self._fs

    @property
    def fs(self) -> Any:
        """The file system object. A forked process makes its own, as it lacks the loop's thread."""
        if self._pid != os.getpid():
            self._connect()
        return self._fs

    def pinned(self) -> Folder:
        """Pin a hub repository to one commit, so that no read has to ask if it has changed."""
        if not HUB_REPOSITORY.match(self._url) or self._url.startswith("hf://buckets/"):
            return self
        from huggingface_hub import HfApi

        self.fs.invalidate_cache()
        place = self.retried(lambda: self.fs.resolve_path(self._root))
        api, kind = HfApi(self.fs.endpoint, token=self.fs.token), place.repo_type
        commit = self.retried(
            lambda: api.repo_info(place.repo_id, repo_type=kind, revision=place.revision).sha
        )
        repository = place.repo_id if kind == "model" else f"{kind}s/{place.repo_id}"
        url = f"hf://{repository}@{commit}/{place.path_in_repo}"
        folder = RemoteFolder(url, self._options, self._timeout)
        folder.is_immutable = True
        return folder

    def path(self, name: str) -> str:
        return f"{self._root}/{name}{self._query}"

    def quoted(self, name: str) -> str:
        return quote(name) if is_web_url(self._url) else name

    def retried(self, request: Callable[[], T]) -> T:
        """Make a request, again and again while it fails in a way that may pass."""
        retry = Retry(f"reading {show_location(self._url)}", self._timeout)
        while True:
            try:
                with _plain_faults():
                    return request()
            except (ConnectionError, TimeoutError) as error:
                retry.pause(error)

    def info(self, name: str) -> dict[str, Any]:
        """Ask the file system about a file, bypassing its cache."""
        if not self.is_immutable:
            self.fs.invalidate_cache()
        return self.retried(lambda: dict(self.fs.info(self.path(name))))

    def reader(self, name: str) -> Reader:
        return _RemoteReader(self, name)

    def read_latest(self, name: str, most: int | None = None) -> bytes:
        path = self.path(name)
        if is_web_url(self._url):  # no cache has seen this query before
            path += f"{'&' if self._query else '?'}fresh={os.urandom(8).hex()}"
        self.fs.invalidate_cache()
        try:  # with `start`, s3fs makes one request, and does not ask for the size first
            return bytes(self.retried(lambda: self.fs.cat_file(path, start=0, end=most))[:most])
        except Exception as error:
            status = getattr(error, "status", None) or s3.status_of(error)
            if status == 416:  # no range fits an empty file
                return b""
            if status == 403 and not isinstance(error, PermissionError):
                raise PermissionError("the server answered 403") from error
            raise

    def replace(
        self,
        name: str,
        data: bytes | Content | None,
        expected: bytes | None,
        *,
        most: int | None = None,
        permissions: Permissions | None = None,
    ) -> None:
        if "s3" not in self._protocols:
            return super().replace(name, data, expected, most=most)
        fs, path = self.fs, self.path(name)
        # The tag is asked for before the bytes are compared, so it is never of a later version.
        condition = s3.ABSENT if expected is None else s3.unchanged(fs, path)
        if self.read_index(name, most) != expected:
            raise conflict(name)
        if data == expected:
            return
        if data is None:
            succeeded = s3.remove(fs, path, condition)
        else:
            pieces, size, final_start = content_of(data)
            succeeded = s3.upload(fs, path, pieces(), size, final_start, condition)
            # If only the answer was lost, the repeated request has met its own work.
            succeeded = succeeded or self.read_index(name, most) == data
        if not succeeded:
            raise conflict(name)

    def remove_version(self, name: str, seen: Reader) -> None:
        if "s3" not in self._protocols:
            return super().remove_version(name, seen)
        condition = s3.unchanged(self.fs, self.path(name))  # before the check, as in `replace`
        if seen.is_current():
            s3.remove(self.fs, self.path(name), condition)

    def _stake(self, claim: str, content: Content | None, permissions: Permissions | None) -> None:
        if content is None or "abfs" in self._protocols:
            content = content_of(b"")
        self.write(claim, content.pieces(), content.size)

    def _redeem(self, claim: str, name: str, content: Content | None) -> None:
        if content is not None and "abfs" not in self._protocols:
            return self._move(claim, name)
        self.info(claim)  # raises if it has been revoked
        if content is None:
            self.remove(name)
        else:
            self._write_blob(name, content.pieces(), content.size)

    def is_folder(self, name: str) -> bool:
        try:
            return bool(self.info(name)["type"] == "directory")
        except (FileNotFoundError, PermissionError):  # a writer may have no right to read
            return False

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
        if "s3" in self._protocols:
            condition = s3.ABSENT if exclusive else {}
            if not s3.upload(self.fs, self.path(name), pieces, size, final_start, condition):
                raise conflict(name)
        elif exclusive and name in self._names():
            raise conflict(name)
        elif "abfs" in self._protocols:
            self._write_blob(name, pieces, size)
        else:
            self._write_and_move(name, pieces, exclusive)

    def _write_blob(self, name: str, pieces: Iterable[Bytes], size: int) -> None:
        """Azure shows a blob when it is closed. Its `mv` only starts a copy, so it is not used."""
        block_size = max(_REQUEST_SIZE, 2 * size // _AZURE_BLOCKS)
        file = self.fs.open(self.path(name), "wb", block_size=block_size)
        try:
            for piece in pieces:
                file.write(bytes(piece))
            file.close()
        finally:
            file.closed = True  # or its finalizer would publish a part of the file

    def _write_and_move(self, name: str, pieces: Iterable[Bytes], exclusive: bool) -> None:
        """Use another name first, since an exception in `with fs.open()` publishes a file."""
        fs, partial = self.fs, partial_name()
        fs.makedirs(self._root, exist_ok=True)
        try:
            with fs.open(self.path(partial), "wb") as file:
                for piece in pieces:
                    file.write(bytes(piece))
            if exclusive and name in self._names():
                raise conflict(name)
            self._move(partial, name)
        finally:
            with contextlib.suppress(Exception):
                self.remove(partial)

    def _move(self, source: str, name: str) -> None:
        """Rename a file, or copy it where that is all that a rename does."""
        from fsspec import AbstractFileSystem

        # The inherited `mv` takes `[`, `*` and `?` for a pattern.
        move = self.fs.cp_file if type(self.fs).mv is AbstractFileSystem.mv else self.fs.mv
        move(self.path(source), self.path(name))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.path(name))

    def files(self) -> list[Listed]:
        files = [info for info in self._listing() if info["type"] == "file"]
        return [Listed(f["name"].rpartition("/")[2], f["size"], _modified(f)) for f in files]

    def folders(self) -> list[str]:
        paths = [f["name"].rstrip("/") for f in self._listing() if f["type"] == "directory"]
        return [path.rpartition("/")[2] for path in paths if path != self._root]

    def _listing(self) -> list[dict[str, Any]]:
        if not self.is_immutable:
            self.fs.invalidate_cache()
        try:
            return self.retried(lambda: list(self.fs.ls(self._root, detail=True)))
        except FileNotFoundError as error:
            if s3.status_of(error) == 404:  # an empty prefix gets a 200 from S3
                raise FileError(
                    f"the bucket of {show_location(self._url)} does not exist; check its name"
                ) from error
            return []

    def child(self, name: str) -> Folder:
        folder = copy.copy(self)
        first, mark, outer = self._url.partition("::")  # in a chain, the first link has the path
        if "://" not in first or not mark or "://" not in outer:
            first, mark, outer = self._url, "", ""
        folder._url = f"{first.rstrip('/')}/{name}{mark}{outer}"
        folder._root = f"{self._root}/{name}"
        return folder

    def _remove_folder(self) -> None:
        if "/" in self._root.strip("/") and "s3" not in self._protocols:  # never a bucket
            with contextlib.suppress(
                Exception
            ):  # object stores have no folders, and say so in many ways
                self.fs.rmdir(self._root)

    def drop_abandoned(self, before: float, *, grace: float = 0) -> int:
        before -= grace
        if "s3" in self._protocols:
            return s3.abort_uploads(self.fs, self._root, before)
        old = [f.name for f in self.files() if PARTIAL.fullmatch(f.name) and f.modified < before]
        for name in old:
            self.remove(name)
        return len(old)


class _RemoteReader(Reader):
    """Ranges of a file that can be replaced between any two requests."""

    def __init__(self, folder: RemoteFolder, name: str) -> None:
        info = folder.info(name)
        if info["type"] == "directory":
            raise IsADirectoryError(name)
        self._folder, self._name, self.size = folder, name, info["size"] or 0
        self.version = tuple(map(info.get, _VERSION_KEYS))
        self._is_watched = self._has_digests = False
        self._stops: set[int] = set()

    def is_current(self) -> bool:
        try:
            info = self._folder.info(self._name)
        except FileNotFoundError:
            return False
        return tuple(map(info.get, _VERSION_KEYS)) == self.version

    def watch(self, *, has_digests: bool) -> None:
        self._is_watched, self._has_digests = True, has_digests

    def open(self, start: int, stop: int) -> Stream:
        return PieceStream(self._pieces(start, min(stop, self.size)))

    def read(self, start: int, n: int) -> bytearray:
        stop = min(start + n, self.size)
        return bytearray(
            self._folder.retried(lambda: self._get(start, stop)) if start < stop else 0
        )

    def _pieces(self, start: int, stop: int) -> Iterator[Bytes]:
        """Yield a range. The file's version costs a request, so it is checked only where needed."""
        if stop in self._stops:  # a second try, perhaps after bytes that failed their digest
            self._check_version()
        if self._is_watched and self._has_digests:
            self._stops.add(stop)
        step = _HUB_REQUEST_SIZE if self._folder.is_hub else _REQUEST_SIZE
        for offset in range(start, stop, step):
            end = min(offset + step, stop)
            data = self._get(offset, end)
            if end == stop and not self._has_digests:  # this vouches for the earlier pieces too
                self._check_version()
            yield data
            if len(data) < end - offset:
                return

    def _get(self, start: int, stop: int) -> bytes:
        folder = self._folder
        options = {"cache_type": "none"} if folder.is_hub else {}  # or it would read ahead
        try:
            with _plain_faults():
                data: bytes = folder.fs.cat_file(
                    folder.path(self._name), start=start, end=stop, **options
                )
        except (ConnectionError, TimeoutError):
            raise
        except Exception:
            self._check_version()
            raise
        if len(data) > stop - start:  # fsspec's HTTP reader never checks for a 206
            raise TransferError("the server ignores Range requests; download the file first")
        if len(data) < stop - start:
            self._check_version()
        return data

    def _check_version(self) -> None:
        if self._is_watched and not self.is_current():
            raise replaced()


@contextlib.contextmanager
def _plain_faults() -> Iterator[None]:
    """Raise a fault that may pass as a ConnectionError or a TimeoutError.

    fsspec's HTTP file system calls any failure to reach a file a FileNotFoundError.
    """
    try:
        yield
    except Exception as error:
        fault = error.__cause__ if isinstance(error, FileNotFoundError) else error
        fault = getattr(fault, "os_error", fault)  # how aiohttp wraps a failure to connect
        status = getattr(fault, "status", None)
        kinds = {kind.__name__ for kind in type(fault).__mro__}
        if isinstance(status, int):
            if status in (408, 429) or status >= 500:
                raise ConnectionError(f"the server answered {status}") from error
            if isinstance(error, FileNotFoundError) and status != 404:  # S3 hides a 404 as a 403
                raise FileNotFoundError(f"the server answered {status}") from error
        elif fault and isinstance(fault, (ConnectionError, TimeoutError)):
            raise fault from None
        elif kinds & {
            "ServerConnectionError",
            "ClientOSError",
            "ClientPayloadError",
            "TimeoutError",
        }:
            raise ConnectionError(str(fault) or type(fault).__name__) from error
        elif fault and kinds & {"gaierror", "SSLError", "ClientConnectionError"}:
            raise fault from None
        raise


def _modified(info: dict[str, Any]) -> float:
    """Return when a file was last written. One of unknown age never counts as old."""
    for key in ("LastModified", "mtime", "last_modified", "created"):
        if isinstance(when := info.get(key), (datetime, int, float)):
            return when.timestamp() if isinstance(when, datetime) else when
    return float("inf")
