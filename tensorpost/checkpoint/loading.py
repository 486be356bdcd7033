"""`load`: open a checkpoint as a container, and have the engine read it."""

from __future__ import annotations

from typing import IO, Any

from tensorpost.checkpoint.container import Checkpoint
from tensorpost.checkpoint.open_files import is_open_file
from tensorpost.checkpoint.opening import open_checkpoint, open_file
from tensorpost.checkpoint.options import LoadConfig, LoadOptions
from tensorpost.engine import ReadContainer, lists_options, read
from tensorpost.errors import UsageError
from tensorpost.message.streams import check_stream
from tensorpost.options import Unpack
from tensorpost.storage.folders import Location, ReplacedError

_RACES = 5


@lists_options(LoadOptions)
def load(path: Location | IO[bytes], **options: Unpack[LoadOptions]) -> Any:
    """Read a checkpoint, and check its digests.

    What `save` wrote comes back as it was. Another tool's safetensors come as a flat dict, and
    have no digests that could show damage to their data.
    A folder of torch.distributed.checkpoint comes as one state dict, with whole tensors. Pickles,
    joblib's files and torch's are read too, and none of their code runs.

    Args:
        path: A file, a folder of shards or their index, as a path or an fsspec URL. It may also be
            an open binary file, of which the next value is read.
        **options: Those of `decode`, such as `into=`, `lazy=` and `device=`, and two more.
            `mmap=True` gives copy-on-write views of the file, whose digests go unchecked.
            `storage_options` is for fsspec's file system, and may hold credentials.

    Returns:
        The saved value. With `into=` its arrays are the target's, so a module gives a state dict.
        If the read fails after it has begun, the target may be partly written.

    Raises:
        DecodeError: `into=` does not match the checkpoint.
        FileNotFoundError: There is no checkpoint at `path`.
        EOFError: An open file has no more values.
        UnknownTypeError: It holds classes that are not registered. The error lists them all.
        CorruptError: A file is damaged, cut off, or of another format.
        TransferError: The disk or the bucket failed, or a remote file was replaced meanwhile.

    Example:
        ```python
        state = tp.load("ckpt.safetensors")
        tp.load("shards/", into=model)
        ```
    """
    config = LoadConfig.of(options)
    limits, key = config.limits, config.key
    if is_open_file(path):
        check_stream(path, "read", "readinto", "read")
        return _read(open_file(path, limits, key), config)
    races = 0
    while True:
        checkpoint = open_checkpoint(path, limits, key, config.storage_options, config.timeout)
        try:
            return _read(checkpoint, config)
        except ReplacedError:  # on a disk: a shard that could not be held open
            races += 1
            if races == _RACES or not (isinstance(checkpoint, Checkpoint) and checkpoint.is_local):
                raise


def _read(container: ReadContainer, config: LoadConfig) -> object:
    if isinstance(container, Checkpoint):
        container.refuse_part()
        if config.mmap:
            container.map_files()
    elif config.mmap:
        raise UsageError("mmap=True cannot map a pickled file; pass lazy=True to read it in parts")
    return read(container, config)
