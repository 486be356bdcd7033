"""`save`: any value as a safetensors file, or as shards and their index.

The last rename or removal is what makes the new checkpoint the one that `load` finds:
it takes a single file before an index of the same name.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from tensorpost.buffers.access import ByteReader
from tensorpost.buffers.body import JoinedBody
from tensorpost.buffers.digests import check_key, digest_all, new_hasher
from tensorpost.buffers.memory import Bytes
from tensorpost.buffers.threads import map_threads
from tensorpost.errors import EncodeError, UsageError, printable
from tensorpost.files.naming import DEFAULT_NAME, INDEX_SUFFIX, SUFFIX, body_ref, tensor_names
from tensorpost.files.safetensors_header import (
    MESSAGE,
    SHARDS,
    TENSOR_DIGESTS,
    pack_header,
    sealed,
)
from tensorpost.objects.draft import Draft
from tensorpost.objects.flatten import Flattener
from tensorpost.objects.forwarding import settle_lazies
from tensorpost.registry.registry import Registry, default_registry
from tensorpost.storage.folders import (
    CallbackError,
    Folder,
    Location,
    file_errors,
    open_folder,
    show_location,
    split_location,
)
from tensorpost.transfer.download import Controls, Progress, reporter, shifted
from tensorpost.wire.encodings import C_ORDER, Encoding
from tensorpost.wire.table import BodyInfo

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12} | {
    f"{prefix}I": 1024**power for power, prefix in enumerate("KMGT", 1)
}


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
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write `obj` atomically to a file, or to `model.safetensors` in a folder."""
    if key is not None:
        check_key(key)
    flat = Flattener(registry or default_registry, allow_pickle)
    flat.run(obj)
    settle_lazies(flat.leaves, None, False)
    save_flat(flat, path, max_shard_size, metadata, progress, key, storage_options)


