"""`tensorpost serve` and `tensorpost get`: files, byte for byte.

The server offers a manifest under a fixed reference. It maps each file's name to a message whose
one body is that file, so its digests tell `get` which chunks an earlier attempt left whole.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.buffer import Buffer, buffer_of
from tensorpost.buffers.digests import digest
from tensorpost.buffers.memory import Bytes
from tensorpost.checkpoint.naming import INDEX_SUFFIX, SUFFIX
from tensorpost.cli.output import OK, emit, show_size, wants_bar
from tensorpost.errors import (
    CorruptError,
    ExpiredError,
    MissingFileError,
    TransferError,
    UsageError,
)
from tensorpost.message.decoder import decode
from tensorpost.message.encoder import encode
from tensorpost.options import DEFAULT_TIMEOUT
from tensorpost.storage.folders import file_errors, is_plain_name, show_location
from tensorpost.storage.local_folder import LocalFolder, flush_to_disk
from tensorpost.transfer.chunks import DamagedChunkError, Job, Target
from tensorpost.transfer.download import Controls, download, reporter, shifted
from tensorpost.transfer.retry import Retry
from tensorpost.transfer.source import Source
from tensorpost.wire.message import open_message
from tensorpost.wire.table import BodyInfo

_MANIFEST = "0" * 32
_MAX_MANIFEST = 1 << 30
_LONGEST_TTL = 2_000_000


def _credentials(arguments: argparse.Namespace) -> dict[str, str]:
    return {name: getattr(arguments, name) for name in ("token", "certfile", "keyfile", "cafile")}


def _files_under(root: Path) -> dict[str, Path]:
    if root.is_file():
        return {root.name: root}
    files = {
        path.relative_to(root).as_posix(): path
        for path in sorted(root.rglob("*"))
        if path.is_file()
    }
    files = {name: path for name, path in files.items() if "/." not in f"/{name}"}
    if not files:
        raise MissingFileError(
            f"{show_location(root)} is no file or folder of files; for shards, name their folder"
        )
    return files


def serve_files(arguments: argparse.Namespace) -> int:
    from tensorpost.mailbox.server import serve
    from tensorpost.transfer.http.sockets import is_loopback

    if not (
        is_loopback(arguments.host) or arguments.token or arguments.cafile or arguments.insecure
    ):
        raise UsageError(
            "beyond loopback, set TENSORPOST_TOKEN on both sides, or pass --cafile or --insecure"
        )
    root = Path(arguments.path)
    files = _files_under(root)
    if not all(is_plain_name(step) for name in files for step in name.split("/")):
        raise UsageError("a file's name has a colon, a backslash or a control character; rename it")
    options = {"insecure": arguments.insecure, "ttl": _LONGEST_TTL, **_credentials(arguments)}
    with serve(arguments.host, arguments.port, **options) as server:
        buffers = {name: Buffer.from_file(path) for name, path in files.items()}
        messages = {name: encode(b, provider=server, inline_limit=0) for name, b in buffers.items()}
        server.offer(
            _MANIFEST, buffer_of(encode({"folder": root.is_dir(), "files": messages})), None
        )
        size = sum(buffer.size for buffer in buffers.values())
        lines = [
            f"serving {show_size(size)} at {server.url}",
            f"on the other side: tensorpost get {server.url}",
        ]
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            emit(arguments, {"url": server.url, "files": list(files), "nbytes": size}, lines)
            while True:
                time.sleep(3600)
    return OK


def get_files(arguments: argparse.Namespace) -> int:
    from tensorpost.transfer.http.client import Call, Client
    from tensorpost.transfer.http.source import HttpSource

    client = Client(arguments.url, timeout=DEFAULT_TIMEOUT, **_credentials(arguments))

    def manifest() -> tuple[bool, dict[str, BodyInfo]]:
        with Call(client) as call:
            call.start("GET", _MANIFEST)
            call.expect(200)
            data = call.read_all(_MAX_MANIFEST)
        try:
            return _read_manifest(decode(data))
        except CorruptError as error:
            raise ConnectionError(str(error)) from None

    try:
        is_folder, files = Retry("the download", client.timeout).call(manifest)
    except ExpiredError:
        raise TransferError(
            f"{client.origin} is not a `tensorpost serve`, or is still starting"
        ) from None
    root = Path(arguments.target)
    if is_folder and root.is_file():
        raise UsageError(
            f"the server has a folder, and {show_location(root)} is a file; name a folder"
        )
    into_folder = is_folder or root.is_dir() or arguments.target.endswith("/")
    paths = {name: root / name if into_folder else root for name in files}
    total, done, fetched = sum(body.size for body in files.values()), 0, 0
    finished, served = [], set(paths.values())
    with reporter(wants_bar(), total) as report:
        for name, body in files.items():
            partial, count = _complete(paths[name], body, HttpSource(client), shifted(report, done))
            done, fetched = done + body.size, fetched + count
            finished.append((partial, paths[name]))
    # Nothing is replaced until all has come, and an index goes after its shards.
    for partial, path in sorted(finished, key=lambda pair: pair[1].name.endswith(INDEX_SUFFIX)):
        os.replace(partial, path)
        shadow = path.with_name(path.name.removesuffix(INDEX_SUFFIX))
        if shadow.name.endswith(SUFFIX) and shadow not in served:
            shadow.unlink(missing_ok=True)  # `load` would take it before the new index
        LocalFolder(str(path.parent)).sync()
    result = {
        "files": [str(path) for path in paths.values()],
        "nbytes": total,
        "downloaded": fetched,
    }
    emit(
        arguments,
        result,
        [f"{show_size(total)} in {root}, verified; {show_size(fetched)} downloaded"],
    )
    return OK


def _read_manifest(manifest: object) -> tuple[bool, dict[str, BodyInfo]]:
    match manifest:
        case {"folder": bool(is_folder), "files": dict(files)} if is_folder or len(files) == 1:
            if all(isinstance(n, str) and all(map(is_plain_name, n.split("/"))) for n in files):
                tables = {name: open_message(message).table for name, message in files.items()}
                if all(len(table.bodies) == 1 for table in tables.values()):
                    return is_folder, {name: table.bodies[0] for name, table in tables.items()}
    raise TransferError(
        "the server's list of files is not valid, or leads outside the target folder"
    )


def _missing_chunks(path: Path, body: BodyInfo) -> list[int]:
    chunks = range(-(-body.size // body.chunk_size))
    with open(path, "rb") as file:
        return [
            c
            for c in chunks
            if digest(file.read(body.chunk_size), body.algorithm) != body.digest(c)
        ]


class _FileWriter(ByteWriter):
    """Writes one chunk of a download to its place in a file."""

    __slots__ = ("_lock", "_start")

    def __init__(self, file: io.BufferedRandom, lock: threading.Lock, start: int) -> None:
        super().__init__(file, None)
        self._lock, self._start = lock, start

    def write(self, offset: int, data: Bytes) -> None:
        with self._lock, file_errors("write the download", "free some space, and run it again"):
            self.value.seek(self._start + offset)
            self.value.write(data)


def _complete(
    path: Path, body: BodyInfo, source: Source, report: Callable[[int], object]
) -> tuple[Path, int]:
    """Return a file that is whole, and how many bytes had to be downloaded."""
    if path.is_file() and path.stat().st_size == body.size and not _missing_chunks(path, body):
        return path, 0
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.touch()
    with open(partial, "r+b") as file:
        if partial.stat().st_size > body.size:
            file.truncate(body.size)
        starts = [chunk * body.chunk_size for chunk in _missing_chunks(partial, body)]
        lock = threading.Lock()
        targets: list[Target] = [
            (start, min(start + body.chunk_size, body.size), _FileWriter(file, lock, start))
            for start in starts
        ]
        count = sum(stop - start for start, stop, _ in targets)
        if targets:
            controls = Controls(lambda n, _: report(body.size - count + n))
            try:
                download([Job(body, source, targets)], controls)
            except DamagedChunkError:
                raise CorruptError(
                    f"{show_location(path.name)} has changed on the server; serve it again"
                ) from None
        file.flush()
        flush_to_disk(file.fileno())
    return partial, count
