"""Checking that the ranks agree wherever several of them hold the same elements of an array.

Each element is read from one rank only, so a replica that has drifted would go unnoticed. Replicas
are compared by the checksums in their messages' tables. Only what those leave open is read.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tensorpost.engine.reading.sums import Content, differing
from tensorpost.engine.reading.tiling import cover
from tensorpost.errors import DecodeError, Path, show_path
from tensorpost.transfer.download import Controls
from tensorpost.wire.boxes import Box, intersection
from tensorpost.wire.budget import OBJECT_COST, spend
from tensorpost.wire.nodes import ArrayNode, Piece
from tensorpost.wire.paths import arrays

_SHOWN = 3


def check_replicas(
    root: object, rivals: Mapping[ArrayNode, list[ArrayNode]], controls: Controls
) -> None:
    """Raise DecodeError if the ranks differ on an array of this joined outline."""
    wrong: list[Path] = []
    paths: list[Path] = []
    pairs: list[tuple[Content, Content]] = []
    for path, node in arrays(root):
        others = rivals.get(node, [])
        if any((o.spec.dtype, o.shape) != (node.spec.dtype, node.shape) for o in others):
            wrong.append(path)
        elif others or any(piece.message is not node.pieces[0].message for piece in node.pieces):
            found = list(_overlaps(node, [piece for other in others for piece in other.pieces]))
            pairs += found
            paths += [path] * len(found)
    wrong = wrong or list(dict.fromkeys(paths[index] for index in differing(pairs, controls)))
    if wrong:
        more = f" and {len(wrong) - _SHOWN:,} more" if len(wrong) > _SHOWN else ""
        raise DecodeError(
            f"the ranks hold different values for {', '.join(map(show_path, wrong[:_SHOWN]))}"
            f"{more}, and nothing was written. If these are parts of a larger array, send each "
            "as a Shard; if each rank has its own, put the rank in the key; if they are replicas, "
            "synchronize them, or send them from one rank only"
        )


def _overlaps(node: ArrayNode, more: list[Piece]) -> Iterator[tuple[Content, Content]]:
    """Pair each part of a piece that will not be read with the part that is read in its place."""
    read = cover(node, node.box)[0]
    used = {id(piece) for piece, box in read if box == piece.box}
    by_box: dict[Box, Piece] = {}
    for piece in node.pieces:
        by_box.setdefault(piece.box, piece)
    for piece in (*node.pieces, *more):
        if id(piece) in used or not piece.entry.spec.nbytes:
            continue
        twin = by_box.get(piece.box, piece)
        if twin is not piece:  # whatever else overlaps both is compared with the twin
            yield Content(twin, piece.box), Content(piece, piece.box)
            continue
        spend(OBJECT_COST * len(read))
        for other, box in read:
            if other is not piece and (both := intersection(box, piece.box)) is not None:
                yield Content(other, both), Content(piece, both)
