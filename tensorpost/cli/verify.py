"""`tensorpost verify`: check a checkpoint, or all of our files in and below a folder."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tensorpost.checkpoint.container import READ_ADVICE, Checkpoint
from tensorpost.checkpoint.locating import (
    Found,
    checkpoint_names,
    folder_at,
    locate,
    warn_of_other_layout,
)
from tensorpost.checkpoint.naming import RANK_INDEX, is_shard_of
from tensorpost.checkpoint.opening import open_checkpoint, open_found
from tensorpost.checkpoint.verifying import read_through, verify
from tensorpost.cli.output import BAD_DATA, OK, emit, show_size, wants_bar
from tensorpost.cli.several import Report, examine_all, report_on
from tensorpost.engine import cover
from tensorpost.errors import CorruptError, DecodeError, MissingFileError, show_error, show_path
from tensorpost.options import DEFAULT_TIMEOUT
from tensorpost.storage.folders import Folder, file_errors, show_location
from tensorpost.wire.boxes import show_box
from tensorpost.wire.limits import DEFAULT_LIMITS
from tensorpost.wire.paths import arrays

if TYPE_CHECKING:
    from tensorpost.checkpoint.foreign import Pickled

_NO_DIGESTS = "the structure is sound; the file has no digests, so its values are unchecked"
_UNSIGNED = "unchecked, since that takes its key: the signature"


def run(arguments: argparse.Namespace) -> int:
    with file_errors(f"read {show_location(arguments.path)}", READ_ADVICE):
        folder = folder_at(arguments.path)
        reports = {} if folder is None else dict(_verify_folder(folder, ""))
        if not reports:  # a file, or a folder of which `load` has more to say
            checkpoint = open_checkpoint(arguments.path, DEFAULT_LIMITS)
            if not isinstance(checkpoint, Checkpoint):
                emit(arguments, *_verify_pickled(checkpoint))
                return OK
            checkpoint.refuse_lone_shard()
            return report_on(arguments, checkpoint, _verify)
        with contextlib.suppress(DecodeError, MissingFileError):  # it need not be one checkpoint
            warn_of_other_layout(locate(arguments.path, None, DEFAULT_TIMEOUT), arguments.path)
    result, lines = _joined(reports)
    emit(arguments, result, lines)
    return OK if result["ok"] else BAD_DATA


def _joined(reports: dict[str, Report]) -> Report:
    """A folder with one checkpoint gets that checkpoint's own report."""
    (result, lines), *others = reports.values()
    if not others and "error" not in result and "/" not in next(iter(reports)):
        return result, lines
    results = {name: result for name, (result, _) in reports.items()}
    failed = [name for name, result in results.items() if not result["ok"]]
    lines = [f"{name}: {line}" for name, (_, text) in reports.items() for line in text]
    return {"ok": not failed, "damaged_files": failed, "files": results}, lines


def _verify_folder(folder: Folder, prefix: str) -> Iterator[tuple[str, Report]]:
    """Yield a report on each checkpoint. A file that an index names belongs to that index's."""
    covered: set[str] = set()
    names = checkpoint_names(folder)
    for name in names:
        if name in covered:
            continue
        try:
            try:
                reader = folder.reader(folder.quoted(name))
            except FileNotFoundError:  # a save has removed it since the listing
                continue
            found = Found(folder, name, reader, has_ranks=name == RANK_INDEX)
            checkpoint = open_found(found, DEFAULT_LIMITS, None)
            if not isinstance(checkpoint, Checkpoint):
                yield prefix + name, _verify_pickled(checkpoint)
                continue
            covered.update(
                file for part in (checkpoint, *checkpoint.ranks) for file in part.headers
            )
            if checkpoint.is_lone_shard and not any(is_shard_of(name, other) for other in names):
                raise CorruptError("it is a shard, and its index is missing; get all the files")
            result, lines = examine_all(checkpoint, _verify)
            yield prefix + name, (result, list(lines))
        except (DecodeError, MissingFileError) as error:
            failure = {"ok": False, "error": type(error).__name__, "message": str(error)}
            yield prefix + name, (failure, [str(error)])
    for name in sorted(folder.folders()):
        if not name.startswith(".") and folder.link_target(name) is None:  # links may form a loop
            yield from _verify_folder(folder.child(name), f"{prefix}{name}/")