def save_flat(
    flat: Flattener,
    path: Location,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress = None,
    key: bytes | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    limit = None if max_shard_size is None else _bytes_in(max_shard_size)
    common = {"format": "pt", **_checked(metadata or {})}
    draft, names = Draft(flat, None, key), tensor_names(flat)
    shards = [_Shard.of(draft, indices, names) for indices in _partition(draft, limit)]
    message = base64.b64encode(draft.head()).decode()
    total = sum(shard.info.size for shard in shards)
    advice = "the old checkpoint is unchanged; check the path, its free space and your access to it"
    with (
        reporter(Controls(progress).progress, total) as report,
        file_errors(f"save to {show_location(path)}", advice),
    ):
        folder, name = _place(path, limit is not None, storage_options)
        if folder.is_local:
            folder.drop_abandoned(time.time())  # what a killed save left may be what fills the disk
        if len(shards) == 1 and not _sharded_files(folder, name):
            shards[0].write(folder, name, {**common, MESSAGE: message}, report)
            return
        with folder.sole_writer(name):
            stale = _sharded_files(folder, name)
            if len(shards) == 1:
                shards[0].write(folder, name, {**common, MESSAGE: message}, report)
            else:
                _write_sharded(folder, name, shards, common, message, stale, report)
                folder.remove(name)
                stale.discard(name + INDEX_SUFFIX)
            for old in stale:
                with contextlib.suppress(Exception):  # the next save tries again
                    folder.remove(old)


@dataclass
class _Shard:
    draft: Draft
    tensors: dict[str, int]  # leaf indices by name, as they lie in the file
    info: BodyInfo
    body: JoinedBody
    tensor_digests: bytes

    @staticmethod
    def of(draft: Draft, indices: list[int], names: list[str]) -> _Shard:
        leaves = draft.flat.leaves
        # Wide dtypes go first, so that every tensor is aligned without a hole.
        indices.sort(key=lambda i: -min(16, leaves[i].spec.itemsize & -leaves[i].spec.itemsize))
        for index in indices:
            if leaves[index].spec.order is not None:
                draft.stored[index] = leaves[index].in_order(None), Encoding(C_ORDER)
        info, parts = draft.add_body(body_ref(len(draft.table.bodies)), indices)
        body = JoinedBody(parts)
        draft.take_digests(info, body)
        digests = b"".join(map_threads(part_digest, parts, body.size))
        return _Shard(draft, {names[index]: index for index in indices}, info, body, digests)

    def write(
        self, folder: Folder, name: str, metadata: dict[str, str], report: Callable[[int], object]
    ) -> None:
        specs = {
            tensor: self.draft.flat.leaves[index].spec for tensor, index in self.tensors.items()
        }
        digests = base64.b64encode(self.tensor_digests).decode()
        header = pack_header(specs, {**metadata, TENSOR_DIGESTS: digests})
        folder.write(name, chain([header], self._pieces(report)), len(header) + self.info.size)

    def _pieces(self, report: Callable[[int], object]) -> Iterator[Bytes]:
        """Checked again as they go: a good checkpoint must not give way to one that cannot load."""
        info = self.info
        for chunk, start in enumerate(range(0, info.size, info.chunk_size)):
            stop, hasher = min(start + info.chunk_size, info.size), new_hasher(info.algorithm)
            for piece in self.body.views(start, stop):
                yield piece
                hasher.update(piece)
            if hasher.digest() != info.digest(chunk):
                raise EncodeError(
                    "an array changed while it was being saved; pause training, or save a copy"
                )
            try:
                report(stop)
            except Exception as error:
                raise CallbackError(error) from None


def part_digest(part: ByteReader) -> bytes:
    return digest_all(JoinedBody([part]).views(0, part.size))


def _write_sharded(
    folder: Folder,
    name: str,
    shards: list[_Shard],
    metadata: dict[str, str],
    message: str,
    existing: set[str],
    report: Callable[[int], object],
) -> None:
    stems = [
        f"{name.removesuffix(SUFFIX)}-{i + 1:05}-of-{len(shards):05}" for i in range(len(shards))
    ]
    is_free = existing.isdisjoint(stem + SUFFIX for stem in stems)
    suffix = SUFFIX if is_free else f"-{os.urandom(4).hex()}{SUFFIX}"
    files = [stem + suffix for stem in stems]
    done = 0
    try:
        for shard, file in zip(shards, files, strict=True):
            shard.write(folder, file, metadata, shifted(report, done))
            done += shard.info.size
    except BaseException:
        for file in files:
            with contextlib.suppress(Exception):
                folder.remove(file)
        raise
    weight_map = {
        tensor: file for shard, file in zip(shards, files, strict=True) for tensor in shard.tensors
    }
    index = {
        "metadata": {"total_size": done, MESSAGE: message, SHARDS: files},
        "weight_map": weight_map,
    }
    text = json.dumps(sealed(index, "metadata"), indent=2).encode() + b"\n"
    folder.write(name + INDEX_SUFFIX, [text], len(text))


def _sharded_files(folder: Folder, name: str) -> set[str]:
    """The index of this name, and its shards, with those that a killed save left."""
    stem = re.escape(name.removesuffix(SUFFIX)) if name.endswith(SUFFIX) else "(?!)"
    shard = re.compile(stem + r"-\d{5,}-of-\d{5,}(-[0-9a-f]{8})?\.safetensors")
    names = (file.name for file in folder.files())
    return {file for file in names if file == name + INDEX_SUFFIX or shard.fullmatch(file)}


def _partition(draft: Draft, limit: int | None) -> list[list[int]]:
    """An array over the limit gets a shard of its own."""
    shards: list[list[int]] = [[]]
    size = 0
    for index, leaf in enumerate(draft.flat.leaves):
        if limit is not None and size and size + leaf.size > limit:
            shards.append([])
            size = 0
        shards[-1].append(index)
        size += leaf.size
    return shards


def _place(path: Location, sharded: bool, options: Mapping[str, Any] | None) -> tuple[Folder, str]:
    parent, name = split_location(path)
    folder = open_folder(parent, options)
    if not name or (not name.endswith(SUFFIX) and (sharded or folder.is_folder(name))):
        return open_folder(path, options), DEFAULT_NAME
    return folder, name


def _bytes_in(size: int | str) -> int:
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?((?:[KMGT]I?)?)B?", str(size).strip().upper())
    count = int(float(found[1]) * _UNITS[found[2]]) if found else 0
    if count < 1:
        raise UsageError(
            f'max_shard_size must be like 5_000_000 or "5GB", not {printable(repr(size))}'
        )
    return count


def _checked(metadata: Mapping[str, str]) -> Mapping[str, str]:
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
    return metadata
