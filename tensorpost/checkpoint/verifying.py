"""Check every byte of a checkpoint against its digests, and name the damaged arrays.

Unlike `load`, this needs neither the value's types nor torch, and it goes on after the first fault.
"""

from __future__ import annotations

import base64
from collections.abc import Iterator
from typing import NamedTuple

from tensorpost.buffers.body import CHUNK_SIZE
from tensorpost.buffers.digests import DIGEST_SIZES, XXH3, digest_all
from tensorpost.buffers.memory import Bytes, scratch
from tensorpost.checkpoint.container import READ_ADVICE, Checkpoint, Span
from tensorpost.checkpoint.safetensors_header import TENSOR_DIGESTS, Header
from tensorpost.engine import ReadContainer, damaged_paths
from tensorpost.errors import CorruptError, printable
from tensorpost.options import Progress
from tensorpost.storage.folders import Reader, file_errors, replaced
from tensorpost.transfer.chunks import DamagedChunkError
from tensorpost.transfer.download import reporter


class Verdict(NamedTuple):
    """What a check of one checkpoint's own files has found."""

    is_ok: bool
    damaged: list[str]  # the arrays' names
    checked: int  # bytes


def verify(checkpoint: Checkpoint, progress: Progress = None) -> Verdict:
    """Read all of a checkpoint's data. Each of its `ranks` needs a call of its own."""
    files = list(zip(checkpoint.headers.values(), checkpoint.spans, strict=False))
    with file_errors("read the file", READ_ADVICE):
        if checkpoint.is_lone_shard:
            names = _damaged_tensors(*files[0], None)
            return Verdict(not names, names, files[0][0].data_size)
        damage, checked = _scan(checkpoint, progress) if checkpoint.has_digests else ([], 0)
        if not damage:
            return Verdict(True, [], checked)
        if not all(reader.is_current() for reader, _ in checkpoint.spans):
            raise replaced()
        names = []
        for (header, span), body in zip(files, checkpoint.message.table.bodies, strict=False):
            names += _damaged_tensors(header, span, [e for e in damage if e.body is body])
    return Verdict(False, names or damaged_paths(checkpoint.message, damage), checked)


def check_digests(checkpoint: Checkpoint) -> None:
    """Read all of a checkpoint, with its ranks' files, and raise `CorruptError` at any damage."""
    for part in (checkpoint, *checkpoint.ranks):
        if not (verdict := verify(part)).is_ok:
            names = printable(", ".join(verdict.damaged[:8]) or "an array", 400)
            raise CorruptError(f"the data of {names} does not match its digest; get it again")


def read_through(container: ReadContainer) -> int:
    """Read the bodies of a container whose sources check what they give. Return their size."""
    buffer, size = scratch(CHUNK_SIZE), 0
    for message in container.messages():
        for body in message.table.bodies:
            stream = message.source.open(body.ref, 0, body.size)
            while count := stream.readinto(buffer):
                size += count
    return size


def _pieces(reader: Reader, start: int, size: int) -> Iterator[Bytes]:
    for offset in range(0, size, CHUNK_SIZE):
        yield memoryview(reader.read(start + offset, min(CHUNK_SIZE, size - offset)))


def _scan(checkpoint: Checkpoint, progress: Progress) -> tuple[list[DamagedChunkError], int]:
    bodies = [b for b in checkpoint.message.table.bodies if checkpoint.headers or b.ref is None]
    damage, done = [], 0
    total = sum(body.size for body in bodies)
    with reporter(progress if total > CHUNK_SIZE else None, total) as report:
        for body, (reader, start) in zip(bodies, checkpoint.spans, strict=False):
            for chunk, offset in enumerate(range(0, body.size, body.chunk_size)):
                size = min(body.chunk_size, body.size - offset)
                found = digest_all(_pieces(reader, start + offset, size), body.algorithm)
                if found != body.digest(chunk):
                    damage.append(DamagedChunkError(body, chunk, found))
                done += size
                report(done)
    return damage, done


def _damaged_tensors(
    header: Header, span: Span, damage: list[DamagedChunkError] | None
) -> list[str]:
    """Check the tensors in the damaged chunks, or with None all, against their own digests."""
    (reader, start), size = span, DIGEST_SIZES[XXH3]
    try:
        digests = base64.b64decode(header.metadata.get(TENSOR_DIGESTS, ""))
    except ValueError:
        digests = b""
    step = damage[0].body.chunk_size if damage else 1
    chunks = {error.start // step for error in damage or ()}
    names = []
    for position, (name, (spec, offset)) in enumerate(header.tensors.items()):
        spanned = range(offset // step, -(-(offset + spec.nbytes) // step))
        if damage is None or (chunks and not chunks.isdisjoint(spanned)):
            found = digest_all(_pieces(reader, start + offset, spec.nbytes))
            if found != digests[position * size : (position + 1) * size]:
                names.append(name)
    return names
