"""`load`: a checkpoint through the same download loop as any message."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorpost.checkpoint.opening import Checkpoint, open_checkpoint
from tensorpost.engine.reading.receiver import receiver_options
from tensorpost.errors import UsageError
from tensorpost.message.decoder import decode, decode_joined
from tensorpost.options import DecodeOptions, Unpack
from tensorpost.storage.folders import Location, ReplacedError
from tensorpost.wire.limits import DEFAULT_LIMITS

_RACES = 5


def load(
    path: Location,
    *,
    mmap: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **options: Unpack[DecodeOptions],
) -> Any:
    """Read a checkpoint, and check its digests.

    What `save` wrote comes back as it was. Anyone else's safetensors come as a flat dict.
    The folder that `integrations.dcp` wrote comes as one state dict, with whole tensors.

    Args:
        path: A safetensors file, a folder of shards, their index, or a file that holds one
            message; as a path or an fsspec URL.
        mmap: Give copy-on-write views of the file. Unlike with `copy=False`, their digests go
            unchecked.
        storage_options: Options for fsspec's file system, such as credentials.
        **options: The options of `decode`, such as `into=`, `lazy=` and `device=`.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`.
        CorruptError: A file is damaged, cut off, or of another format.
        TransferError: The disk or the bucket failed, or a remote file was replaced meanwhile.

    Example:
        ```python
        state = tp.load("ckpt.safetensors")
        tp.load("shards/", into=model)
        ```
    """
    given: Any = receiver_options(options)
    if mmap and (given["into"] is not None or str(given["device"] or "cpu") != "cpu"):
        raise UsageError("mmap=True gives views of the file; leave it out with into= or device=")
    limits, races = given["limits"] or DEFAULT_LIMITS, 0
    while True:
        checkpoint = open_checkpoint(path, limits, given["key"], storage_options, given["timeout"])
        checkpoint.refuse_part()
        try:
            return _decode(checkpoint, mmap, dict(options))
        except ReplacedError:  # on a disk: a shard that could not be held open
            races += 1
            if races == _RACES or not checkpoint.folder.is_local:
                raise


def _decode(checkpoint: Checkpoint, mmap: bool, options: dict[str, Any]) -> Any:
    message = checkpoint.readable(unchecked_views=mmap)
    if checkpoint.headers and checkpoint.rank_index is None:
        options["source"] = message.source
    if mmap:
        if message.signed or len(checkpoint.spans) < len(message.table.bodies):
            raise UsageError("mmap=True cannot be used on signed or referenced data; leave it out")
        if not checkpoint.folder.is_local:
            raise UsageError("mmap=True needs a file on this machine; leave it out")
        options["copy"] = False
    if checkpoint.rank_index is not None:
        return decode_joined(checkpoint.joined_messages(mmap), checkpoint.rank_index.join, options)
    return decode(message, **options)
