"""What `dtype=`, `split=` and a `Shard` make of an array on its way out."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from itertools import pairwise, product

from tensorpost.arrays.casting import CastLeaf, dtype_for
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.shards import Shard
from tensorpost.errors import Path
from tensorpost.wire.boxes import Box, box_at, whole, within
from tensorpost.wire.dtypes import WireDtype
from tensorpost.wire.specs import Shape


class Conversion:
    """Casts floats to `dtype`, and cuts arrays at the `split`-ths of their first two axes."""

    def __init__(self, dtype: object, split: int | None) -> None:
        self._dtype, self._split = dtype, split
        # By each tile's key. A worker wants the same tile of every layer, so these lie together.
        self.order: dict[Hashable, tuple[Shape, Box]] = {}

    def convert(self, leaf: Leaf, shard: Shard | None, path: Path = ()) -> Leaf | dict[str, object]:
        """Return the leaf to write for the array at `path`, or the data of its shard node."""
        dtype = dtype_for(self._dtype, path, leaf.spec)
        if shard is None and not self._split:
            return _cast(leaf, dtype)
        size = leaf.spec.shape
        shape, box = (
            (size, whole(size)) if shard is None else (shard.shape, box_at(shard.offset, size))
        )
        boxes = _tiles(shape, box, self._split) if leaf.size else (box,)
        if shard is None and len(boxes) == 1:
            return _cast(leaf, dtype)
        tiles = []
        for place in boxes:
            tile = _cast(leaf if place == box else leaf.box(within(place, box)), dtype)
            if place != box:
                tile.key, tile.flags = (leaf.key, shape, box, place), leaf.flags
            if self._split:
                self.order[tile.key] = shape, place
            tiles.append(tile)
        return {
            "shape": list(shape),
            "box": None if shard is None else [list(shard.offset), list(size)],
            "starts": [[start for start, _ in place] for place in boxes],
            "tiles": tiles,
        }


@lru_cache(64)  # a model has many arrays of few shapes
def _tiles(shape: Shape, box: Box, split: int | None) -> tuple[Box, ...]:
    spans = [[bounds] for bounds in box]
    for axis, (start, stop) in enumerate(box[:2] if split else ()):
        cuts = (cut for cut in _cuts(shape[axis], split or 1) if start < cut < stop)
        spans[axis] = list(pairwise([start, *sorted(cuts), stop]))
    return tuple(product(*spans))


def _cast(leaf: Leaf, dtype: WireDtype) -> Leaf:
    return leaf if dtype == leaf.spec.dtype else CastLeaf(leaf, dtype)


def _cuts(size: int, parts: int) -> set[int]:
    """Where an axis is cut for any number of workers that divides `parts`.

    An uneven axis is cut both as `torch.chunk` and as `numpy.array_split` would cut it.
    """
    cuts = set()
    for count in (count for count in range(2, parts + 1) if parts % count == 0):
        least, longer = divmod(size, count)
        for i in range(1, count):
            cuts |= {i * -(-size // count), i * least + min(i, longer)}
    return cuts
