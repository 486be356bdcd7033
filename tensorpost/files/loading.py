"""`load`: a checkpoint through the same download loop as any message."""

from __future__ import annotations

import mmap as mmaps
from collections.abc import Mapping
from typing import Any

from tensorpost.decoder import decode
from tensorpost.errors import UsageError
from tensorpost.files.opening import READ_ADVICE, open_checkpoint
from tensorpost.storage.folders import Location, Reader, file_errors, show_location
from tensorpost.storage.local_folder import LocalReader
from tensorpost.wire.limits import DEFAULT_LIMITS


def load(
    path: Location,
    *,
    mmap: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Read a safetensors file, a folder of shards, or a file that holds one message.

    `options` are those of `decode`. With `mmap`, arrays are copy-on-write views of the file: their
    digests go unchecked, and they cannot be resized.
    """
    if mmap and (options.get("into") is not None or str(options.get("device") or "cpu") != "cpu"):
        raise UsageError("mmap=True gives views of the file; leave it out with into= or device=")
    limits = options.get("limits") or DEFAULT_LIMITS
    checkpoint = open_checkpoint(path, limits, options.get("key"), storage_options)
    checkpoint.refuse_lone_shard()
    if checkpoint.headers:
        options["source"] = checkpoint.source
    with file_errors(f"read {show_location(path)}", READ_ADVICE):
        if mmap:
            if checkpoint.message.signed or len(checkpoint.spans) < len(
                checkpoint.message.table.bodies
            ):
                raise UsageError(
                    "mmap=True cannot be used on signed or referenced data; leave it out"
                )
            checkpoint.message.mapped = [_map(reader)[start:] for reader, start in checkpoint.spans]
    return decode(checkpoint.message, **options)


def _map(reader: Reader) -> memoryview:
    if not isinstance(reader, LocalReader):
        raise UsageError("mmap=True needs a file on this machine; leave it out")
    return memoryview(mmaps.mmap(reader.file.fileno(), 0, access=mmaps.ACCESS_COPY))
