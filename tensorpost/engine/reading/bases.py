"""The receiver's check of a delta's base, made before anything is written."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

from tensorpost.buffers.access import ByteReader, MemoryReader
from tensorpost.buffers.digests import digest
from tensorpost.buffers.threads import map_threads
from tensorpost.encodings.delta import Delta
from tensorpost.encodings.same import Same
from tensorpost.engine.pairing import LiveArray, Pair, pair_arrays
from tensorpost.engine.reading.blocks import Base
from tensorpost.engine.reading.plan import ReadPlan
from tensorpost.errors import BaseMismatchError, show_path
from tensorpost.registry.registry import Registry
from tensorpost.wire.boxes import show_box
from tensorpost.wire.dtypes import WireDtype, show_dtype
from tensorpost.wire.encodings import blocks_of
from tensorpost.wire.nodes import Node, Piece
from tensorpost.wire.specs import Shape
from tensorpost.wire.table import Entry

_SHOWN = 5


class _Found(NamedTuple):
    """The part of `base=` that lies at a delta's path. Its content is not checked yet."""

    reader: ByteReader
    key: Hashable
    encoding: Delta | Same
    pair: Pair


def match_base(
    roots: Iterable[Node], entries: Iterable[Entry], base: object, registry: Registry
) -> dict[Entry, Base]:
    """Return the base of each of `entries` that needs one. Its paths are those of one root."""
    unmatched = {entry: "" for entry in entries if entry.encoding and entry.encoding.needs_base}
    if not unmatched:
        return {}
    if base is None:
        raise BaseMismatchError("the message is a delta; pass base=, or ask for a full message")
    bases: dict[Entry, _Found] = {}
    for root in roots:
        for pair in pair_arrays(root, base, registry, "base"):
            for piece in () if pair.sent is None else pair.sent.pieces:
                if piece.entry in unmatched:
                    found = _base_of(piece, pair)
                    if isinstance(found, _Found):
                        bases[piece.entry] = found
                        del unmatched[piece.entry]
                    elif not unmatched[piece.entry]:
                        unmatched[piece.entry] = f"{show_path(pair.path)} {found}"
        if not unmatched:
            break
    wrong = list(dict.fromkeys(text or "an array is missing" for text in unmatched.values()))
    if not wrong:
        digests = _digests(bases)
        stale = (own for entry, own in bases.items() if not own.encoding.fits(digests[entry]))
        wrong = list(
            dict.fromkeys(f"{show_path(own.pair.path)} holds other values" for own in stale)
        )
    if wrong:
        more = f", and {len(wrong) - _SHOWN} more" if len(wrong) > _SHOWN else ""
        raise BaseMismatchError(
            f"base= is not the value that this delta was made from: {'; '.join(wrong[:_SHOWN])}"
            f"{more}. Nothing was written; ask the sender for a full message"
        )
    return {entry: _checked(found, digests[entry]) for entry, found in bases.items()}


def set_aside(bases: dict[Entry, Base], plan: ReadPlan) -> None:
    """Copy the base of a tile that is read in part, as another rank's tile may overwrite the rest.

    Only ranks whose boxes overlap without being equal need this. A tile that is read whole has its
    place in the target to itself.
    """
    if bases and any(read.message is not plan[0].message for read in plan):
        for entry in {read.entry for read in plan if read.box is not None} & bases.keys():
            reader = bases[entry].reader
            copy = MemoryReader(bytes(reader.view(0, reader.size)))
            bases[entry] = replace(bases[entry], reader=copy, key=copy)


def _base_of(piece: Piece, pair: Pair) -> _Found | str:
    """Return the base of one piece, or else what is wrong with it."""
    assert pair.sent is not None and isinstance(piece.entry.encoding, (Delta, Same))
    spec, own = piece.entry.spec, pair.own
    if not isinstance(own, LiveArray):
        return f"is missing, not {_shown(spec.dtype, pair.sent.shape)}"
    if (own.leaf.spec.dtype, own.shape) != (spec.dtype, pair.sent.shape):
        sent = _shown(spec.dtype, pair.sent.shape)
        return f"is {_shown(own.leaf.spec.dtype, own.shape)}, not {sent}"
    leaf = own.part(piece.box)
    if leaf is None:
        return (
            f"has only a part of the box {show_box(piece.box)} "
            "(encode with a split= that the number of receivers divides)"
        )
    return _Found(leaf.in_order(spec.order), leaf.key, piece.entry.encoding, pair)


def _shown(dtype: WireDtype, shape: Shape) -> str:
    return f"{show_dtype(dtype)}{list(shape)}"


def _digests(bases: dict[Entry, _Found]) -> dict[Entry, list[bytes]]:
    blocks = [
        (entry, *block)
        for entry, base in bases.items()
        for block in blocks_of(base.reader.size, base.encoding.block_size)
    ]
    nbytes = sum(base.reader.size for base in bases.values())
    digests = map_threads(lambda b: digest(bases[b[0]].reader.view(b[1], b[2])), blocks, nbytes)
    found: dict[Entry, list[bytes]] = {entry: [] for entry in bases}
    for block, block_digest in zip(blocks, digests, strict=True):
        found[block[0]].append(block_digest)
    return found


def _checked(found: _Found, digests: list[bytes]) -> Base:
    encoding = found.encoding
    delta = (
        encoding if isinstance(encoding, Delta) else Delta.unchanged(encoding.block_size, digests)
    )
    return Base(found.reader, found.key, delta)
