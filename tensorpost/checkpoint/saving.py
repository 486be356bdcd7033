"""`save` and `save_in_background`: any value as a safetensors file, or as shards and an index."""

from __future__ import annotations

import io
from collections.abc import Callable
from concurrent.futures import Future
from typing import IO

from tensorpost.arrays.state_dicts import may_hold_meta, refuse_meta
from tensorpost.checkpoint.background import saves
from tensorpost.checkpoint.changes import two_passes
from tensorpost.checkpoint.committing import commit
from tensorpost.checkpoint.contents import Contents, InSafetensors
from tensorpost.checkpoint.open_files import is_open_file
from tensorpost.checkpoint.options import SaveConfig, SaveOptions
from tensorpost.engine import Flattened, flatten, lists_options, write
from tensorpost.errors import UsageError
from tensorpost.message.streams import check_stream, write_all
from tensorpost.options import Unpack
from tensorpost.storage.folders import Location, absolute, file_errors
from tensorpost.storage.opening import open_folder

Write = Callable[[Location], None]

_MOST_PRODUCED = 64 << 20  # bytes of Deferreds and Lazys that a snapshot may hold


@lists_options(SaveOptions)
def save(obj: object, path: Location | IO[bytes], **options: Unpack[SaveOptions]) -> None:
    """Write a value as a safetensors checkpoint, and return when it is on the disk.

    The old checkpoint stays whole until the new one is. Background saves to `path` end first.

    Args:
        obj: Any value that `encode` takes. Its arrays must not change during the call. Its
            `Deferred`s and `Lazy`s are held one at a time.
        path: A file, or a folder in which to write `model.safetensors`, as a path or an fsspec URL.
            A path that does not end in `.safetensors` is a folder if it is one already, if it ends
            in a slash, or if `max_shard_size` is given.
            It may also be an open binary file, to which the value is added, and which is flushed.
        **options: `max_shard_size`, such as `"5GB"`, writes shards and their index. `metadata` is
            text for other tools, in the safetensors header. `storage_options` is for fsspec's file
            system. `progress`, `dtype`, `shared`, `registry`, `key` and `allow_pickle` are as for
            `encode` and `decode`.

    Raises:
        EncodeError: A part of the value cannot be saved, an array changed meanwhile, or a model
            has meta tensors in place of its weights.
        TransferError: The disk or the bucket failed, another save of shards won a race with this
            one, or the value is one rank's part and would replace another's.
        ValueError: An argument is wrong.

    Example:
        ```python
        tp.save({"model": model.state_dict(), "step": 100}, "ckpt.safetensors")
        ```
    """
    save_with(obj, path, SaveConfig.of(options))


def save_with(obj: object, path: Location | IO[bytes], config: SaveConfig) -> None:
    """Do what `save` does, with options that are already checked. `obj` may be a `Flattened`."""
    if is_open_file(path):
        _save_to_file(obj, path, config)
        return
    open_folder(path, config.storage_options)  # raises for a wrong path or URL
    saves.wait_for(path)  # first, so that the tree is no older than the arrays
    commit(_contents_of(obj, config), path, config)


def _save_to_file(obj: object, file: IO[bytes], config: SaveConfig) -> None:
    """It is written straight through. A file in append mode or under gzip only seems to seek."""
    check_stream(file, "write", "write")
    if config.max_shard_size is not None:
        raise UsageError("shards need a path; pass one, or leave out max_shard_size=")
    contents = _contents_of(obj, config)
    (shard,) = contents.shards
    with (
        file_errors("write to the file", "it may now end in a part of the value"),
        two_passes(contents, False, config.progress) as passes,
    ):
        for piece in passes.pieces(shard, contents.header(shard)):
            # Our buffer is reused, and only io's classes promise not to keep what they are given.
            write_all(file, piece if isinstance(file, io.IOBase) else bytes(piece))
        getattr(file, "flush", lambda: None)()


@lists_options(SaveOptions)
def save_in_background(obj: object, path: Location, **options: Unpack[SaveOptions]) -> Future[None]:
    """Copy a value's arrays, and `save` the copy on a thread. The value may change at once.

    The copy's memory is kept for the next call. While two large saves are unfinished, a third
    call waits. Saves to one path end in the order of their calls, and the interpreter waits for
    all of them at exit. A value with more than 64 MiB of `Deferred`s and `Lazy`s is not copied,
    as it may not fit in memory: it is saved before the call returns.

    Args:
        obj: Any value that `save` takes.
        path: A path or a URL, as for `save`.
        **options: The options of `save`. `progress` is called on the saving thread.

    Returns:
        A future, whose `result()` waits for the save and raises what it raised. A failure is also
        logged, as an error of the logger `tensorpost`. The future cannot be cancelled.

    Raises:
        EncodeError: A part of the value cannot be saved.
        ValueError: An argument is wrong.

    Example:
        ```python
        saved = tp.save_in_background(model.state_dict(), "ckpt.safetensors")
        optimizer.step()
        saved.result()
        ```
    """
    config = SaveConfig.of(options)
    if is_open_file(path):
        raise UsageError("an open file may be closed before the save ends; pass a path")
    place = absolute(path)
    return in_background(obj, config, place, lambda write: write(place))


def in_background(
    obj: object, config: SaveConfig, queue: Location, job: Callable[[Write], None]
) -> Future[None]:
    """Copy `obj` now, and call `job` on a thread once the earlier saves to `queue` have ended.

    `job` is given a function that writes the copy to a path, and may call that once.
    """
    open_folder(queue, config.storage_options)  # raises for a wrong path or URL
    contents = _contents_of(obj, config)

    def run() -> None:
        job(lambda path: commit(contents, path, config))

    if sum(leaf.size for leaf in contents.produced) > _MOST_PRODUCED:
        return saves.start(queue, 0, lambda _: None, run, on_thread=False)
    return saves.start(queue, contents.size, contents.move_to, run)


def _contents_of(obj: object, config: SaveConfig) -> Contents:
    """Lay the value out as files, without writing them.

    It is flattened here because `write` does not record the paths that name the tensors.
    """
    flat = obj if isinstance(obj, Flattened) else flatten(obj, config, named=True)
    if flat is not obj and may_hold_meta(flat.types):
        refuse_meta(obj, config.registry)
    return write(flat, config, InSafetensors(config))
