"""A folder behind an fsspec URL."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any

from tensorpost.buffers.memory import Bytes
from tensorpost.errors import MissingExtraError, TransferError, UsageError, require, show_error
from tensorpost.storage.folders import PARTIAL, Folder, Listed, Reader, partial_name, show_location
from tensorpost.transfer.source import PieceStream, Stream
from tensorpost.wire.table import is_ref

_REQUEST_SIZE = 8 << 20
_MAX_PARTS = 9000  # S3 takes 10,000


def _version(info: dict[str, Any]) -> list[Any]:
    return [info.get(key) for key in ("size", "ETag", "etag", "mtime", "created")]


class _RemoteReader(Reader):
    def __init__(self, fs: Any, path: str) -> None:
        fs.invalidate_cache()
        info = fs.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError(path)
        self._fs, self._path, self.size = fs, path, info["size"] or 0
        self._version = _version(info)

    def open(self, start: int, stop: int) -> Stream:
        return PieceStream(self._pieces(start, min(stop, self.size)))

    def _pieces(self, start: int, stop: int) -> Iterator[Bytes]:
        for offset in range(start, stop, _REQUEST_SIZE):
            n = min(_REQUEST_SIZE, stop - offset)
            data = self._fs.cat_file(self._path, start=offset, end=offset + n)
            if len(data) > n:  # fsspec's HTTP reader never checks for a 206
                raise TransferError("the server ignores Range requests; download the file first")
            if self.watched:
                self._fs.invalidate_cache()
                if _version(self._fs.info(self._path)) != self._version:
                    raise TransferError(
                        "the file was replaced while it was being read; load it again"
                    )
            yield data
            if len(data) < n:
                return


class RemoteFolder(Folder):
    is_local = False

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        core = require("fsspec.core", "remote", "a URL")
        try:
            self._fs, root = core.url_to_fs(url, **storage_options)
        except ImportError as error:
            raise MissingExtraError(
                f"{show_location(url)} needs fsspec's package for its scheme, such as "
                f"`pip install s3fs` or `pip install gcsfs` ({show_error(error)})"
            ) from error
        except (ValueError, TypeError) as error:
            raise UsageError(f"cannot open {show_location(url)}: {show_error(error)}") from error
        self._root: str = root.rstrip("/")
        protocols = self._fs.protocol
        self._is_s3 = "s3" in ([protocols] if isinstance(protocols, str) else protocols)

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def reader(self, name: str) -> Reader:
        return _RemoteReader(self._fs, self.path(name))

    def is_folder(self, name: str) -> bool:
        self._fs.invalidate_cache()
        return bool(self._fs.isdir(self.path(name)) and not self._fs.isfile(self.path(name)))

    def write(self, name: str, pieces: Iterable[Bytes], size: int) -> None:
        # Leaving `with fs.open(..., "wb")` by an exception would publish the partial file.
        if self._is_s3:
            block_size = max(_REQUEST_SIZE, size // _MAX_PARTS)
            file = self._fs.open(self.path(name), "wb", block_size=block_size, autocommit=False)
            try:
                _write_all(file, pieces)
                file.commit()
            except BaseException:
                with contextlib.suppress(Exception):
                    file.discard()
                file.closed = True  # or its finalizer would try to flush it
                raise
            return
        self._fs.makedirs(self._root, exist_ok=True)
        partial = partial_name()
        try:
            with self._fs.open(self.path(partial), "wb") as file:
                _write_all(file, pieces)
            self._fs.mv(self.path(partial), self.path(name))
        except BaseException:
            with contextlib.suppress(Exception):
                self.remove(partial)
            raise

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self.path(name))

    def files(self) -> list[Listed]:
        self._fs.invalidate_cache()
        try:
            listing = self._fs.ls(self._root, detail=True)
        except FileNotFoundError:
            return []
        files = [info for info in listing if info["type"] == "file"]
        return [Listed(f["name"].rpartition("/")[2], f["size"], self._modified(f)) for f in files]

    def _modified(self, info: dict[str, Any]) -> float:
        """File systems name it differently. A file of unknown age is never old."""
        for key in ("LastModified", "mtime", "last_modified", "created"):
            if isinstance(when := info.get(key), (datetime, int, float)):
                return when.timestamp() if isinstance(when, datetime) else when
        return float("inf")

    def drop_abandoned(self, before: float) -> int:
        if self._is_s3:
            return self._abort_uploads(before)
        old = [f.name for f in self.files() if PARTIAL.fullmatch(f.name) and f.modified < before]
        for name in old:
            self.remove(name)
        return len(old)

    def _abort_uploads(self, before: float) -> int:
        """S3 keeps, and bills, the parts of an upload that was never completed."""
        bucket, _, prefix = f"{self._root}/".partition("/")
        query, aborted = {"Bucket": bucket, "Prefix": prefix}, 0
        while True:
            page = self._fs.call_s3("list_multipart_uploads", **query)
            for upload in page.get("Uploads", []):
                which = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                if is_ref(upload["Key"][len(prefix) :]) and self._last_part(upload, which) < before:
                    self._fs.call_s3("abort_multipart_upload", **which)
                    aborted += 1
            if not page.get("IsTruncated"):
                return aborted
            query["KeyMarker"] = page.get("NextKeyMarker", "")
            query["UploadIdMarker"] = page.get("NextUploadIdMarker", "")

    def _last_part(self, upload: dict[str, Any], which: dict[str, str]) -> float:
        times = [
            part["LastModified"]
            for part in self._fs.call_s3("list_parts", **which).get("Parts", [])
        ]
        times += [upload["Initiated"]] if "Initiated" in upload else []
        return float(max((when.timestamp() for when in times), default="inf"))


def _write_all(file: Any, pieces: Iterable[Bytes]) -> None:
    for piece in pieces:
        file.write(piece)
    file.close()
