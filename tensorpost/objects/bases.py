"""The receiver's check of a delta's base, made before anything is written."""

from __future__ import annotations

from typing import Any

from tensorpost.buffers.digests import digest
from tensorpost.buffers.threads import map_threads
from tensorpost.encodings.delta import block_digests
from tensorpost.errors import BaseMismatchError, show_path
from tensorpost.objects.paths import first_paths, survey
from tensorpost.objects.targets import Base
from tensorpost.registry.registry import Registry
from tensorpost.wire.encodings import DELTA, SAME, Encoding, blocks_of
from tensorpost.wire.outline import Outline
from tensorpost.wire.table import Entry

_SHOWN = 5


def match_base(
    entries: list[Entry], outline: Outline, base: Any, registry: Registry
) -> dict[int, Base]:
    """The base of each entry that needs one."""
    deltas = {
        index: entry.encoding
        for index, entry in enumerate(entries)
        if entry.encoding is not None and entry.encoding.name in (DELTA, SAME)
    }
    if deltas and base is None:
        raise BaseMismatchError("the message is a delta; pass base=, or ask for a full message")
    paths = first_paths(outline)
    leaves = survey(base, registry, "base")[0] if deltas else {}
    bases: dict[int, Base] = {}
    wrong: list[str] = []
    for index, encoding in deltas.items():
        spec, path = entries[index].spec, paths.get(index, ())
        leaf = leaves.get(path)
        if leaf is None or (leaf.spec.dtype, leaf.spec.shape) != (spec.dtype, spec.shape):
            wrong.append(f"{show_path(path)} is {leaf.spec if leaf else 'missing'}, not {spec}")
        else:
            bases[index] = Base(leaf.in_order(spec.order), leaf.key, encoding)
    if not wrong:
        wrong = [f"{show_path(paths.get(index, ()))} holds other values" for index in _stale(bases)]
    if wrong:
        more = f", and {len(wrong) - _SHOWN} more" if len(wrong) > _SHOWN else ""
        raise BaseMismatchError(
            f"base= is not the value that this delta was made from: {'; '.join(wrong[:_SHOWN])}"
            f"{more}. Nothing was written; ask the sender for a full message"
        )
    return bases


def _stale(bases: dict[int, Base]) -> list[int]:
    blocks = [
        (index, *block)
        for index, base in bases.items()
        for block in blocks_of(base.reader.size, base.encoding.block_size)
    ]
    nbytes = sum(base.reader.size for base in bases.values())
    digests = map_threads(lambda b: digest(bases[b[0]].reader.view(b[1], b[2])), blocks, nbytes)
    found: dict[int, list[bytes]] = {index: [] for index in bases}
    for block, block_digest in zip(blocks, digests, strict=True):
        found[block[0]].append(block_digest)
    stale = [index for index, base in bases.items() if not _fits(base.encoding, found[index])]
    for index, base in bases.items():
        if base.encoding.name == SAME:  # from here on, it is a delta whose blocks are all empty
            sizes, pairs = (0,) * len(found[index]), b"".join(seen * 2 for seen in found[index])
            base.encoding = Encoding(DELTA, base.encoding.block_size, 1, False, sizes, pairs)
    return stale


def _fits(encoding: Encoding, found: list[bytes]) -> bool:
    if encoding.name == DELTA:  # a block that holds its result is from an interrupted patch
        return all(seen in block_digests(encoding, block) for block, seen in enumerate(found))
    return digest(b"".join(found)) == encoding.digests
