"""Find the file at which a checkpoint starts: its only file, or its index."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Collection, Iterator, Mapping
from itertools import filterfalse
from typing import NamedTuple

from tensorpost.checkpoint.index import read_index
from tensorpost.checkpoint.naming import (
    DCP_INDEX,
    DEFAULT_NAME,
    INDEX_SUFFIX,
    RANK_INDEX,
    SUFFIX,
    shard_pattern,
)
from tensorpost.errors import DecodeError, MissingFileError, UsageError, printable, warn
from tensorpost.storage.folders import (
    Folder,
    Location,
    Reader,
    as_text,
    is_web_url,
    show_location,
    split_location,
)
from tensorpost.storage.opening import open_folder
from tensorpost.wire.foreign import is_safetensors
from tensorpost.wire.header import MAGIC
from tensorpost.wire.limits import DEFAULT_LIMITS

_SHARD = re.compile(r"(?!.*-0*1-of-0*1\b).*-\d+-of-\d+\b")  # the only one of one is whole
_VARIANT_INDEX = re.compile(r"\.safetensors\.index\.[^.]+\.json$", re.IGNORECASE)
_PICKLED = ".pt", ".pth", ".bin", ".ckpt", ".pkl", ".joblib"
_MOST_SNIFFED = 64
_SWITCHING = 3.0  # seconds for which a running save may have both layouts in a folder


class Found(NamedTuple):
    """An open file, and where it is."""

    folder: Folder
    name: str
    reader: Reader
    passed_over: str | None = None  # the same checkpoint in its other layout, if it is there too
    has_ranks: bool = False  # whether the checkpoint is the files that this index of ranks names


def locate(path: Location, options: Mapping[str, object] | None, timeout: float) -> Found:
    """Open the first file of `path`, which is a file, a folder, or the name given for shards."""
    parent, name = split_location(path)
    above = open_folder(parent, options, timeout).pinned()

    def look() -> Found:
        refusals: list[str] = []
        if name and (found := find_by_name(above, name, refusals)):
            return found
        folder = open_folder(path, options, timeout).pinned() if name else above
        with contextlib.suppress(NotADirectoryError):
            if found := find_by_name(folder, DEFAULT_NAME, refusals):
                return _with_other_layout(found)
            if found := _open(folder, RANK_INDEX):
                stock = _stock_dcp_index(folder)
                return found._replace(has_ranks=True, passed_over=stock and stock.name)
            if found := _stock_dcp_index(folder):
                return found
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


def find_by_name(folder: Folder, name: str, refusals: list[str] | None = None) -> Found | None:
    """A single file goes before an index of the same name. `save` relies on that."""
    found = _open(folder, name, refusals) or _open(folder, name + INDEX_SUFFIX)
    if found is None and (target := folder.link_target(name)):  # its target has become shards
        parent, name = split_location(target)
        return _open(open_folder(parent), name + INDEX_SUFFIX)
    return found


def _stock_dcp_index(folder: Folder) -> Found | None:
    """Open the pickle of torch's own writer. Our folders of ranks have a text of that name."""
    found = _open(folder, DCP_INDEX)
    return found if found and found.reader.read(0, 1) == b"\x80" else None


def _with_other_layout(found: Found) -> Found:
    """Note a second checkpoint beside this one, unless a running save is about to remove one."""
    folder, single = found.folder, found.name.removesuffix(INDEX_SUFFIX)
    other = _open(folder, single + INDEX_SUFFIX if found.name == single else single)
    if other is None and single == DEFAULT_NAME:
        other = _open(folder, RANK_INDEX) or _stock_dcp_index(folder)
    if other is None:
        return found
    ages = [time.time() - f.modified for f in folder.files() if f.name in (found.name, other.name)]
    deadline = time.monotonic() + _SWITCHING - max(0, min(ages, default=_SWITCHING))
    while found.reader.is_current() and other.reader.is_current():
        if time.monotonic() >= deadline or other.name in (RANK_INDEX, DCP_INDEX):
            return found._replace(passed_over=other.name)
        time.sleep(0.05)
    return found


def warn_of_other_layout(found: Found, path: Location) -> None:
    if found.passed_over:
        warn(
            UserWarning(
                f"{show_location(path)} holds both {printable(found.name)} and "
                f"{printable(found.passed_over)}, and the first is read; "
                "remove the one that is out of date, or name the file to load"
            )
        )


def refuse_other_checkpoint(folder: Folder, own: str, names: Collection[str]) -> None:
    """Refuse to write `own` into a folder where a reader would find another kind of checkpoint.

    `names` are the folder's files. Each reader prefers its own kind, so one would be misled.
    """
    kinds = [(DEFAULT_NAME, DEFAULT_NAME + INDEX_SUFFIX), (RANK_INDEX, DCP_INDEX)]
    if any(own in kind for kind in kinds):
        for other in (name for kind in kinds if own not in kind for name in kind if name in names):
            raise UsageError(
                f"{show_location(folder.path(other))} belongs to another kind of checkpoint, which "
                "its own reader would still load; save to another folder, or remove that one first"
            )


def _in_listing(folder: Folder, shown: str) -> Found | None:
    # macOS leaves a `._name` beside each file on a foreign disk.
    names = sorted(file.name for file in folder.files() if not file.name.startswith("._"))
    found = next(filter(None, _candidates(folder, names)), [])
    if not found:
        advice = "check the path"
        if any(name.endswith(".distcp") for name in names):
            advice = f"torch's own writer has not finished it, or its {DCP_INDEX} was not copied"
        raise MissingFileError(f"{shown} holds no safetensors file or other checkpoint; {advice}")
    if len(found) > 1 or (_SHARD.match(found[0]) and not found[0].lower().endswith(".json")):
        raise DecodeError(
            f"{shown} holds several checkpoints, or shards without their index "
            f"({printable(', '.join(found))}); name the file to load"
        )
    opened = _open(folder, found[0])
    return opened and _with_other_layout(opened)


def _candidates(folder: Folder, names: list[str]) -> Iterator[list[str]]:
    """Yield groups of files that may be the checkpoint, the likeliest group first."""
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
    yield [name for name in visible if name.lower().endswith(".bin" + INDEX_SUFFIX)]
    yield [name for name in visible if name == "pytorch_model.bin"]
    yield [name for name in visible if name.lower().endswith(_PICKLED)]


def _has_tensors(folder: Folder, name: str) -> bool:
    with contextlib.suppress(OSError):
        start = bytes(folder.reader(name).read(0, 16))
        return is_safetensors(start) or start.startswith(MAGIC)
    return False


def folder_at(path: Location) -> Folder | None:
    """Return the folder that `path` names, or None if it names a file or cannot be listed."""
    parent, name = split_location(path)
    if is_web_url(as_text(path)) or (name and not open_folder(parent).is_folder(name)):
        return None
    return open_folder(path).pinned()


def checkpoint_names(folder: Folder) -> list[str]:
    """List the indexes, and then the files that are safetensors or messages by name or content."""
    names = sorted(f.name for f in folder.files() if not f.name.startswith(("._", ".tensorpost-")))
    endings = SUFFIX + INDEX_SUFFIX
    indexes = [
        n for n in names if n == RANK_INDEX or n.endswith(endings) or _VARIANT_INDEX.search(n)
    ]
    others = (name for name in names if name not in indexes)
    return indexes + [n for n in others if n.endswith((SUFFIX, ".tp")) or _has_tensors(folder, n)]