def _verify(checkpoint: Checkpoint) -> Report:
    root = checkpoint.outline()
    if checkpoint.ranks:
        return _verify_ranks(checkpoint, root)
    _ask_safetensors(checkpoint)
    is_ok, damaged, checked = verify(checkpoint, wants_bar())
    has_digests = checkpoint.has_digests or checkpoint.is_lone_shard
    elsewhere = [] if checkpoint.headers else checkpoint.message.table.refs()
    lines = [f"damaged: {name}" for name in damaged]
    if not is_ok and not checkpoint.headers:
        lines.append("a message has one digest for each chunk, so some of these may be whole")
    if not has_digests:
        lines.append(_NO_DIGESTS)
    elif is_ok:
        lines.append(f"ok: {show_size(checked)} match their digests")
    if checkpoint.is_lone_shard:
        lines.append("no index names this shard; an unfinished save may have left it")
    lines += [f"unchecked, since it is with a provider: reference {ref}" for ref in elsewhere]
    return {
        "ok": is_ok,
        "damaged": damaged,
        "checked_bytes": checked,
        "has_digests": has_digests,
        "unchecked_references": elsewhere,
    }, lines + [_UNSIGNED] * checkpoint.message.signed


def _verify_pickled(pickled: Pickled) -> Report:
    """Damage raises, since a zip's checksum is for a record, which has no name in the value."""
    size, has_checksums = read_through(pickled), pickled.has_checksums
    return {
        "ok": True,
        "damaged": [],
        "checked_bytes": size if has_checksums else 0,
        "has_digests": has_checksums,
        "unchecked_references": [],
    }, [f"ok: {show_size(size)} match their checksums" if has_checksums else _NO_DIGESTS]


def _verify_ranks(checkpoint: Checkpoint, root: object) -> Report:
    """The index was checked when it was opened."""
    for path, node in arrays(root):
        for gap in cover(node, node.box)[1]:
            raise CorruptError(
                f"no rank's file holds {show_box(gap)} of {show_path(path)}; save on all ranks"
            )
    verdicts = {}
    for rank in checkpoint.ranks:
        _ask_safetensors(rank)
        verdicts[next(iter(rank.headers))] = verify(rank, wants_bar())
    damaged = [(name, file) for file, verdict in verdicts.items() for name in verdict.damaged]
    failed = [file for file, verdict in verdicts.items() if not verdict.is_ok]
    checked = sum(verdict.checked for verdict in verdicts.values())
    lines = [f"damaged: {name} in {file}" for name, file in damaged]
    if not failed:
        files = f"{len(verdicts):,} file{'s' * (len(verdicts) > 1)}"
        lines.append(f"ok: {show_size(checked)} in {files} match their digests")
    return {
        "ok": not failed,
        "damaged": list(dict.fromkeys(name for name, _ in damaged)),
        "damaged_files": failed,
        "checked_bytes": checked,
        "has_digests": True,
        "unchecked_references": [],
    }, lines + [_UNSIGNED] * checkpoint.message.signed


def _is_recent(dtype: object) -> bool:
    """An older release of the safetensors library would call a file with such a dtype invalid."""
    return str(dtype).endswith(("complex64", "_x2", "fnuz", "fnu"))


def _ask_safetensors(checkpoint: Checkpoint) -> None:
    """The official library has the last word on what the rest of the ecosystem can open."""
    from safetensors import SafetensorError, safe_open

    folder, extent = checkpoint.folder, checkpoint.extent
    if folder is None or not folder.is_local or checkpoint.is_followed or (extent and extent[0]):
        return  # it opens only a local file with one value
    for name, header in checkpoint.headers.items():
        if header.as_bytes or any(_is_recent(spec.dtype) for spec, _ in header.tensors.values()):
            continue
        try:
            with contextlib.suppress(FileNotFoundError):  # a save has removed it since
                safe_open(folder.path(name), "numpy")
        except SafetensorError as error:
            raise CorruptError(
                f"the safetensors library refuses {name}: {show_error(error)}"
            ) from error
