"""`save` and `save_in_background`: any value as a safetensors file, or as shards and an index."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypedDict

from tensorpost.checkpoint.background import saves
from tensorpost.checkpoint.committing import commit
from tensorpost.checkpoint.contents import Contents, lay_out
from tensorpost.checkpoint.safetensors_header import MESSAGE
from tensorpost.engine.writing.flatten import Flattened, flatten
from tensorpost.engine.writing.forwarding import settle_lazies
from tensorpost.errors import UsageError, printable
from tensorpost.options import (
    ENCODE_DEFAULTS,
    Progress,
    UnknownOptionError,
    Unpack,
    decode_options,
    encode_options,
)
from tensorpost.registry.registry import Registry
from tensorpost.storage.folders import Location, absolute
from tensorpost.storage.opening import open_folder

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12} | {
    f"{prefix}I": 1024**power for power, prefix in enumerate("KMGT", 1)
}


class SaveOptions(TypedDict, total=False):
    """The keyword arguments of `save`, which describes them."""

    max_shard_size: int | str | None
    metadata: Mapping[str, str] | None
    progress: Progress
    registry: Registry | None
    key: bytes | None
    allow_pickle: bool
    shared: bool
    dtype: Any
    storage_options: Mapping[str, Any] | None


def save(
    obj: Any,
    path: Location,
    *,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress = None,
    registry: Registry | None = None,
    key: bytes | None = None,
    allow_pickle: bool = False,
    shared: bool = False,
    dtype: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write a value as a safetensors checkpoint, and return when it is on the disk.

    The old checkpoint stays whole until the new one is. Background saves to `path` end first.

    Args:
        obj: Any value that `encode` takes. Its arrays must not change during the call.
        path: A file, or a folder in which to write `model.safetensors`; as a path or an fsspec URL.
        max_shard_size: Write shards of about this many bytes, such as `"5GB"`, and their index.
        metadata: Text for other tools, which goes in the safetensors header.
        progress: True for a bar, or a function that is called with the bytes done and their total.
        registry: The types that may be saved. By default, the global registry.
        key: A secret of at least 16 bytes with which to sign. `load` then needs it too.
        allow_pickle: Use pickle for what is not registered. `load` must then allow it too.
        shared: Keep all sharing and cycles, as pickle does.
        dtype: Cast arrays of floats to this dtype, a chunk at a time.
        storage_options: Options for fsspec's file system, such as credentials.

    Raises:
        EncodeError: Part of the value cannot be saved, or changed meanwhile.
        TransferError: The disk or the bucket failed, or another save of shards is running.
        ValueError: An argument is wrong.

    Example:
        ```python
        tp.save({"model": model.state_dict(), "step": 100}, "ckpt.safetensors")
        ```
    """
    options = SaveOptions(
        max_shard_size=max_shard_size,
        metadata=metadata,
        progress=progress,
        registry=registry,
        key=key,
        allow_pickle=allow_pickle,
        shared=shared,
        dtype=dtype,
        storage_options=storage_options,
    )
    _, write = prepare_save(_flatten(obj, options), path, options)
    saves.wait_for(path)
    write()


def save_in_background(obj: Any, path: Location, **options: Unpack[SaveOptions]) -> Future[None]:
    """Copy a value's arrays, and `save` the copy on a thread. The value may change at once.

    The copy's memory is kept for the next call. While two large saves are unfinished, a third
    call waits. Saves to one path end in the order of their calls, and the interpreter waits for
    all of them at exit.

    Args:
        obj: Any value that `encode` takes.
        path: As for `save`.
        **options: The options of `save`. `progress` is called on the saving thread.

    Returns:
        A future, whose `result()` waits for the save and raises what it raised. A failure is also
        logged, as an error of the logger `tensorpost`. The future cannot be cancelled.

    Raises:
        EncodeError: Part of the value cannot be saved.
        ValueError: An argument is wrong.

    Example:
        ```python
        saved = tp.save_in_background(model.state_dict(), "ckpt.safetensors")
        optimizer.step()
        saved.result()
        ```
    """
    for name in options.keys() - SaveOptions.__annotations__.keys():
        known = ", ".join(SaveOptions.__annotations__)
        raise UnknownOptionError(f"save has no option {printable(name, 60)}=; it has {known}")
    contents, write = prepare_save(_flatten(obj, options), absolute(path), options)
    return saves.start(path, contents.size, contents.move_to, write)


def _flatten(obj: Any, options: SaveOptions) -> Flattened:
    decode_options({"progress": options.get("progress")})
    encoding = {name: value for name, value in options.items() if name in ENCODE_DEFAULTS}
    flat = flatten(obj, encode_options(encoding))
    return flat.with_leaves(settle_lazies(flat.leaves, None, False)[0])


def prepare_save(
    flat: Flattened, path: Location, options: SaveOptions
) -> tuple[Contents, Callable[[], None]]:
    """Check the options and lay out the files. The function that is returned writes them."""
    size, storage_options = options.get("max_shard_size"), options.get("storage_options")
    limit = None if size is None else _bytes_in(size)
    open_folder(path, storage_options)  # raises for a wrong path, URL or option
    contents = lay_out(
        flat, limit, _checked_metadata(options.get("metadata") or {}), options.get("key")
    )
    return contents, partial(
        commit,
        contents,
        path,
        may_shard=limit is not None,
        progress=options.get("progress"),
        storage_options=dict(storage_options or {}),
    )


def _bytes_in(size: int | str) -> int:
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?((?:[KMGT]I?)?)B?", str(size).strip().upper())
    count = int(float(found[1]) * _UNITS[found[2]]) if found else 0
    if count < 1:
        raise UsageError(
            f'max_shard_size must be like 5_000_000 or "5GB", not {printable(repr(size))}'
        )
    return count


def _checked_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    for key, value in metadata.items() if isinstance(metadata, Mapping) else [(None, None)]:
        texts = isinstance(key, str) and isinstance(value, str)
        if (
            not texts
            or str(key).startswith(MESSAGE)
            or re.search("[\ud800-\udfff]", f"{key}{value}")
        ):
            raise UsageError(
                f'metadata maps text to text, with no key that starts with "{MESSAGE}"; '
                "put other values in the object itself"
            )
    return dict(metadata)
