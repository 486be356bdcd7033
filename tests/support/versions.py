"""Seeded weights that change a little at each step, and a store that counts what is read."""

import numpy as np

import tensorpost as tp
from tensorpost.versions.index import index_name

SHAPES = {"embed": (256, 256), "up": (128, 384), "down": (384, 128), "bias": (7,)}


def blank():
    return {name: np.zeros(shape, np.float16) for name, shape in SHAPES.items()}


def first():
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape).astype(np.float16) for name, shape in SHAPES.items()}


def train(weights, step, share=0.024):
    rng = np.random.default_rng(step)
    for name in SHAPES:
        bits = weights[name].view(np.uint16)
        bits ^= rng.random(bits.shape) < share
    return weights


SIZE = sum(array.nbytes for array in blank().values())


class CountingStore(tp.Store):
    """`before_read` is called with the size of each range that is asked for."""

    def __init__(self, url):
        super().__init__(url)
        self._moved, self.before_read = 0, lambda size: None

    def open(self, ref, start, stop):
        self.before_read(stop - start)
        self._moved += stop - start
        return super().open(ref, start, stop)

    def moved(self):
        """Since it was last asked."""
        moved, self._moved = self._moved, 0
        return moved


def stored_index(folder, topic, rank=0, **options):
    return tp.decode((folder / index_name(topic, rank)).read_bytes(), **options)


def stored_files(folder, topic, ranks=1, **options):
    """The names of the topic's indexes, and of all files that those name."""
    names = {index_name(topic, rank) for rank in range(ranks)}
    for rank in range(ranks):
        rows = stored_index(folder, topic, rank, **options)["versions"]
        names |= {row[kind][0] for row in rows for kind in ("full", "delta") if row[kind]}
    return names


def damage(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
