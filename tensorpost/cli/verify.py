"""`tensorpost verify`."""

from __future__ import annotations

import argparse
import base64
import contextlib
from collections.abc import Iterator

from tensorpost.buffers.body import CHUNK_SIZE
from tensorpost.buffers.digests import DIGEST_SIZES, XXH3, digest_all
from tensorpost.buffers.memory import Bytes
from tensorpost.checkpoint.opening import READ_ADVICE, Checkpoint, open_checkpoint
from tensorpost.checkpoint.safetensors_header import TENSOR_DIGESTS
from tensorpost.cli.output import show_size, wants_bar
from tensorpost.cli.several import Report, report_on
from tensorpost.engine.reading.plan import cover, damaged_paths
from tensorpost.errors import CorruptError, show_error, show_path
from tensorpost.storage.folders import Reader, file_errors, replaced
from tensorpost.transfer.chunks import DamagedChunkError
from tensorpost.transfer.download import reporter
from tensorpost.wire.boxes import show_box
from tensorpost.wire.limits import DEFAULT_LIMITS
from tensorpost.wire.outline import read_outline
from tensorpost.wire.paths import arrays

_UNSIGNED = "unchecked, since that takes its key: the signature"


def run(arguments: argparse.Namespace) -> int:
    checkpoint = open_checkpoint(arguments.path, DEFAULT_LIMITS)
    checkpoint.refuse_lone_shard()
    with file_errors("read the file", READ_ADVICE):
        return report_on(arguments, checkpoint, _verify)


def _verify(checkpoint: Checkpoint) -> Report:
    if checkpoint.ranks:
        return _verify_ranks(checkpoint)
    read_outline(checkpoint.message)
    _ask_safetensors(checkpoint)
    table = checkpoint.message.table
    elsewhere = [] if checkpoint.headers else table.refs()
    damage, checked = _scan(checkpoint) if checkpoint.has_digests else ([], 0)
    if damage and not all(reader.is_current() for reader, _ in checkpoint.spans):
        raise replaced()
    damaged = _damaged_tensors(checkpoint, damage) or (
        damaged_paths(checkpoint.message, damage) if damage else []
    )
    result = {
        "ok": not damage,
        "damaged": damaged,
        "checked_bytes": checked,
        "has_digests": checkpoint.has_digests,
        "unchecked_references": elsewhere,
    }
    lines = [f"damaged: {name}" for name in damaged]
    if damage and not checkpoint.headers:
        lines.append("a message has one digest for each chunk, so some of these may be whole")
    if not checkpoint.has_digests:
        lines.append("the structure is sound; the file has no digests, so its values are unchecked")
    elif not damage:
        lines.append(f"ok: {show_size(checked)} match their digests")
    lines += [f"unchecked, since it is with a provider: reference {ref}" for ref in elsewhere]
    if checkpoint.message.signed:
        lines.append(_UNSIGNED)
    return result, lines


def _verify_ranks(checkpoint: Checkpoint) -> Report:
    """The index was checked when it was opened."""
    for path, node in arrays(checkpoint.outline()):
        for gap in cover(node, node.box)[1]:
            raise CorruptError(
                f"no rank's file holds {show_box(gap)} of {show_path(path)}; save on all ranks"
            )
    results = {next(iter(rank.headers)): _verify(rank)[0] for rank in checkpoint.ranks}
    damaged = [(name, file) for file, result in results.items() for name in result["damaged"]]
    is_ok = all(result["ok"] for result in results.values())
    checked = sum(result["checked_bytes"] for result in results.values())
    lines = [f"damaged: {name} in {file}" for name, file in damaged]
    lines += [f"ok: {show_size(checked)} in {len(results):,} files match their digests"] * is_ok
    return {
        "ok": is_ok,
        "damaged": list(dict.fromkeys(name for name, _ in damaged)),
        "damaged_files": [file for file, result in results.items() if not result["ok"]],
        "checked_bytes": checked,
        "has_digests": True,
        "unchecked_references": [],
    }, lines + [_UNSIGNED] * checkpoint.message.signed


def _ask_safetensors(checkpoint: Checkpoint) -> None:
    """The official library has the last word on what the rest of the ecosystem can open."""
    from safetensors import SafetensorError, safe_open

    for name in checkpoint.headers if checkpoint.folder.is_local else ():
        try:
            with contextlib.suppress(FileNotFoundError):  # a save has removed it since
                safe_open(checkpoint.folder.path(name), "numpy")
        except SafetensorError as error:
            raise CorruptError(
                f"the safetensors library refuses {name}: {show_error(error)}"
            ) from error


def _pieces(reader: Reader, start: int, size: int) -> Iterator[Bytes]:
    for offset in range(0, size, CHUNK_SIZE):
        yield memoryview(reader.read(start + offset, min(CHUNK_SIZE, size - offset)))


def _scan(checkpoint: Checkpoint) -> tuple[list[DamagedChunkError], int]:
    bodies = [b for b in checkpoint.message.table.bodies if checkpoint.headers or b.ref is None]
    damage, done = [], 0
    total = sum(body.size for body in bodies)
    with reporter(wants_bar() and total > CHUNK_SIZE, total) as report:
        for body, (reader, start) in zip(bodies, checkpoint.spans, strict=False):
            for chunk, offset in enumerate(range(0, body.size, body.chunk_size)):
                size = min(body.chunk_size, body.size - offset)
                found = digest_all(_pieces(reader, start + offset, size), body.algorithm)
                if found != body.digest(chunk):
                    damage.append(DamagedChunkError(body, chunk, found))
                done += size
                report(done)
    return damage, done


def _damaged_tensors(checkpoint: Checkpoint, damage: list[DamagedChunkError]) -> list[str]:
    """A saved file also has a digest for each tensor, which tells neighbours in a chunk apart."""
    names, size = [], DIGEST_SIZES[XXH3]
    files = zip(
        checkpoint.headers.values(), checkpoint.spans, checkpoint.message.table.bodies, strict=False
    )
    for header, (reader, start), body in files:
        chunks = {error.start // body.chunk_size for error in damage if error.body is body}
        try:
            digests = base64.b64decode(header.metadata.get(TENSOR_DIGESTS, ""))
        except ValueError:
            return []
        for position, (name, (spec, offset)) in enumerate(header.tensors.items()):
            spanned = range(
                offset // body.chunk_size, -(-(offset + spec.nbytes) // body.chunk_size)
            )
            if not chunks.isdisjoint(spanned):
                found = digest_all(_pieces(reader, start + offset, spec.nbytes))
                if found != digests[position * size : (position + 1) * size]:
                    names.append(name)
    return names
