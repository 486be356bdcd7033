"""The golden topics: what they hold, and how they were written.

`python tests/versions/golden.py FOLDER` writes them with whichever tensorpost it imports. Those in
tests/golden/topics/1 are from the commit fdd4986. The files of a layout are never written again.
"""

import sys
from pathlib import Path

import numpy as np
import torch

import tensorpost as tp

KEY = bytes(range(32))
LAST = 4


def value(version):
    """Its keys move, one array is frozen, one is tied, and one changes wholly."""
    weight = torch.arange(64 * 48, dtype=torch.float32).reshape(64, 48).remainder(251).bfloat16()
    weight.view(-1)[: 7 * version : 7] += version
    noise = (np.arange(600, dtype=np.uint64) + 600 * version) * np.uint64(0x9E3779B97F4A7C15)
    state = {"weight": weight, "tied": weight, "frozen": np.arange(900.0), "noise": noise >> 32}
    added = {"adapter": torch.full((300,), 0.5).t()} if version >= 3 else {}
    return {"step": version, **added, **state, "notes": [b"x" * 5000, f"v{version}"]}


def with_a_view(version):
    whole = value(version)
    return {**whole, "rows": whole["weight"][3:9]}


def part(version, rank):
    whole = value(version)
    rows = tp.Shard(whole["weight"][32 * rank : 32 * rank + 32], (64, 48), (32 * rank, 0))
    return {
        "step": version,
        "weight": rows,
        ["frozen", "noise"][rank]: whole[["frozen", "noise"][rank]],
    }


def joined(version):
    return {key: value(version)[key] for key in ("step", "weight", "frozen", "noise")}


def write(folder, layout):
    tp.Publisher(folder / "plain", "policy").publish(value(LAST), LAST)
    for name, options in ("deltas", {}), ("signed", {"key": KEY, "compress": True}):
        publisher = tp.Publisher(folder / name, "policy", **options)
        for version in range(1, LAST + 1):
            publisher.publish(value(version), version)
    run = {"run": "job"} if layout > 1 else {}
    place = folder / "sharded"
    ranks = [tp.Publisher(place, "policy", rank=r, world_size=2, split=2, **run) for r in (0, 1)]
    for version in range(1, LAST + 1):
        for rank, publisher in enumerate(ranks):
            publisher.publish(part(version, rank), version)
    ranks[0].publish(part(LAST + 1, 0), LAST + 1)  # it never appears
    if layout > 1:
        publisher = tp.Publisher(folder / "rewound", "policy", key=KEY)
        publisher.publish(value(1), 9)
        for version in range(2, LAST + 1):
            publisher.publish(with_a_view(version), version, rewind=version == 2)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True)
    write(target, int(target.name))
