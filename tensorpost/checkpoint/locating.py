"""From what a user names to the file at which a checkpoint starts: its only file, or its index."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from itertools import filterfalse
from typing import Any, NamedTuple

from tensorpost.checkpoint.index import read_index
from tensorpost.checkpoint.naming import (
    DEFAULT_NAME,
    INDEX_SUFFIX,
    RANK_INDEX,
    SUFFIX,
    shard_pattern,
)
from tensorpost.errors import DecodeError, MissingFileError, printable
from tensorpost.storage.folders import Folder, Location, Reader, show_location, split_location
from tensorpost.storage.opening import open_folder
from tensorpost.wire.foreign import is_safetensors
from tensorpost.wire.header import MAGIC
from tensorpost.wire.limits import DEFAULT_LIMITS

_SHARD = re.compile(r"(?!.*-0*1-of-0*1\b).*-\d+-of-\d+\b")  # the only one of one is whole
_VARIANT_INDEX = re.compile(r"\.safetensors\.index\.[^.]+\.json$", re.IGNORECASE)
_MOST_SNIFFED = 64


class Found(NamedTuple):
    """An open file, and where it is."""

    folder: Folder
    name: str
    reader: Reader
    passed_over: str | None = None  # the same checkpoint in its other layout, if it is there too
    has_ranks: bool = False  # whether the checkpoint is the files that this index of ranks names


def locate(path: Location, options: Mapping[str, Any] | None, timeout: float) -> Found:
    """`path` is a file, the name that `save` was given for shards, or a folder."""
    parent, name = split_location(path)
    above = open_folder(parent, options, timeout).pinned()

    def look() -> Found:
        refusals: list[str] = []
        if name and (found := _by_name(above, name, refusals)):
            return found
        folder = open_folder(path, options, timeout).pinned() if name else above
        with contextlib.suppress(NotADirectoryError):
            if found := _by_name(folder, DEFAULT_NAME, refusals):
                return _with_other_layout(found)
            if found := _open(folder, RANK_INDEX):
                return found._replace(has_ranks=True)
        if above.is_folder(name) and (found := _in_listing(folder, show_location(path))):
            return found
        reason = f" ({refusals[0]})" if refusals else ""
        raise MissingFileError(f"{show_location(path)} does not exist{reason}; check the path")

    # While a save turns shards into one file, a look can miss the file and then the index.
    for _ in range(8 if above.is_local else 2):
        with contextlib.suppress(MissingFileError, DecodeError):
            return look()
    return look()


def _open(folder: Folder, name: str, refusals: list[str] | None = None) -> Found | None:
    try:
        return Found(folder, name, folder.reader(name))
    except (FileNotFoundError, IsADirectoryError) as error:
        if refusals is not None:
            refusals += re.findall(r"^the server answered \d+$", str(error))
        return None


def _by_name(folder: Folder, name: str, refusals: list[str]) -> Found | None:
    """A single file goes before an index of the same name. `save` relies on that."""
    found = _open(folder, name, refusals) or _open(folder, name + INDEX_SUFFIX)
    if found is None and (target := folder.link_target(name)):  # its target has become shards
        parent, name = split_location(target)
        return _open(open_folder(parent), name + INDEX_SUFFIX)
    return found


def _with_other_layout(found: Found) -> Found:
    folder, single = found.folder, found.name.removesuffix(INDEX_SUFFIX)
    other = _open(folder, single + INDEX_SUFFIX if found.name == single else single)
    if other is None and single == DEFAULT_NAME:
        other = _open(folder, RANK_INDEX)
    if other is None or folder.writers(single):  # a running save has both for a moment
        return found
    has_both = found.reader.is_current() and other.reader.is_current()
    return found._replace(passed_over=other.name) if has_both else found


def _in_listing(folder: Folder, shown: str) -> Found | None:
    # macOS leaves a `._name` beside each file on a foreign disk.
    names = sorted(file.name for file in folder.files() if not file.name.startswith("._"))
    found = next(filter(None, _candidates(folder, names)), [])
    if not found:
        advice = "check the path"
        if any(name.endswith(".distcp") for name in names):
            advice = "torch's own writer saved it, so use torch.distributed.checkpoint.load"
        raise MissingFileError(f"{shown} holds no safetensors file or index; {advice}")
    if len(found) > 1 or (_SHARD.match(found[0]) and not found[0].lower().endswith(".json")):
        raise DecodeError(
            f"{shown} holds several checkpoints, or shards without their index "
            f"({printable(', '.join(found))}); name the file to load"
        )
    opened = _open(folder, found[0])
    return opened and _with_other_layout(opened)


def _candidates(folder: Folder, names: list[str]) -> Iterator[list[str]]:
    """Groups of files that may be the checkpoint, the likeliest group first."""
    yield [name for name in names if name.lower().endswith(SUFFIX + INDEX_SUFFIX)]
    variants = [name for name in names if _VARIANT_INDEX.search(name)]
    shards: set[str] = set()
    if len(variants) == 1 and (index := _open(folder, variants[0])):
        shards.update(read_index(index.reader, index.name, DEFAULT_LIMITS).files)
    files = [name for name in names if name.lower().endswith(SUFFIX) and name not in shards]
    whole = [name for name in files if not _SHARD.match(name)]
    if len(whole) == 1:  # a save that is running, or was killed, may have put shards beside it
        files = list(filterfalse(shard_pattern(whole[0]).fullmatch, files))
    yield variants + files
    visible = [name for name in names if not name.startswith(".")]
    if len(visible) <= _MOST_SNIFFED:
        yield [name for name in visible if _has_tensors(folder, name)]


def _has_tensors(folder: Folder, name: str) -> bool:
    with contextlib.suppress(OSError):
        start = bytes(folder.reader(name).read(0, 16))
        return is_safetensors(start) or start.startswith(MAGIC)
    return False
